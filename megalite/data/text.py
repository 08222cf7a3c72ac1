"""Text files: their encoding, their lines, and sentences."""

import codecs
import functools
import io
import re
from collections.abc import Iterator
from typing import Any

from megalite.data.inputs import Input
from megalite.messages import UserError, notice, require

LONGEST_TEXT = 1 << 28  # characters in a line or a document
_UNDECODED = re.compile("[\udc80-\udcff]")
_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}

Line = tuple[int, str]  # and its number, from 1


def _as_latin_1(error: Any) -> tuple[str, int]:
    """Windows-1252 leaves five bytes undefined. They keep their Latin-1 meaning, as in browsers."""
    return chr(error.object[error.start]), error.start + 1


codecs.register_error("latin-1", _as_latin_1)


def marked_encoding(head: bytes) -> str | None:
    """What a byte-order mark shows, or the zero bytes of UTF-16 without one."""
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[0:2000:2], head[1:2000:2]
    for name, low, high in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        if len(high) > 1 and high.count(0) > 0.7 * len(high) and not low.count(0):
            return name
    return None


def head_text(source: Input) -> str:
    """The file's start, decoded well enough to tell its format."""
    text = source.head.decode(marked_encoding(source.head) or "utf-8", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_binary(source: Input) -> bool:
    text = head_text(source)
    return text.startswith(("PK\3\4", "%PDF", "PAR1")) or len(re.findall("[\0-\7\16-\31]", text)) > 2 + len(text) // 100


def _guess_encoding(source: Input) -> str:
    """UTF-8, unless most of the bytes above 127 in the whole file are not."""
    decoder, size, good, bad = codecs.getincrementaldecoder("utf-8")("surrogateescape"), 0, 0, 0
    with source.open() as file:
        while block := file.read(1 << 22):
            size += len(block)
            if not (text := decoder.decode(block)).isascii():
                wrong = len(_UNDECODED.findall(text))
                good, bad = good + len(text) - len(text.encode("ascii", "ignore")) - wrong, bad + wrong
    bad += len(decoder.decode(b"", final=True))
    if bad > 20 and bad > 0.2 * size:
        raise UserError(f"{source.path} is neither UTF-8 nor Western European text. Name its --encoding, such as gbk.")
    if bad <= good:
        return "utf-8"
    notice(f"{source.path} is not UTF-8: reading it as Windows-1252 (Latin-1). --encoding names another.")
    return "cp1252"


def read_lines(source: Input, encoding: str | None = None) -> Iterator[Line | UserError]:
    """Each line without its end, or what is wrong with it. Only LF ends a line, or CR in a file that has no LF."""
    if is_binary(source):
        raise UserError(f"{source.path} is not text: a spreadsheet, a zip file or other binary data. Save it as text.")
    name = marked_encoding(source.head) or encoding or _guess_encoding(source)
    try:
        errors = "latin-1" if codecs.lookup(name).name == "cp1252" else "surrogateescape"
        start = source.head.decode(name, "replace")
    except LookupError:
        raise UserError(f"--encoding {name} is unknown. Use a name such as utf-8, latin-1 or cp1252.") from None
    with source.open() as file:
        text, number = io.TextIOWrapper(file, name, errors, "\r" if "\r" in start and "\n" not in start else "\n"), 0
        try:
            while line := text.readline(LONGEST_TEXT):
                number += 1
                if len(line) == LONGEST_TEXT:
                    raise UserError(f"{source.path}, line {number} has over {LONGEST_TEXT:,} characters. Split it.")
                if not line.isascii() and _UNDECODED.search(line):
                    yield UserError(f"{source.path}, line {number}: it is not {name}. Mend it, or name the --encoding.")
                else:  # files that were joined keep their marks, and DOS ended a file with Ctrl-Z
                    yield number, line.rstrip("\r\n\x1a").removeprefix("\ufeff")
        except UnicodeError:
            raise UserError(f"{source.path} is not {name} after line {number}. Name its --encoding.") from None


def filled_lines(source: Input, encoding: str | None) -> Iterator[Line | UserError]:
    return (line for line in read_lines(source, encoding) if isinstance(line, UserError) or line[1].strip())


@functools.cache
def _boundary() -> Any:
    short = r"Mrs?|Ms|Dr|Prof|St|Sr|Jr|Mt|Gen|Sen|Rep|Gov|Rev|Capt|Col|Lt|No|Fig|vs|cf|al|e\.g|i\.e|(?!I\.)\p{Lu}"
    end = rf"(?<!\b(?:{short})\.)(?<=\p{{STerm}}|\u2026)[\p{{Pe}}\p{{Pf}}\"'_]*"
    start = r"[\p{Ps}\p{Pi}\"'_\u00bf\u00a1-]*[\p{Lu}\p{Lt}\p{Lo}\p{Nd}]"
    return require("regex", "text").compile(
        rf"(?<=\p{{STerm}}|\u2026){end}\K\s+(?={start})"  # a full stop, and then no lower case
        r"|(?<=\s[.!?])\s+|(?<=[\u3002\uff01\uff1f][\p{Pe}\p{Pf}]*)(?![\p{STerm}\p{Pe}\p{Pf}])"  # tokenized text; CJK
        rf"|(?<=\.){end}\K[ \t]*\n|\n\s*\n"  # a line that ends in a full stop; a paragraph's end
    )


def split_sentences(text: str) -> list[str]:
    sentences = (" ".join(part.split()) for part in _boundary().split(text, concurrent=True))
    return [sentence for sentence in sentences if sentence]
