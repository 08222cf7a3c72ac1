"""Readers give a bad record as its error, in its place. Whoever reads them then stops there, or skips it."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from megalite.messages import UserError, is_rank_0

A = TypeVar("A")
B = TypeVar("B")
SKIP_HINT = " (--skip-bad leaves bad input out.)"


def each(convert: Callable[[A], B], entries: Iterable[A | UserError]) -> Iterator[B | UserError]:
    """`map`, where an entry that `convert` refuses becomes that error."""
    for entry in entries:
        try:
            result = entry if isinstance(entry, UserError) else convert(entry)
        except UserError as error:
            result = error
        yield result


def sound(entries: Iterable[A | UserError], hint: str = "") -> Iterator[A]:
    """Stop at the first bad one."""
    for entry in entries:
        if isinstance(entry, UserError):
            raise UserError(f"{entry}{hint}")
        yield entry


def without_bad(entries: Iterable[A | UserError], tally: Counter[str] | None = None) -> Iterator[A]:
    """Leave out the bad ones. Given a tally, they are listed and counted too."""
    for entry in entries:
        if not isinstance(entry, UserError):
            yield entry
        elif tally is not None:
            tally["bad records or files left out"] += 1
            if is_rank_0():
                print(f"skipped: {entry}", file=sys.stderr)
