"""Alignment files, and the form in which a dataset stores an alignment."""

import re

import numpy as np

from megalite.data.helpers import native
from megalite.data.inputs import Input
from megalite.messages import UserError
from megalite.tokenizer.protein import END_OF_QUERY, GAP, TOKENS

ENDINGS = {".a3m", ".a2m", ".afa", ".aln", ".clustal", ".fa", ".faa", ".fas", ".fasta", ".sto", ".sth", ".stk"}
_START = re.compile(rb"\s*(#.*STOCKHOLM|(#.*\s+)*(>|CLUSTAL|.{0,40}multiple sequence alignment|[-.A-Z]{10,}\n))")
_NUCLEOTIDES = [TOKENS.index(letter) for letter in "ACGTUN"]


def looks_like_alignment(source: Input, data: bytes) -> bool:
    return source.plain_name.suffix.lower() in ENDINGS or bool(_START.match(data, 0, 1 << 16))


def parse_alignments(source: Input, data: bytes) -> dict[str, np.ndarray]:
    """The file's alignments by name, as uint8 `[rows, columns]` with the query first."""
    try:
        alignments = native.parse_alignments(data)
    except ValueError as error:
        raise UserError(f"{source.path}, {error}.") from None
    if not alignments:
        raise UserError(f"{source.path} is empty: it holds no sequence. Remove it, or run the search again.")
    if any(map(_is_nucleic, alignments)):
        raise UserError(f"{source.path} holds DNA or RNA, not protein. Translate it, or remove it.")
    name = source.plain_name
    stem = (name.with_suffix("") if name.suffix.lower() in ENDINGS else name).as_posix()
    return {stem if len(alignments) == 1 else f"{stem}#{i}": rows for i, rows in enumerate(alignments, 1)}


def _is_nucleic(rows: np.ndarray) -> bool:
    letters = np.bincount(rows[:8].ravel(), minlength=len(TOKENS))
    residues, bases = letters.sum() - letters[GAP], letters[_NUCLEOTIDES]
    return bool(residues >= 30 and bases.sum() >= 0.95 * residues and np.count_nonzero(bases) >= 4)


def to_item(rows: np.ndarray) -> np.ndarray:
    """Protein-MSA's stored form: the query, one `|`, then the other rows end to end."""
    return np.concatenate([rows[0], np.array([END_OF_QUERY], rows.dtype), rows[1:].ravel()])


def item_width(item: np.ndarray) -> int:
    """The number of columns of a stored alignment; 0 if the item is no alignment."""
    head = item[:4096] == END_OF_QUERY  # nearly always enough, and spares reading the rest from the disk
    return int(np.argmax(head if head.any() else item == END_OF_QUERY)) if len(item) else 0
