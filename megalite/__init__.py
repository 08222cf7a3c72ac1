"""Megatron-style pretraining where every parallel layout gives the same run.

The names here load on first use, so that `megalite --help` and preprocessing do not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megalite import mpu
    from megalite.config import IterCounter, get_args
    from megalite.data.sources import get_tokenizer
    from megalite.inference import load_model, read_alignment
    from megalite.messages import UserError, print_rank_0
    from megalite.metrics import read_history
    from megalite.training.timers import get_timers

__version__ = "0.1.0"
__all__ = [
    "IterCounter",
    "UserError",
    "get_args",
    "get_timers",
    "get_tokenizer",
    "load_model",
    "mpu",
    "print_rank_0",
    "read_alignment",
    "read_history",
]

_HOMES = {
    "IterCounter": "config",
    "UserError": "messages",
    "get_args": "config",
    "get_timers": "training.timers",
    "get_tokenizer": "data.sources",
    "load_model": "inference",
    "print_rank_0": "messages",
    "read_alignment": "inference",
    "read_history": "metrics",
}


def __getattr__(name: str) -> Any:
    if name == "mpu":
        return import_module("megalite.mpu")
    if name in _HOMES:
        return getattr(import_module(f"megalite.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'megalite' has no attribute {name!r}")
