"""Alignment files. The C++ helper parses the rows; this finds each alignment's text, and what its headers say."""

import codecs
import dataclasses
import io
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megalite.files import UniqueNames
from megalite.formats.entries import raise_at_bad
from megalite.formats.inputs import Input, find_inputs, unpack
from megalite.formats.proteins import GAP, TOKENS, to_letters
from megalite.formats.text import FENCE, head_text, read_filled_lines, wide_encoding
from megalite.messages import UserError, notice
from megalite.native import native

LARGEST_ALIGNMENT = 1 << 32  # bytes of text
_LONGEST_LINE = 1 << 26
_BLOCK = 1 << 22
_HEADER_BYTES = 1 << 12

_ENDINGS = {
    ".a3m",
    ".a2m",
    ".afa",
    ".aln",
    ".clustal",
    ".fa",
    ".faa",
    ".fas",
    ".fasta",
    ".ffdata",
    ".sto",
    ".sth",
    ".stk",
}
_STARTS = (
    r"#.*STOCKHOLM",
    r"(CLUSTAL|.{0,40}multiple sequence alignment).*\n\s*\S+[ \t]+[-.A-Za-z]+[ \t\d]*(\n|\Z)",  # a title, and a row
    r"(#.*\n\s*)*>.*\n\s*[-.*A-Za-z]+[ \t]*(\n|\Z)",  # FASTA
    r"(#.*\n\s*)*[-.A-Z]{10,}\s*(\Z|\n[-.A-Za-z]{10,}[ \t]*(\n|\Z))",  # one row a line
)
_START = re.compile(rf"\s*({'|'.join(_STARTS)})")
_CHAINS = re.compile(rb"\s*#(\d{1,6}(?:,\d{1,6})+)[ \t]+[\d,]+[ \t]*\n")  # ColabFold's: the lengths, then the copies
_QUERY_SPAN = re.compile(rb"(?m)^(?!#|>s[sa]_|CLUSTAL)>?[^\s/]\S*?(?:/(\d{1,9})-(\d{1,9}))?(?:\s|\Z)")
_STOCKHOLM_ID = re.compile(rb"(?m)^#=GF[ \t]+ID[ \t]+(\S+)")
_GENERIC_NAME = re.compile(
    r"(?i)(alignment|aln|msa|a3m|hit|query|seq|sequence|input|output|uniref|uniclust\d*|\w+_hit)s?"
)
_BASES = bytes(map(TOKENS.index, "ACGTUN"))


def number_chains(lengths: Sequence[int], columns: int) -> np.ndarray:
    """Each column's chain. With no lengths there is one."""
    return np.arange(len(lengths)).repeat(lengths) if lengths else np.zeros(columns, np.int64)


class _NamedRows(NamedTuple):
    name: str
    rows: np.ndarray  # uint8 `[rows, columns]`, with the query first


class Alignment(_NamedRows):
    """It unpacks as `name, rows`."""

    chain_lengths: tuple[int, ...] = ()  # of a complex
    first_number: int = 1  # of the query's first residue, where its header says
    folder: str = ""  # the name of the nearest one that says whose alignment this is

    @property
    def title(self) -> str:
        """The family's name, where the file's is only a word such as `alignment`."""
        return self.folder if self.folder and _GENERIC_NAME.fullmatch(self.name) else self.name

    @property
    def query(self) -> str:
        return to_letters(self.rows[0])

    @property
    def chains(self) -> np.ndarray:
        """The number of each column's chain."""
        return number_chains(self.chain_lengths, self.rows.shape[1])

    def renamed(self, name: str) -> "Alignment":
        copy = Alignment(name, self.rows)
        vars(copy).update(vars(self))
        return copy


def looks_like_alignment(source: Input) -> bool:
    return source.ending in _ENDINGS or bool(_START.match(head_text(source)))


def read_alignment(path: str | Path) -> Alignment:
    """A file's alignment, in any of the formats: its `name`, its `query`, and its `rows` as ids."""
    first, *more = islice(find_alignments([str(path)]), 2)
    if more:
        notice(f"{path} holds several alignments: the first is used.")
    return first


def find_alignments(paths: Sequence[str]) -> Iterator[Alignment]:
    """Those in files, folders and archives. The first fault is raised."""
    names = UniqueNames()
    for source in unpack(find_inputs(paths)):
        if not source.in_folder or looks_like_alignment(source):
            for alignment in raise_at_bad(read_alignments(source)):
                yield alignment.renamed(names.make(alignment.name))
    if not names.given:
        raise UserError(f"there is no alignment in {', '.join(paths)}. Check the path.")


def read_alignments(source: Input) -> Iterator[Alignment | UserError]:
    """Each alignment of the file, or what is wrong with it. Only one is in memory at a time."""
    index = source.path.with_name(f"{Path(source.split_name()[0]).name}.ffindex")
    if source.ending == ".ffdata" and index.is_file():
        yield from _read_database(source, index)
        return
    parsed = _parse_all(source)
    first_two = list(islice(parsed, 2))
    if not first_two:
        raise UserError(f"{source.path} is empty: it holds no sequence. Remove it, or run the search again.")
    folders = [parent.name for parent in source.path.absolute().parents]
    for number, entry in enumerate(chain(first_two, parsed), 1):
        if isinstance(entry, UserError):
            yield entry
        else:
            entry.folder = next((name for name in folders if not _GENERIC_NAME.fullmatch(name)), "")
            yield entry.renamed(source.stem if len(first_two) == 1 else entry.name or f"{source.stem}#{number}")


