"""Settings: typed groups, the command line that fills them, and `get_args()` for users' scripts."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from megalite.config.config import Config
from megalite.config.flags import Parser, add_flags
from megalite.config.megatron import translate
from megalite.config.presets import PRESETS
from megalite.messages import UserError

__all__ = ["Config", "IterCounter", "get_args", "parse_args", "set_args"]

_args: Config | None = None


def parse_args(
    argv: Sequence[str] | None = None,
    extra_args_provider: Callable[[Any], Any] | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    world_size: int | None = None,
) -> Config:
    """Read the command line. From weakest to strongest: the fields' defaults, `args_defaults`, `--preset`, flags."""
    defaults = dict(args_defaults or {})
    defaults = PRESETS.get(defaults.get("preset", "tiny"), {}) | defaults
    parser = Parser(usage="%(prog)s [flags]", description="Train a model. Every flag has a default that works.")
    shown = defaults | {"train_iters": None} if "epochs" in defaults else defaults
    for group in Config.__bases__:
        add_flags(parser, group, shown, defaults.get("model_type"))
    if extra_args_provider:
        extra_args_provider(parser)
    known = {field.name for field in dataclasses.fields(Config)}
    parser.set_defaults(**{name: value for name, value in defaults.items() if name not in known})

    flags = vars(parser.parse(translate(sys.argv[1:] if argv is None else argv, parser.flags)))
    chosen = PRESETS[flags["preset"]] | flags if "preset" in flags else flags
    if "train_iters" in flags:
        defaults.pop("epochs", None)
    elif "epochs" in flags:
        chosen.pop("train_iters", None)
    if chosen.keys() & {"bf16", "fp16", "fp32"}:
        defaults |= {"bf16": False, "fp16": False, "fp32": False}
    ranks = int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size
    values: dict[str, Any] = defaults | chosen | {"given": frozenset(chosen), "world_size": ranks}
    config = Config(**{name: value for name, value in values.items() if name in known})
    vars(config).update({name: value for name, value in values.items() if name not in known})
    return config


def set_args(config: Config) -> None:
    global _args
    _args = config


def get_args() -> Config:
    """The running job's settings. It still answers after `pretrain` has returned."""
    if _args is None:
        raise UserError(
            "get_args() has nothing to give before pretrain() starts. Call it inside the functions that you pass to "
            "pretrain(), or hand the model a Config of your own."
        )
    return _args


class IterCounter:
    @staticmethod
    def get_iter() -> int:
        """The number of steps that the run has finished."""
        return get_args().iteration
