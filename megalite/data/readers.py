"""Files to records: documents, protein sequences, dialogue pairs and records of codes, before they are tokenized."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import Any

from megalite.config.schema import InputConfig
from megalite.data.inputs import Input
from megalite.data.tables import TABLE_ENDINGS, Row, is_json, key, read_rows
from megalite.data.text import LONGEST_TEXT, head_text, read_lines, sound_lines
from megalite.messages import UserError, notice

MOST_SEGMENTS = 1000
CORNELL = " +++$+++ "
_PAIR = ("prompt", "reply")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class Record:
    place: str  # the file and the line, for messages
    name: str
    texts: list[Any]  # each is tokenized: a string, or a list of codes or ids
    numbers: list[Sequence[int]] = field(default_factory=list)  # stored as they are: segments, and a label
    cut: bool = False


Records = Iterator[Record | UserError]


def is_table(source: Input) -> bool:
    return source.ending in TABLE_ENDINGS or bool(re.match(r'(?i)\s*"?prompt"?[\t,;]', head_text(source)))


def read_documents(source: Input, config: InputConfig) -> Records:
    if not (is_json(source) or is_table(source)):
        yield from _plain_documents(source, config)
        return
    names = [key(name) for name in config.json_keys or ["text"]]
    for row in read_rows(source, config.encoding, names):
        if isinstance(row, UserError):
            yield row
            continue
        chosen = ["input_ids"] if not config.json_keys and "input_ids" in row.fields else names
        values = [row.fields.get(name) for name in chosen]
        if error := _missing(row, chosen, "Name the right ones with --json-keys"):
            yield error
        elif len(values) == 1 and isinstance(values[0], list) and not any(isinstance(one, str) for one in values[0]):
            yield Record(row.place, _name(source, row), values)
        else:
            yield _with_texts(row, _name(source, row), chosen, joined=True)


def _missing(row: Row, names: Sequence[str], mend: str) -> UserError | None:
    for name in names:
        if name not in row.fields:
            has = "no header" if "1" in row.fields else ", ".join(list(row.fields)[:12]) or "no key"
            return UserError(f"{row.place}: there is no {name} (it has {has}). {mend}.")
    return None


def _name(source: Input, row: Row) -> str:
    return str(row.fields["id"]) if isinstance(row.fields.get("id"), str | int) else f"{source.stem}:{row.number}"


def as_text(value: Any) -> str | None:
    """A JSON value as text, or None if it is no such thing."""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "\n".join(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    return "" if value is None else _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else None


def _with_texts(row: Row, name: str, keys: Sequence[str], joined: bool) -> Record | UserError:
    texts = [as_text(row.fields[one]) for one in keys]
    if None in texts:
        return UserError(f"{row.place}: its {keys[texts.index(None)]} is not text. Mend it, or remove the record.")
    return Record(row.place, name, ["\n\n".join(filter(None, texts))] if joined else texts)


def _plain_documents(source: Input, config: InputConfig) -> Records:
    """A document keeps its line ends and the blank lines after it, so the documents end to end are the file."""
    lines, first, size, ended, documents = list[str](), 0, 0, False, 0

    def document() -> Record:
        name = source.stem if config.text_unit == "file" else f"{source.stem}:{first}"
        return Record(f"{source.path}, line {first}", name, ["\n".join(lines) + "\n"])

    for entry in read_lines(source, config.encoding):
        if isinstance(entry, UserError):
            yield entry
            continue
        blank = not entry[1].strip()
        if lines and not blank and (config.text_unit == "line" or (config.text_unit == "paragraph" and ended)):
            yield document()
            lines, size, documents = [], 0, documents + 1
        if lines or not blank:
            first, size, ended = first if lines else entry[0], size + len(entry[1]) + 1, blank
            lines.append(entry[1])
        if size > LONGEST_TEXT:
            raise UserError(f"{source.path}, line {first}: this document is over 256 MiB. Use --text-unit line.")
    if lines:
        if not documents and len(lines) > 1 and config.text_unit == "paragraph":
            notice("a text file with no blank line is one document. --text-unit line makes each line one.")
        yield document()


def read_sequences(source: Input, config: InputConfig) -> Records:
    """FASTA. A record's name is its whole header."""
    record, parts = None, list[str]()
    for number, line in _then_end(source, config):
        if line.startswith(">"):
            if record:
                yield _sequence(record, "".join(parts))
            record, parts = Record(f"{source.path}, line {number}", line[1:].strip(), []), []
        elif line and not line.startswith((";", "#")):
            if record is None:
                raise UserError(f"{source.path}, line {number}: FASTA starts with a >name line. Add one.")
            parts.append("".join(line.split()))


def _then_end(source: Input, config: InputConfig) -> Iterator[tuple[int, str]]:
    yield from ((number, line.strip()) for number, line in sound_lines(source, config.encoding))
    yield 0, ">"