def _read_database(source: Input, index: Path) -> Iterator[Alignment | UserError]:
    """HH-suite's `.ffdata`, whose entries have their names in the `.ffindex`. They come in the data's order."""
    entries = []
    for number, text in raise_at_bad(read_filled_lines(Input(index, index.name), None)):
        fields = re.fullmatch(r"(.+?)(?:\.a3m)?\s+(\d+)\s+(\d+)\s*", text)
        if not fields:
            raise UserError(f"{index}, line {number}: this is no name, offset and length. Mend it, or remove it.")
        entries.append((int(fields[2]), int(fields[3]), fields[1]))

    position = 0
    with source.open() as file:
        for offset, length, name in sorted(entries):
            content = b""
            if position <= offset and offset + length - position <= LARGEST_ALIGNMENT:
                content = file.read(offset + length - position)[offset - position :]
            if len(content) != length:
                raise UserError(f"{index} places {name} where {source.path} has no such entry. Copy both files again.")
            position = offset + length
            entry = dataclasses.replace(source, path=source.path / name, spool=io.BytesIO(content))
            for alignment in _parse_all(entry):
                yield alignment if isinstance(alignment, UserError) else alignment.renamed(name)


def _parse_all(source: Input) -> Iterator[Alignment | UserError]:
    for line, text in _split_texts(source):
        try:
            alignment = _parse(text, line)
        except ValueError as error:
            yield UserError(f"{source.path}, {error}.")
        else:
            if alignment:
                yield alignment


def _parse(text: bytes, line: int) -> Alignment | None:
    """Its name is that of a Stockholm header, or empty."""
    header = text[:_HEADER_BYTES]
    chains = _CHAINS.match(header)
    lengths = tuple(map(int, chains[1].split(b","))) if chains else ()
    rows = _parse_complex(text, line, lengths) if lengths else native.parse_alignment(text, line)
    if rows is None:
        return None
    if _is_nucleic(rows[:8]):
        raise ValueError(f"line {line}: this is DNA or RNA, not protein. Translate it, or remove it")

    named = _STOCKHOLM_ID.search(header)
    alignment = Alignment(named[1].decode(errors="replace") if named else "", rows)
    alignment.chain_lengths = lengths
    span = _QUERY_SPAN.search(header)
    if span and span[1] and int(span[2]) - int(span[1]) + 1 == rows.shape[1]:
        alignment.first_number = int(span[1])
    return alignment


def _parse_complex(text: bytes, line: int, lengths: Sequence[int]) -> np.ndarray:
    """Where the chains were searched apart, each has a query row of its own. Together those make the first row."""
    every_column = b">\n" + b"X" * sum(lengths) + b"\n"  # so that the first chain's query cannot drop the others
    rows = native.parse_alignment(every_column + text, line - 2)[1:]
    query = np.empty(sum(lengths), np.uint8)
    query_rows = set()
    for number, (start, stop) in enumerate(pairwise(accumulate(lengths, initial=0)), 1):
        whole = np.flatnonzero((rows[:, start:stop] != GAP).all(1))
        if not len(whole):
            raise ValueError(f"line {line}: no row has all of chain {number}. Add its query, or mend the first line")
        query[start:stop] = rows[whole[0], start:stop]
        query_rows.add(whole[0])
    return np.concatenate([query[None], np.delete(rows, list(query_rows), 0)])


def _is_nucleic(rows: np.ndarray) -> bool:
    residues = rows.tobytes().translate(None, bytes([GAP]))
    mostly_bases = len(residues.translate(None, _BASES)) <= 0.05 * len(residues)
    return len(residues) >= 30 and mostly_bases and len(set(residues) & set(_BASES)) >= 4


def _split_texts(source: Input) -> Iterator[tuple[int, bytes]]:
    """The line where each alignment starts, and its text."""
    parts: list[bytes] = []
    line = 1
    for block in _read_blocks(source):
        if b"`" in block:
            block = re.sub(rf"(?m)^{FENCE}$".encode(), b"", block)
        begin = 0
        for start, stop in native.find_ends(block):
            text = b"".join([*parts, block[begin:start]])
            yield line, text
            parts = []
            line += text.count(b"\n")
            begin = stop
        parts.append(block[begin:])
        if sum(map(len, parts)) > LARGEST_ALIGNMENT:
            raise UserError(f"{source.path}, line {line}: this alignment is over 4 GiB. Thin it first.")
    yield line, b"".join(parts)


def _read_blocks(source: Input) -> Iterator[bytes]:
    """The file as UTF-8 with LF for line ends, in pieces that end where a line does."""
    encoding = wide_encoding(source)
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
    rest = b""
    with source.open() as file:
        for block in iter(lambda: file.read(_BLOCK), b""):
            block = rest + (decoder.decode(block).encode() if decoder else block)
            block = block.removeprefix(codecs.BOM_UTF8)
            if b"\r" in block:
                pending = b"\r" if block.endswith(b"\r") else b""  # its LF may be in the next block
                block = block.removesuffix(pending).replace(b"\r\n", b"\n").replace(b"\r", b"\n") + pending
            cut = block.rfind(b"\n") + 1
            cut = block.rfind(b"\0", cut) + 1 or cut
            if len(block) - cut > _LONGEST_LINE:
                raise UserError(f"{source.path} has a line of over 64 MiB, so it is no alignment. Check the path.")
            yield block[:cut]
            rest = block[cut:]
    if rest:
        yield rest.removesuffix(b"\r") + b"\n"
