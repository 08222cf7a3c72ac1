"""Alignment files, and the form in which a dataset stores an alignment."""

import codecs
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from megalite.config.schema import InputConfig
from megalite.data.entries import sound
from megalite.data.helpers import native
from megalite.data.inputs import Input, find_inputs, unpack
from megalite.data.text import head_text, marked_encoding
from megalite.files import unique_names
from megalite.messages import UserError
from megalite.tokenizer.protein import END_OF_QUERY, GAP, TOKENS

LARGEST_ALIGNMENT = 1 << 32  # bytes of text
ENDINGS = {".a3m", ".a2m", ".afa", ".aln", ".clustal", ".fa", ".faa", ".fas", ".fasta", ".sto", ".sth", ".stk"}
_START = re.compile(
    r"\s*(#.*STOCKHOLM|CLUSTAL|.{0,40}multiple sequence alignment"
    r"|(#.*\n\s*)*(>.*\n\s*[-.*A-Za-z]+[ \t]*(\n|\Z)|[-.A-Z]{10,}\s*(\Z|\n[-.A-Za-z]{10,}[ \t]*(\n|\Z))))"
)
_BLOCK = 1 << 22
_BASES = bytes(map(TOKENS.index, "ACGTUN"))


class Alignment(NamedTuple):
    name: str
    rows: np.ndarray  # uint8 `[rows, columns]`, with the query first

    @property
    def query(self) -> str:
        return "".join(TOKENS[index] for index in self.rows[0])


def looks_like_alignment(source: Input) -> bool:
    return source.ending in ENDINGS or bool(_START.match(head_text(source)))


def read_alignments(source: Input) -> Iterator[Alignment | UserError]:
    """Each alignment of the file, or what is wrong with it. Only one is in memory at a time."""
    parsed = (result for line, text in _texts(source) if (result := _parse(source, text, line)) is not None)
    first = list(islice(parsed, 2))
    if not first:
        raise UserError(f"{source.path} is empty: it holds no sequence. Remove it, or run the search again.")
    for number, rows in enumerate(chain(first, parsed), 1):
        yield rows if isinstance(rows, UserError) else Alignment(source.stem + f"#{number}" * (len(first) > 1), rows)


def find_alignments(paths: Sequence[str]) -> Iterator[Alignment]:
    """Those in files, folders and archives. The first fault is raised."""
    found, unique = False, unique_names()
    for source in unpack(find_inputs(paths)):
        if not source.in_folder or looks_like_alignment(source):
            found = True
            yield from (Alignment(unique(name), rows) for name, rows in sound(read_alignments(source)))
    if not found:
        raise UserError(f"there is no alignment in {', '.join(paths)}. Check the path.")


def _parse(source: Input, text: bytes, line: int) -> np.ndarray | UserError | None:
    try:
        rows = native.parse_alignment(text, line)
    except ValueError as error:
        return UserError(f"{source.path}, {error}.")
    if rows is not None and is_nucleic(rows[:8]):
        return UserError(f"{source.path}, line {line}: this is DNA or RNA, not protein. Translate it, or remove it.")
    return rows


def _blocks(source: Input) -> Iterator[bytes]:
    """The file as UTF-8 with LF for line ends, in pieces that end where a line does."""
    with source.open() as file:
        block, rest = file.read(_BLOCK), b""
        name = marked_encoding(block)
        decoder = codecs.getincrementaldecoder(name)("replace") if name else None
        while block:
            block = rest + (decoder.decode(block).encode() if decoder else block)
            if b"\r" in block:
                last = b"\r" * block.endswith(b"\r")  # its LF may be in the next block
                block = block.removesuffix(last).replace(b"\r\n", b"\n").replace(b"\r", b"\n") + last
            cut = block.rfind(b"\n") + 1
            cut = block.rfind(b"\0", cut) + 1 or cut
            if len(block) - cut > 1 << 26:
                raise UserError(f"{source.path} has a line of over 64 MiB, so it is no alignment. Check the path.")
            yield block[:cut]
            block, rest = file.read(_BLOCK), block[cut:]
    if rest:
        yield rest.removesuffix(b"\r") + b"\n"


def _texts(source: Input) -> Iterator[tuple[int, bytes]]:
    """The text of each alignment, and the line where it starts."""
    parts, line = list[bytes](), 1
    for block in _blocks(source):
        begin = 0
        for start, stop in native.find_ends(block):
            yield line, (text := b"".join([*parts, block[begin:start]]))
            parts, line, begin = [], line + text.count(b"\n"), stop
        parts.append(block[begin:])
        if sum(map(len, parts)) > LARGEST_ALIGNMENT:
            raise UserError(f"{source.path}, line {line}: this alignment is over 4 GiB. Thin it first.")
    yield line, b"".join(parts)


def is_nucleic(rows: np.ndarray) -> bool:
    residues = rows.tobytes().translate(None, bytes([GAP]))
    mostly_bases = len(residues.translate(None, _BASES)) <= 0.05 * len(residues)
    return len(residues) >= 30 and mostly_bases and len(set(residues) & set(_BASES)) >= 4


def thin(rows: np.ndarray, config: InputConfig) -> np.ndarray:
    """In the file's order, the query and each row that covers enough of it and is unlike those kept before."""
    most = config.max_rows or len(rows)
    if config.min_coverage == 0 and config.max_identity == 1:
        return rows[:most]
    return rows[native.thin_rows(rows, most, config.min_coverage, config.max_identity)]


def to_item(rows: np.ndarray) -> np.ndarray:
    """Protein-MSA's stored form: the query, one `|`, then the other rows end to end."""
    return np.concatenate([rows[0], np.array([END_OF_QUERY], rows.dtype), rows[1:].ravel()])


def from_item(item: np.ndarray) -> np.ndarray:
    width = item_width(item)
    return np.delete(item, width).reshape(-1, width)


def item_width(item: np.ndarray) -> int:
    """The number of columns of a stored alignment; 0 if the item is no alignment."""
    head = item[:4096] == END_OF_QUERY  # nearly always enough, and spares reading the rest from the disk
    return int(np.argmax(head if head.any() else item == END_OF_QUERY)) if len(item) else 0
