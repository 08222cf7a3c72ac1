"""A run's settings as a config file, from which `--config` makes the same run."""

import os
import sys
from typing import Any

import yaml

from megalite.config.flags import flag_name, flags_of
from megalite.config.settings import Settings


def plain_values(settings: Settings) -> dict[str, Any]:
    """Each setting that the script has a flag for, as a value that JSON and YAML can hold."""
    values = settings.flatten()
    return {name: _as_plain(values[name]) for name in settings.offered if name in values}


def _as_plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_as_plain(part) for part in value]
    return value if value is None or isinstance(value, bool | int | float) else str(value)


def config_text(settings: Settings, awaits_checkpoint: bool = False) -> str:
    """A value that follows from others, from the machine or from a checkpoint that is still to be read is a comment.

    So the file can be the start of another run: a new `train-iters` then moves the end of the decay too.
    """
    following = {name for group in settings.groups for name, about in flags_of(group) if about.only_if_given}
    following |= settings.derived
    following.discard("global_batch_size")  # or the run would depend on the number of ranks
    if not (settings.length.epochs or settings.length.train_samples):
        following.discard("train_iters")
    if awaits_checkpoint:
        following |= set(settings.offered)
    following -= settings.given
    output = settings.output
    if output.load and output.save and os.path.realpath(output.load) == os.path.realpath(output.save):
        following.add("load")  # Megatron's way to resume. Under another --save it would load the finished run.

    lines = ["# Settings for --config. Those in comments are left to follow from the others."]
    for name, value in plain_values(settings).items():
        if value is not None:
            line = _dump(flag_name(name).lstrip("-"), value)
            lines.append(f"# {line}" if name in following else line)
    return "\n".join(lines) + "\n"


def _dump(key: str, value: object) -> str:
    """On one line."""
    text = yaml.safe_dump([value], default_flow_style=True, width=sys.maxsize, allow_unicode=True)
    return f"{key}: {text.strip()[1:-1]}"
