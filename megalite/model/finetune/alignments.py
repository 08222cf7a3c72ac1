"""Giving each example its alignment."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from megalite.formats.alignments import Alignment, find_alignments
from megalite.formats.entries import map_entries
from megalite.formats.examples import Example, Examples
from megalite.formats.mutants import parse_mutant
from megalite.formats.readers import Record
from megalite.messages import UserError

_MUTANT = re.compile(r"(?i)\s*(wt|[a-z]-?\d.*)\s*")
_LEAST_IDENTITY = 0.5  # with the query. Below it, the alignment is that of another protein.


class Alignments:
    """They are matched to the examples by id. If there is only one, it serves them all."""

    def __init__(self, alignments: Iterable[Alignment], place: str) -> None:
        self.place = place
        self.all = list(alignments)
        self.by_name = defaultdict(list)
        for alignment in self.all:
            for name in {alignment.name.lower(), PurePosixPath(alignment.name).name.lower()}:
                self.by_name[name].append(alignment)

    @classmethod
    def read(cls, path: str) -> "Alignments":
        return cls(find_alignments([path]), path)

    def attach(self, examples: Iterable[Example | UserError]) -> Examples:
        return map_entries(lambda example: _attach(example, self._find(example.record)), examples)

    def _find(self, record: Record) -> Alignment:
        found = self.all if len(self.all) == 1 else self.by_name.get(record.name.lower(), [])
        if len(found) != 1:
            cause = f"{len(found)} alignments" if found else "no alignment"
            raise UserError(
                f"{record.place}: {self.place} has {cause} named {record.name}. Name one file after each id."
            )
        return found[0]


def as_example(alignment: Alignment) -> Example:
    return _attach(Example(Record(alignment.name, alignment.name, [""])), alignment)


def _attach(example: Example, alignment: Alignment) -> Example:
    """The example's text is a sequence as long as the query, a mutant such as `A24G:T50S`, or nothing."""
    record = example.record
    query = alignment.query
    text = str(record.texts[0])
    sequence = "".join(text.split()).upper().removesuffix("*") or query
    if _MUTANT.fullmatch(text):
        sequence = _mutate(alignment, text, record.place)
    if len(sequence) != len(query):
        raise UserError(
            f"{record.place}: the sequence has {len(sequence)} residues, and the query of {alignment.name} has "
            f"{len(query)}. Give the residues that the alignment covers, with - for a deletion."
        )
    if sum(map(str.__eq__, sequence, query)) < _LEAST_IDENTITY * len(query):
        raise UserError(f"{record.place}: the sequence is unlike the query of {alignment.name}. Check the ids.")
    record.texts = [sequence]
    example.alignment = alignment.rows
    example.chain_lengths = alignment.chain_lengths
    return example


def _mutate(alignment: Alignment, text: str, place: str) -> str:
    letters = list(alignment.query)
    try:
        for change in parse_mutant(text, alignment.query, alignment.first_number - 1):
            letters[change.place] = change.new
    except ValueError as error:
        raise UserError(f"{place}: {error}. A header such as >name/24-286 numbers the query.") from None
    return "".join(letters)
