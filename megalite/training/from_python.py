"""`megalite.train`: a built-in script's run as a function call, for notebooks and sweeps."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from megalite.config.command_line import parse_command_line
from megalite.messages import UserError
from megalite.specs import built_in_specs
from megalite.training.callbacks import Callback
from megalite.training.failures import explain
from megalite.training.pretraining import Result, Script, run_script
from megalite.training.signals import restart_clock


def train(model: str, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Result:
    """The keywords are the script's flags, as in `train("msa", hidden_size=128, save="runs/a")`.

    Bad input raises `UserError`. Ctrl-C saves the run and then raises `KeyboardInterrupt`, which ends a sweep too.
    """
    specs = {spec.kind: spec for spec in built_in_specs()}
    if model not in specs:
        raise UserError(f"megalite.train has no model {model!r}. Give one of {', '.join(specs)}.")
    module = import_module(specs[model].script)
    restart_clock()
    try:
        result = run_script(
            Script.of(module),
            lambda: parse_command_line([], None, module.DEFAULTS | specs[model].choice, keywords=settings),
            [*module.make_callbacks(), *callbacks],
        )
    except (RuntimeError, MemoryError) as error:
        message = explain(error)
        if message is None:
            raise
        raise UserError(message) from None
    if result.stopped_by == "SIGINT":
        raise KeyboardInterrupt
    if result.stopped_by in ("SIGTERM", "SIGUSR1"):  # these are meant for the process
        sys.exit(0)
    return result
