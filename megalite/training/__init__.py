"""The one training loop, its state and its callbacks. `pretrain` is the way in."""

from megalite.training.callbacks import Callback
from megalite.training.pretraining import Result, pretrain
from megalite.training.scores import Sums

__all__ = ["Callback", "Result", "Sums", "pretrain"]
