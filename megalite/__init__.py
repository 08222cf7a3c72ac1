"""Megatron-style pretraining where every parallel layout gives the same run.

The names here load on first use, so that `megalite --help` and preprocessing do not import PyTorch.
"""

from typing import TYPE_CHECKING

from megalite.lazy import load_on_use

if TYPE_CHECKING:
    from megalite import mpu
    from megalite.config.args import IterCounter, get_args
    from megalite.data.scripts import get_tokenizer
    from megalite.formats.alignments import read_alignment
    from megalite.inference.load import load_model
    from megalite.messages import UserError, print_rank_0
    from megalite.metrics import read_history
    from megalite.specs import ModelSpec, register_model
    from megalite.training.from_python import train
    from megalite.training.timers import get_timers

__version__ = "0.2.0"
__all__ = [
    "IterCounter",
    "ModelSpec",
    "UserError",
    "get_args",
    "get_timers",
    "get_tokenizer",
    "load_model",
    "mpu",
    "print_rank_0",
    "read_alignment",
    "read_history",
    "register_model",
    "train",
]

__getattr__ = load_on_use(
    __name__,
    {
        "IterCounter": "megalite.config.args",
        "ModelSpec": "megalite.specs",
        "UserError": "megalite.messages",
        "get_args": "megalite.config.args",
        "get_timers": "megalite.training.timers",
        "get_tokenizer": "megalite.data.scripts",
        "load_model": "megalite.inference.load",
        "mpu": "megalite.mpu",
        "print_rank_0": "megalite.messages",
        "read_alignment": "megalite.formats.alignments",
        "read_history": "megalite.metrics",
        "register_model": "megalite.specs",
        "train": "megalite.training.from_python",
    },
)
