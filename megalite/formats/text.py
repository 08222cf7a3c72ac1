"""Text files: their encoding, their lines, and sentences."""

import codecs
import functools
import io
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import charset_normalizer

from megalite.formats.inputs import HEAD_BYTES, Input
from megalite.messages import UserError, notice, require

LONGEST_TEXT = 1 << 28  # characters in a line or a document
FENCE = r"```[\w-]*[ \t]*"  # Markdown's, which stays around data that was pasted from a page

_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_WESTERN_ENCODINGS = ["cp1252", "latin_1"]
_UNDECODED = re.compile("[\udc80-\udcff]")


def _decode_as_latin_1(error: UnicodeError) -> tuple[str, int]:
    """Windows-1252 leaves five bytes undefined. They keep their Latin-1 meaning, as in browsers."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(error.object[error.start]), error.start + 1


codecs.register_error("latin-1", _decode_as_latin_1)


class Line(NamedTuple):
    number: int  # from 1
    text: str  # without its end


def wide_encoding(source: Input) -> str | None:
    """UTF-16 or UTF-32, which a file shows by its byte-order mark or by its many zero bytes."""
    head = source.head
    if not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and 4 * head.count(0) <= len(head):
        return None
    match = charset_normalizer.from_bytes(head[:4096], cp_isolation=_WIDE_ENCODINGS, threshold=1.0).best()
    return match.encoding if match else None


def _narrow_encoding(source: Input) -> str:
    """A file is UTF-8 if the first line that is not ASCII is. A later line that is not gets an error of its own."""
    line = _first_line_beyond_ascii(source)
    if not _UNDECODED.search(codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(line)):
        return "utf-8"
    if not charset_normalizer.from_bytes(source.head + line, cp_isolation=_WESTERN_ENCODINGS, threshold=0.5):
        raise UserError(f"{source.path} is neither UTF-8 nor Western European text. Name its --encoding, such as gbk.")
    notice(f"{source.path} is not UTF-8: reading it as Windows-1252 (Latin-1). --encoding names another.")
    return "cp1252"


def _first_line_beyond_ascii(source: Input) -> bytes:
    """From its first such byte on, and with its end."""
    with source.open() as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            if not block.isascii():
                match = re.search(rb"[\x80-\xff][^\r\n]*", block + file.readline(HEAD_BYTES))
                assert match
                return match[0][:HEAD_BYTES] if len(match[0]) > HEAD_BYTES else match[0] + b"\n"
    return b""


def head_text(source: Input) -> str:
    """The file's start, decoded well enough to tell its format."""
    text = source.head.decode(wide_encoding(source) or "utf-8", "replace").removeprefix("\ufeff")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(rf"(?m)^{FENCE}$", "", text) if text.lstrip().startswith("```") else text


def is_binary(source: Input) -> bool:
    text = head_text(source)
    control_characters = len(re.findall("[\0-\7\16-\31]", text))
    return text.startswith(("PK\3\4", "%PDF")) or control_characters > 2 + len(text) // 100


def read_lines(source: Input, encoding: str | None = None) -> Iterator[Line | UserError]:
    """Each line, or what is wrong with it. Only LF ends a line, or CR in a file that has no LF."""
    if is_binary(source):
        raise UserError(f"{source.path} is not text: a zip file, a PDF or other binary data. Save it as text.")
    has_mark = source.head.startswith(codecs.BOM_UTF8)
    name = wide_encoding(source) or ("utf-8" if has_mark else encoding) or _narrow_encoding(source)
    try:
        errors = "latin-1" if codecs.lookup(name).name == "cp1252" else "surrogateescape"
        start = source.head.decode(name, "replace")
    except LookupError:
        raise UserError(f"--encoding {name} is unknown. Use a name such as utf-8, latin-1 or cp1252.") from None
    line_end = "\r" if "\r" in start and "\n" not in start else "\n"

    number = 0
    with source.open() as file:
        text = io.TextIOWrapper(file, name, errors, line_end)
        try:
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_TEXT), ""), 1):
                if len(line) == LONGEST_TEXT:
                    raise UserError(f"{source.path}, line {number} has over {LONGEST_TEXT:,} characters. Split it.")
                if not line.isascii() and _UNDECODED.search(line):
                    yield UserError(f"{source.path}, line {number}: it is not {name}. Mend it, or name the --encoding.")
                else:  # files that were joined keep their marks, and DOS ended a file with Ctrl-Z
                    yield Line(number, line.rstrip("\r\n\x1a").removeprefix("\ufeff"))
        except UnicodeError:
            raise UserError(f"{source.path} is not {name} after line {number}. Name its --encoding.") from None


def read_data_lines(source: Input, encoding: str | None) -> Iterator[Line | UserError]:
    """The same for a file of records. If it starts with a Markdown fence, its fences read as blank lines."""
    is_fenced = None
    for line in read_lines(source, encoding):
        if is_fenced is not False and not isinstance(line, UserError) and line.text.strip():
            is_fence = re.fullmatch(FENCE, line.text) is not None
            is_fenced = is_fenced or is_fence
            if is_fence:
                line = Line(line.number, "")
        yield line


def read_filled_lines(source: Input, encoding: str | None) -> Iterator[Line | UserError]:
    return (line for line in read_data_lines(source, encoding) if isinstance(line, UserError) or line.text.strip())


@functools.cache
def _sentence_boundary() -> Any:
    short = r"Mrs?|Ms|Dr|Prof|St|Sr|Jr|Mt|Gen|Sen|Rep|Gov|Rev|Capt|Col|Lt|No|Fig|vs|cf|al|e\.g|i\.e|(?!I\.)\p{Lu}"
    end = rf"(?<!\b(?:{short})\.)(?<=\p{{STerm}}|\u2026)[\p{{Pe}}\p{{Pf}}\"'_]*"
    start = r"[\p{Ps}\p{Pi}\"'_\u00bf\u00a1-]*[\p{Lu}\p{Lt}\p{Lo}\p{Nd}]"
    boundaries = [
        rf"(?<=\p{{STerm}}|\u2026){end}\K\s+(?={start})",  # a full stop, and then no lower case
        r"(?<=\s[.!?])\s+",  # text that is tokenized already
        r"(?<=[\u3002\uff01\uff1f][\p{Pe}\p{Pf}]*)(?![\p{STerm}\p{Pe}\p{Pf}])",  # Chinese and Japanese
        rf"(?<=\.){end}\K[ \t]*\n",  # a line that ends in a full stop
        r"\n\s*\n",  # a paragraph's end
    ]
    return require("regex", "text").compile("|".join(boundaries))


def split_sentences(text: str, keep_newlines: bool = False) -> list[str]:
    """With `keep_newlines` the sentences end to end are the text. Otherwise each run of white space is one space."""
    if keep_newlines:
        ends = [match.end() for match in _sentence_boundary().finditer(text, concurrent=True)]
        return [text[start:stop] for start, stop in pairwise([0, *ends, len(text)]) if start < stop]
    parts = _sentence_boundary().split(text, concurrent=True)
    sentences = (" ".join(part.split()) for part in parts)
    return [sentence for sentence in sentences if sentence]
