"""What megalite says to its user: errors, notices and plain lines, each from one rank."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

_said: set[str] = set()
_output_is_closed = False


class UserError(Exception):
    """A fault that the user can mend. The text names the place, the cause and the mend; no traceback is shown."""


def is_rank_0() -> bool:
    return os.environ.get("RANK", "0") == "0"


def print_rank_0(message: object) -> None:
    """Print a line once for the whole job."""
    if is_rank_0():
        try:
            print(message, flush=True)
        except BrokenPipeError:
            close_output()


def close_output() -> None:
    """The output's reader, such as `head`, has had enough. What is printed from now on goes nowhere."""
    global _output_is_closed
    _output_is_closed = True
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def output_is_closed() -> bool:
    return _output_is_closed


def notice(message: str) -> None:
    """Tell the user, once in a run, of something that they may not expect."""
    if message not in _said:
        _said.add(message)
        print_rank_0(f"note: {message}")


def forget_notices() -> None:
    _said.clear()


def print_error(message: object) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)


def count(number: int, noun: str) -> str:
    """`count(1200, "item")` is "1,200 items"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def align(table: Sequence[Sequence[object]]) -> str:
    """A table for the screen."""
    rows = [list(map(str, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f'this needs {error.name or module}, which is not installed. In the checkout: pip install -e ".[{extra}]"'
        ) from None