def _sequence(record: Record, letters: str) -> Record | UserError:
    if wrong := re.search(r"[^-.A-Za-z]", letters := letters.removesuffix("*")):
        return UserError(f"{record.place}: this sequence has {wrong[0]!r}, which is no residue. Mend it, or remove it.")
    record.texts = [letters.replace("-", "").replace(".", "")]
    return record


def read_pairs(source: Input, config: InputConfig) -> Records:
    for row in read_rows(source, config.encoding, _PAIR):
        if isinstance(row, UserError):
            yield row
        else:
            yield _missing(row, _PAIR, "Add it") or _with_texts(row, _name(source, row), _PAIR, joined=False)


def read_parallel(prompts: Input, replies: Input, config: InputConfig) -> Records:
    """Two files, line by line."""
    sides = (read_lines(source, config.encoding) for source in (prompts, replies))
    for number, (prompt, reply) in enumerate(zip_longest(*sides), 1):
        if isinstance(prompt, UserError) or isinstance(reply, UserError):
            yield next(side for side in (prompt, reply) if isinstance(side, UserError))
        elif prompt and reply:
            yield Record(f"{prompts.path}, line {number}", f"{prompts.stem}:{number}", [prompt[1], reply[1]])
        elif (prompt or reply)[1].strip():
            longer, shorter = (prompts, replies) if prompt else (replies, prompts)
            raise UserError(
                f"{longer.path} has a line {number}, and {shorter.path} ends before it, so the pairs may be shifted. "
                "Give both files the same number of lines."
            )


def read_cornell(sources: Iterable[Input], config: InputConfig) -> Records:
    """The Cornell Movie-Dialogs corpus's own two files. Each line of a conversation is the prompt of the next."""
    said, talks = {}, []
    for source in sources:
        for number, line in sound_lines(source, config.encoding):
            fields = (line + " ").split(CORNELL, 4)
            if len(fields) == 5 and fields[0].startswith("L"):
                said[fields[0]] = fields[4].strip()
            elif len(fields) == 4 and fields[3].startswith("["):
                talks.append((f"{source.path}, line {number}", re.findall(r"L\d+", fields[3])))
    if not said or not talks:
        lacking = "movie_conversations.txt" if said else "movie_lines.txt"
        raise UserError(f"the Cornell corpus needs its {lacking} too. Give both files to --input.")
    for place, names in talks:
        for prompt, reply in pairwise(names):
            if absent := [name for name in (prompt, reply) if name not in said]:
                yield UserError(f"{place}: {absent[0]} is not in movie_lines.txt. Give the whole file.")
            else:
                yield Record(place, f"{prompt}-{reply}", [said[prompt], said[reply]])


def read_records(source: Input, config: InputConfig) -> Records:
    for row in read_rows(source, config.encoding, ()):
        record = row if isinstance(row, UserError) else coded_record(row, _name(source, row))
        if isinstance(row, Row) and isinstance(record, Record):
            label = row.fields.get("label")
            if label not in (None, 0, 1, "0", "1"):
                record = UserError(f"{row.place}: its label is neither 0 nor 1. Mend it, or remove the record.")
            else:
                record.numbers.append([] if label is None else [int(label)])
        yield record


def coded_record(row: Row, name: str) -> Record | UserError:
    """The codes of `visits` or `input_ids`, and the segment of each. No message quotes them."""
    if "visits" in row.fields:
        visits = row.fields["visits"]
        if not isinstance(visits, list) or not all(
            isinstance(visit, list) and all(type(code) in (str, int) for code in visit) for visit in visits
        ):
            return UserError(f'{row.place}: its visits are no lists of codes. Write them as in [["E11.9"], ["I10"]].')
        visits = [visit for visit in visits if visit]
        kept = visits[-MOST_SEGMENTS:]
        codes = [(as_text(code) or "").strip() for visit in kept for code in visit]
        segments = [number for number, visit in enumerate(kept) for _ in visit]
        return Record(row.place, name, [codes], [segments], cut=len(kept) < len(visits))
    ids = row.fields.get("input_ids")
    if not isinstance(ids, list):
        return UserError(f"{row.place}: it has no list of visits or input_ids. Add one, or remove the record.")
    segments = row.fields.get("segment_ids", [0] * len(ids))
    if not isinstance(segments, list) or len(segments) != len(ids):
        return UserError(f"{row.place}: its segment_ids are not as many as its input_ids. Give one for each.")
    if not all(type(segment) is int and 0 <= segment <= MOST_SEGMENTS for segment in segments):
        return UserError(f"{row.place}: a segment id is no whole number from 0 to {MOST_SEGMENTS}. Renumber them.")
    return Record(row.place, name, [ids], [segments])
