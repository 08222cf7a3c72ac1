"""Mutants as ProteinGym writes them, and tables of them with their measurements."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megalite.formats.alignments import Alignment
from megalite.formats.entries import raise_at_bad
from megalite.formats.inputs import Input
from megalite.formats.numbers import parse_column
from megalite.formats.proteins import AMINO_ACID_LETTERS
from megalite.formats.tables import Table, to_key
from megalite.messages import UserError, count, notice

_CHANGE = re.compile(r"([A-IK-Z])(-?\d{1,9})([A-IK-Z])")
_MUTANT_NAMES = ("mutant", "mutation", "mutations", "variant")
_MEASURED_NAMES = ("dms_score", "fitness", "measured", "score")


class Change(NamedTuple):
    old: str
    place: int  # in the query, from 0
    new: str


Mutant = list[Change]


class Mismatch(ValueError):
    """The mutant is well formed, but does not fit the query."""


def parse_mutant(text: str, query: str, offset: int) -> Mutant:
    """`A24G` or `A24G:T50S`, where the query's first residue has the number `1 + offset`. `WT` changes nothing."""
    written = text.strip().upper()
    if written == "WT":
        return []
    changes = []
    for part in re.split(r"[:,;/+\s]+", written):
        match = _CHANGE.fullmatch(part)
        if not match:
            raise ValueError(f"{text!r} is no list of substitutions. Write it as A24G or A24G:T50S, or remove it")
        change = Change(match[1], int(match[2]) - 1 - offset, match[3])
        if not 0 <= change.place < len(query):
            raise Mismatch(f"{part} is outside the query, which runs from {1 + offset} to {len(query) + offset}")
        if query[change.place] != change.old:
            found = query[change.place]
            raise Mismatch(f"{part} has the wild type {change.old}, but the query has {found} at {match[2]}")
        changes.append(change)
    if len({change.place for change in changes}) < len(changes):
        raise ValueError(f"{text!r} changes one position twice. Mend it, or remove it")
    return changes


def count_fitting_sites(texts: Sequence[str], query: str) -> tuple[Counter[int], int]:
    """By offset, how many of the named sites have their wild type in the query; and how many sites there are."""
    sites = {(old, int(number)) for text in texts for old, number, _ in _CHANGE.findall(text.upper())}
    offsets = (number - 1 - place for old, number in sites for place, letter in enumerate(query) if letter == old)
    return Counter(offsets), len(sites)


@dataclass
class Assay:
    header: list[str]
    rows: list[list[str]]
    mutants: list[Mutant]
    offset: int
    places: Sequence[str] = ()  # of the rows, for messages
    delimiter: str | None = None

    @classmethod
    def of_all_singles(cls, alignment: Alignment, offset: int | None) -> "Assay":
        query = alignment.query
        if offset is None:
            offset = _take_header_offset(alignment)
        changes = [Change(old, place, new) for place, old in enumerate(query) for new in AMINO_ACID_LETTERS]
        changes = [change for change in changes if change.new != change.old]
        rows = [[f"{old}{place + 1 + offset}{new}"] for old, place, new in changes]
        return cls(["mutant"], rows, [[change] for change in changes], offset)

    @classmethod
    def read(cls, source: Input, encoding: str | None, alignment: Alignment, offset: int | None) -> "Assay":
        path = source.path
        table = Table(source, encoding, _MUTANT_NAMES)
        lines = list(raise_at_bad(table.lines()))
        if not lines:
            raise UserError(f"{path} has no mutant below its header. Add some, or drop --mutants.")
        header = table.header or ["mutant", *(f"column {number}" for number in range(2, table.width + 1))]
        keys = list(map(to_key, header))
        column = next(keys.index(name) for name in _MUTANT_NAMES if name in keys)
        texts = [row.cells[column] for row in lines]
        places = [f"{path}, line {row.line}" for row in lines]

        query = alignment.query
        fitting, sites = count_fitting_sites(texts, query)
        if offset is None:  # the query's own numbers from 1, unless the header's fit better
            offset = _take_header_offset(alignment) if fitting[alignment.first_number - 1] > fitting[0] else 0
        mutants = []
        for place, text in zip(places, texts, strict=True):
            try:
                mutants.append(parse_mutant(text, query, offset))
            except Mismatch as error:
                likely = max(fitting, key=lambda one: (fitting[one], -abs(one)), default=0)
                share = fitting[likely] / sites
                mend = f"With --offset {likely}, the likely one, {share:.0%} of the table's positions match"
                raise UserError(
                    f"{place}: {error}. {mend}{', so mend this line' if likely == offset else ''}."
                ) from None
            except ValueError as error:
                hint = "" if table.header or mutants else " If it is a header, name its column mutant."
                raise UserError(f"{place}: {error}.{hint}") from None
        return cls(header, [row.cells for row in lines], mutants, offset, places, table.delimiter)

    def find_measurements(self, named: str | None, decimal_mark: str | None) -> tuple[str, np.ndarray] | None:
        """The column's name, and its values, with NaN where there is none."""
        columns = {to_key(name): place for place, name in enumerate(self.header)}
        wanted = [to_key(named)] if named else _MEASURED_NAMES
        column = next((columns[name] for name in wanted if name in columns), None)
        if column is None and named:
            raise UserError(f"--measured {named} is no column of the table, which has {', '.join(self.header)}.")
        if column is None:
            return None
        name = self.header[column]
        values = parse_column([row[column] for row in self.rows], self.places, self.delimiter, decimal_mark)
        missing = int(np.isnan(values).sum())
        if missing:
            notice(f"{count(missing, 'mutant')} with no number in {name}: left out of the correlation.")
        return name, values


def _take_header_offset(alignment: Alignment) -> int:
    if alignment.first_number != 1:
        notice(f"residues are numbered from {alignment.first_number}, as the query's header says. --offset sets that.")
    return alignment.first_number - 1
