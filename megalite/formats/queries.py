"""The proteins that a model is asked about: alignments, or single sequences as alignments of one row."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from megalite.config.groups import InputSettings
from megalite.files import UniqueNames
from megalite.formats.alignments import Alignment, looks_like_alignment, read_alignments
from megalite.formats.entries import map_entries
from megalite.formats.inputs import Input, find_inputs, unpack
from megalite.formats.proteins import TOKENS
from megalite.formats.readers import Record, is_fasta, is_table, read_sequences
from megalite.formats.tables import has_typed_rows
from megalite.formats.text import head_text
from megalite.messages import UserError

_ALIGNED_ENDINGS = (".a3m", ".a2m", ".afa", ".aln", ".ffdata")
_IDS = {letter: TOKENS.index(letter) for letter in TOKENS if letter.isalpha()} | {"J": TOKENS.index("X")}
_SPAN = re.compile(r"(.+)/(\d{1,9})-(\d{1,9})")

Proteins = Iterator[Alignment | UserError]


def find_proteins(paths: Sequence[str], takes_sequences: bool) -> Proteins:
    """Each protein, or what is wrong with it. If the model `takes_sequences`, so do FASTA with no gaps, and tables."""
    names = UniqueNames()
    is_empty = True
    for source in unpack(find_inputs(paths)):
        try:
            for protein in _read(source, takes_sequences):
                is_empty = False
                yield protein if isinstance(protein, UserError) else protein.renamed(names.make(protein.name))
        except UserError as error:
            is_empty = False
            yield error
    if is_empty:
        raise UserError(f"there is no alignment or sequence in {', '.join(paths)}. Check the path.")


def _read(source: Input, takes_sequences: bool) -> Proteins:
    if source.in_folder and not looks_like_alignment(source):
        return iter(())
    if not (takes_sequences and _holds_sequences(source)):
        return read_alignments(source)
    return map_entries(_from_record, read_sequences(source, InputSettings()))


def _holds_sequences(source: Input) -> bool:
    if has_typed_rows(source) or is_table(source):
        return True
    has_gaps = re.search(r"(?m)^[^>;#\n]*[-.]", head_text(source))
    return is_fasta(source) and source.ending not in _ALIGNED_ENDINGS and not has_gaps


def _from_record(record: Record) -> Alignment:
    name = next(iter(record.name.split()), "sequence")
    try:
        protein = from_sequence(str(record.texts[0]), name)
    except UserError as error:
        raise UserError(f"{record.place}: {error}") from None
    span = _SPAN.fullmatch(name)
    if span and int(span[3]) - int(span[2]) + 1 == protein.rows.shape[1]:
        protein = protein.renamed(span[1])
        protein.first_number = int(span[2])
    return protein


def from_sequence(sequence: str, name: str = "the sequence") -> Alignment:
    letters = "".join(sequence.split()).upper().removesuffix("*")
    wrong = set(letters) - _IDS.keys()
    if wrong or not letters:
        raise UserError(f"{name} has {repr(min(wrong)) + ', which is ' if wrong else ''}no residue. Mend it.")
    return Alignment(name, np.array([[_IDS[letter] for letter in letters]], np.uint8))


def with_chain_breaks(protein: Alignment, breaks: Sequence[int] | None) -> Alignment:
    """`breaks` are the columns where a new chain starts, counted from 0. They win over the file's header."""
    if not breaks:
        return protein
    length = protein.rows.shape[1]
    lengths = tuple(stop - start for start, stop in pairwise([0, *breaks, length]))
    if min(lengths) < 1:
        raise UserError(
            f"--chain-breaks {' '.join(map(str, breaks))} does not fit {protein.name}, which has {length} columns. "
            f"Give rising numbers from 1 to {length - 1}."
        )
    broken = protein.renamed(protein.name)
    broken.chain_lengths = lengths
    return broken
