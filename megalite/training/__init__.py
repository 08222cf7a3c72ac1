"""The one training loop, its state and its callbacks. `pretrain` is the way in."""

from megalite.training.callbacks import Callback, Run
from megalite.training.pretraining import Result, pretrain
from megalite.training.scores import Sums
from megalite.training.trainer import Evaluation, Step

__all__ = ["Callback", "Evaluation", "Result", "Run", "Step", "Sums", "pretrain"]
