"""Settings as a flat mapping of flags' names, from a YAML file or from Python. A script's own parser checks them."""

import argparse
import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megalite.config import megatron
from megalite.config.flags import Parser, flag_name
from megalite.files import read_text
from megalite.messages import UserError

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS: dict[object, str] = {int: "a whole number", float: "a number"}
_NULL = "tag:yaml.org,2002:null"


class Entry(NamedTuple):
    place: str  # for messages
    key: str
    words: list[str] | None  # as they would be typed. None leaves the setting out.


def read_entries(path: Path) -> Iterator[Entry]:
    """Values stay as they are written: to YAML, `1e-4` is text, `no` is false and `010` is 8."""
    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or "it has a control character"
        raise UserError(f"{place}: this is not YAML ({cause}). Write each line as in `hidden-size: 64`.") from None
    if root is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} is no mapping of settings. Write each line as in `hidden-size: 64`.")
    for key, value in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        parts = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *parts)):
            raise UserError(f"{place}: settings are not nested. Give each one a line of its own, with no indent.")
        yield Entry(place, key.value, None if value.tag == _NULL else [node.value for node in parts])


def entries_of(values: Mapping[str, Any], place: str) -> Iterator[Entry]:
    for key, value in values.items():
        parts = value if isinstance(value, list | tuple) else [value]
        words = [os.fspath(part) if isinstance(part, os.PathLike) else str(part) for part in parts]
        yield Entry(place, key, None if value is None else words)


def convert_entries(entries: Iterator[Entry], parser: Parser) -> dict[str, Any]:
    """The values, by the names that the parser stores them under."""
    values: dict[str, Any] = {}
    for place, key, words in entries:
        name = key.lstrip("-")
        action = parser.find_action(name)
        if action is None and megatron.is_needless(flag_name(name)):
            continue
        action = action or parser.find_action(megatron.rename(flag_name(name)).lstrip("-"))
        if action is None:
            raise UserError(f"{place}: {key} is no setting of this script. {_suggest(name, parser)}")
        if action.dest in values:
            raise UserError(f"{place}: {key} is set a second time. Keep one.")
        if words is not None:
            try:
                values[action.dest] = _convert(action, name, words)
            except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
                raise UserError(f"{place}: {key} is {' '.join(words)!r}, but {error}.") from None
    return values


def _suggest(name: str, parser: Parser) -> str:
    nearest = difflib.get_close_matches(flag_name(name), parser.flags, n=1, cutoff=0.5)
    if not nearest:
        return "See its --help."
    key = nearest[0].lstrip("-")
    return f"Did you mean {key.replace('-', '_') if '_' in name else key}?"


def _convert(action: argparse.Action, name: str, words: list[str]) -> object:
    if action.nargs in (None, 0, "?") and len(words) != 1:
        raise ValueError("must be one value")
    if action.nargs == 0:
        if words[0].lower() not in _TRUTHS:
            raise ValueError("must be true or false")
        is_reversed = action.const is False and name.replace("-", "_") != action.dest  # such as no-compile
        return _TRUTHS[words[0].lower()] != is_reversed
    if action.nargs in (None, "?"):
        return _convert_word(action, words[0])
    if len(words) == 1 and re.match(r"[\d.]+\s", words[0]) and not os.path.exists(words[0]):
        words = words[0].split()  # numbers or a blend, as on the command line
    if isinstance(action.nargs, int) and len(words) != action.nargs:
        raise ValueError(f"must be {action.nargs} values")
    if action.nargs == "+" and not words:
        raise ValueError("must be at least one value")
    return [_convert_word(action, word) for word in words]


def _convert_word(action: argparse.Action, word: str) -> object:
    value: object = megatron.rename_value(word) if action.choices else word
    if callable(action.type):
        try:
            value = action.type(word)
        except ValueError:
            raise ValueError(f"must be {_KINDS.get(action.type, 'of another kind')}") from None
    if action.choices and value not in action.choices:
        raise ValueError(f"must be one of {', '.join(map(str, action.choices))}")
    return value
