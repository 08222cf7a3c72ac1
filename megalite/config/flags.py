"""From dataclass fields to command-line flags, their help and their checks."""

import argparse
import dataclasses
import difflib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from megalite.config.megatron import translate
from megalite.messages import UserError, notice

Group = TypeVar("Group")

SCRIPT_S = "script:"  # before the name of a script's own setting, where megalite has one of that name


@dataclass(frozen=True)
class Flag:
    """What the command line knows of a setting, beside its name, type and default."""

    help: str
    metavar: str | tuple[str, ...] | None = None
    choices: Sequence[str] | None = None
    least: float = -math.inf
    most: float = math.inf
    below: float = math.inf
    off: str | None = None  # the name of a flag that sets it to False
    excludes: Sequence[str] = ()  # settings that cannot be on beside it
    in_recipe: bool = False  # a resumed run may change it, but is then another run
    only_if_given: bool = False  # to name its default is not the same as to leave it out, so config.yaml does not
    repeats: bool = False  # a list, to which each use of the flag adds
    count: int | None = None  # of the values in a list, if that is fixed


def flag(default: Any, help: str, **options: Any) -> Any:
    """A dataclass field that is also a flag. The options are the fields of `Flag`."""
    return dataclasses.field(default=default, metadata={"flag": Flag(help, **options)})


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def fields_of(group: object) -> tuple[dataclasses.Field[object], ...]:
    assert dataclasses.is_dataclass(group)
    return dataclasses.fields(group)


def flags_of(group: object) -> Iterator[tuple[str, Flag]]:
    """A group may also have settings that are no flags, since the data or the machine decide them."""
    for field in fields_of(group):
        if "flag" in field.metadata:
            yield field.name, field.metadata["flag"]


def pick(group: type, values: Mapping[str, object]) -> dict[str, Any]:
    """Those of `values` that belong to the group."""
    return {field.name: values[field.name] for field in fields_of(group) if field.name in values}


def make_group(group: type[Group], values: Mapping[str, object]) -> Group:
    made = group(**pick(group, values))
    check_bounds(made)
    return made


def check_bounds(group: object) -> None:
    for name, about in flags_of(group):
        value = getattr(group, name)
        if about.choices and value is not None and value not in about.choices:
            raise UserError(f"{flag_name(name)} is {value!r}, but must be one of {', '.join(about.choices)}.")
        if not isinstance(value, int | float):
            continue
        rules = {
            "a finite number": math.isfinite(value),
            f"at least {about.least}": value >= about.least,
            f"at most {about.most}": value <= about.most,
            f"below {about.below}": value < about.below,
        }
        for rule, holds in rules.items():
            if not holds:
                raise UserError(f"{flag_name(name)} is {value}, but must be {rule}.")


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one message, with a suggestion for a typo."""

    passes_on = False  # the arguments that it does not know, as `rest`
    takes_megatron_flags = False

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    @property
    def destinations(self) -> set[str]:
        return {action.dest for action in self._actions}

    @property
    def shown_destinations(self) -> list[str]:
        """In the order of --help."""
        shown = (action for action in self._actions if action.help != argparse.SUPPRESS and action.dest != "help")
        return list(dict.fromkeys(action.dest for action in shown))

    def find_action(self, key: str) -> argparse.Action | None:
        """By a flag's name without its dashes, or by the name that it stores under."""
        action = self._option_string_actions.get(flag_name(key)) or self._option_string_actions.get(f"--{key}")
        action = action or next((one for one in self._actions if one.dest == key.replace("-", "_")), None)
        return None if action is None or action.dest == "help" else action

    def add_script_s_flags(self, add: Callable[[argparse.ArgumentParser], object]) -> None:
        """One that has the name of ours replaces it, so that a new flag of megalite's breaks no script."""
        ours = dict(self._option_string_actions)
        for container in (self, *self._action_groups):
            container.conflict_handler = "resolve"
        add(self)
        for name, action in ours.items():
            theirs = self._option_string_actions[name]
            if theirs is not action:
                notice(f"the script has a flag {name} of its own, so megalite's flag of that name is off.")
                if theirs.dest == action.dest:
                    theirs.metavar = theirs.metavar or theirs.dest.upper()
                    theirs.dest = SCRIPT_S + theirs.dest

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        values, unknown = self.parse_known_args(translate(argv, self.flags) if self.takes_megatron_flags else argv)
        if self.passes_on:
            values.rest = unknown
        elif unknown:
            name = unknown[0].partition("=")[0]
            nearest = difflib.get_close_matches(name, self.flags, n=1, cutoff=0.7)
            hint = f" (did you mean {nearest[0]}?)" if nearest else ""
            self.error(f"unknown argument {name}{hint}")
        return values

    def add_group(
        self,
        group: type,
        defaults: Mapping[str, object] | None = None,
        without: Collection[str] = (),
        hidden: Collection[str] = (),
    ) -> None:
        """Add a dataclass's flags under its docstring. Only the flags that the user gives appear in the result."""
        section = self.add_argument_group(group.__doc__)
        types = get_type_hints(group)
        shown = {field.name: field.default for field in fields_of(group)} | dict(defaults or {})
        for name, about in flags_of(group):
            if name in without:
                continue
            text = argparse.SUPPRESS if name in hidden else _help_text(about, shown[name])
            options = _parsing_options(types[name], about)
            section.add_argument(flag_name(name), dest=name, default=argparse.SUPPRESS, help=text, **options)
            if about.off:
                text = f"the reverse of {flag_name(name)}"
                section.add_argument(about.off, dest=name, default=argparse.SUPPRESS, help=text, action="store_false")


def _help_text(about: Flag, default: object) -> str:
    text = about.help if default is None or default is False else f"{about.help} (default: {default})"
    return text.replace("%", "%%")


def _parsing_options(kind: type, about: Flag) -> dict[str, Any]:
    if isinstance(kind, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if kind is bool:
        return {"action": "store_true"}
    if get_origin(kind) is list:
        action = "extend" if about.repeats else "store"
        return {"action": action, "nargs": about.count or "+", "type": get_args(kind)[0], "metavar": about.metavar}
    if about.choices:
        return {"choices": about.choices}
    return {"type": kind, "metavar": about.metavar or {int: "N", float: "X"}.get(kind, "TEXT")}
