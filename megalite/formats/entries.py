"""Readers give a bad record as its error, in its place. Whoever reads them then stops there, or skips it."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from megalite.messages import UserError, is_rank_0

Record = TypeVar("Record")
Converted = TypeVar("Converted")
SKIP_HINT = " (--skip-bad leaves bad input out.)"


def map_entries(
    convert: Callable[[Record], Converted], entries: Iterable[Record | UserError]
) -> Iterator[Converted | UserError]:
    """`map`, where an entry that `convert` refuses becomes that error."""
    for entry in entries:
        try:
            result = entry if isinstance(entry, UserError) else convert(entry)
        except UserError as error:
            result = error
        yield result


def raise_at_bad(entries: Iterable[Record | UserError], hint: str = "") -> Iterator[Record]:
    for entry in entries:
        if isinstance(entry, UserError):
            raise UserError(f"{entry}{hint}")
        yield entry


def skip_bad(entries: Iterable[Record | UserError], tally: Counter[str] | None = None) -> Iterator[Record]:
    """Given a tally, the bad entries are listed and counted too."""
    for entry in entries:
        if not isinstance(entry, UserError):
            yield entry
        elif tally is not None:
            tally["bad records or files left out"] += 1
            if is_rank_0():
                print(f"skipped: {entry}", file=sys.stderr)
