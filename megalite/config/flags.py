"""From dataclass fields to command-line flags, their help and their checks."""

import argparse
import dataclasses
import difflib
import math
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, NoReturn, get_args, get_origin

from megalite.messages import UserError

_METAVARS = {  # by the last word of a flag's name
    **dict.fromkeys(("path", "model", "from", "pretrained"), "PATH"),
    **dict.fromkeys(("save", "load", "dir", "structures"), "FOLDER"),
    **dict.fromkeys(("file", "exclude", "replies"), "FILE"),
    **{"column": "COLUMN", "keys": "KEY", "include": "GLOB", "split": "A,B,C", "encoding": "NAME", "shard": "I/N"},
}


def flag(default: Any, help: str, **options: Any) -> Any:
    """A dataclass field that is also a flag.

    Options: `choices`; the bounds `least`, `most` and `below`; `off`, the name of a flag that sets it to False;
    `models` or `without`, the scripts that have the flag or lack it; and `hidden`, those that take it only for the sake
    of Megatron's command lines. A user's own script has every flag.
    """
    return dataclasses.field(default=default, metadata={"help": help, **options})


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one message, with a suggestion for a typo."""

    passes_on = False  # the arguments that it does not know, as `rest`

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        values, unknown = self.parse_known_args(argv)
        if self.passes_on:
            values.rest = unknown
        elif unknown:
            name = unknown[0].partition("=")[0]
            near = difflib.get_close_matches(name, self.flags, n=1, cutoff=0.7)
            self.error(f"unknown argument {name}" + (f" (did you mean {near[0]}?)" if near else ""))
        return values


def add_flags(parser: Parser, group: type, defaults: Mapping[str, Any], model: str | None = None) -> None:
    """Add a dataclass's own flags under its docstring. Only the flags that the user gives appear in the result."""
    section = parser.add_argument_group(group.__doc__)
    for field in dataclasses.fields(group):
        about = field.metadata
        if field.name not in group.__annotations__ or "help" not in about:
            continue
        if model and (model not in about.get("models", [model]) or model in about.get("without", [])):
            continue
        kind: Any = field.type
        if isinstance(kind, UnionType):
            kind = next(option for option in get_args(kind) if option is not NoneType)
        default = defaults.get(field.name, field.default)
        text = about["help"] if default is None or default is False else f"{about['help']} (default: {default})"
        text = argparse.SUPPRESS if model in about.get("hidden", []) else text.replace("%", "%%")
        options: dict[str, Any] = {"dest": field.name, "default": argparse.SUPPRESS, "help": text}
        metavar = {int: "N", float: "X"}.get(kind) or _METAVARS.get(field.name.rpartition("_")[2], "TEXT")
        name = flag_name(field.name)
        if kind is bool:
            section.add_argument(name, action="store_true", **options)
            if "off" in about:
                options["help"] = f"the reverse of {name}"
                section.add_argument(about["off"], action="store_false", **options)
        elif get_origin(kind) is list:
            section.add_argument(name, nargs="+", metavar=metavar, **options)
        elif "choices" in about:
            choices = about["choices"](model) if callable(about["choices"]) else about["choices"]
            section.add_argument(name, choices=choices, **options)
        else:
            section.add_argument(name, type=kind, metavar=metavar, **options)


def check_bounds(config: Any) -> None:
    for field in dataclasses.fields(config):
        value, about = getattr(config, field.name), field.metadata
        if not isinstance(value, int | float):
            continue
        rules = {
            "a finite number": math.isfinite(value),
            f"at least {about.get('least')}": value >= about.get("least", -math.inf),
            f"at most {about.get('most')}": value <= about.get("most", math.inf),
            f"below {about.get('below')}": value < about.get("below", math.inf),
        }
        for rule, holds in rules.items():
            if not holds:
                raise UserError(f"{flag_name(field.name)} is {value}, but must be {rule}.")
