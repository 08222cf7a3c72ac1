"""Files to records: documents, protein sequences, dialogue pairs and records of codes, before they are tokenized."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import Any

from megalite.config.schema import InputConfig
from megalite.data.entries import each, sound
from megalite.data.inputs import Input
from megalite.data.tables import TABLE_ENDINGS, Row, is_json, key, read_rows
from megalite.data.text import LONGEST_TEXT, head_text, read_lines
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
        return _plain_documents(source, config)
    names = [key(name) for name in config.json_keys or ["text"]]

    def document(row: Row) -> Record:
        chosen = ["input_ids"] if not config.json_keys and "input_ids" in row.fields else names
        ids = row.fields.get(chosen[0])
        if len(chosen) == 1 and isinstance(ids, list) and not any(isinstance(one, str) for one in ids):
            return Record(row.place, _name(source, row), [ids])
        texts = texts_of(row, chosen, "Name the right ones with --json-keys")
        return Record(row.place, _name(source, row), ["\n\n".join(filter(None, texts))])

    return each(document, read_rows(source, config.encoding, names))


def texts_of(row: Row, names: Sequence[str], mend: str = "Add it") -> list[str]:
    texts = []
    for name in names:
        if name not in row.fields:
            has = "no header" if "1" in row.fields else ", ".join(list(row.fields)[:12]) or "no key"
            raise UserError(f"{row.place}: there is no {name} (it has {has}). {mend}.")
        if (text := as_text(row.fields[name])) is None:
            raise UserError(f"{row.place}: its {name} is not text. Mend it, or remove the record.")
        texts.append(text)
    return texts


def _name(source: Input, row: Row) -> str:
    return str(row.fields["id"]) if isinstance(row.fields.get("id"), str | int) else f"{source.stem}:{row.number}"


def as_text(value: Any) -> str | None:
    """A JSON value as text, or None if it is no such thing."""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "\n".join(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    return "" if value is None else _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else None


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
    return each(_sequence, _fasta_records(source, config))


def _fasta_records(source: Input, config: InputConfig) -> Iterator[Record]:
    record = None
    for number, line in sound(read_lines(source, config.encoding)):
        if (line := line.strip()).startswith(">"):
            yield from [record] if record else []
            record = Record(f"{source.path}, line {number}", line[1:].strip(), [])
        elif line and not line.startswith((";", "#")):
            if record is None:
                raise UserError(f"{source.path}, line {number}: FASTA starts with a >name line. Add one.")
            record.texts += line.split()
    yield from [record] if record else []


def _sequence(record: Record) -> Record:
    if wrong := re.search(r"[^-.A-Za-z]", letters := "".join(record.texts).removesuffix("*")):
        raise UserError(f"{record.place}: this sequence has {wrong[0]!r}, which is no residue. Mend it, or remove it.")
    return Record(record.place, record.name, [letters.replace("-", "").replace(".", "")])


def read_pairs(source: Input, config: InputConfig) -> Records:
    rows = read_rows(source, config.encoding, _PAIR)
    return each(lambda row: Record(row.place, _name(source, row), texts_of(row, _PAIR)), rows)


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
        for number, line in sound(read_lines(source, config.encoding)):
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
    def labelled(row: Row) -> Record:
        record, label = coded_record(row, _name(source, row)), row.fields.get("label")
        if label not in (None, 0, 1, "0", "1"):
            raise UserError(f"{row.place}: its label is neither 0 nor 1. Mend it, or remove the record.")
        record.numbers.append([] if label is None else [int(label)])
        return record

    return each(labelled, read_rows(source, config.encoding, ()))


def coded_record(row: Row, name: str) -> Record:
    """The codes of `visits` or `input_ids`, and the segment of each. No message quotes them."""
    if "visits" in row.fields:
        visits = row.fields["visits"]
        if not isinstance(visits, list) or not all(
            isinstance(visit, list) and all(type(code) in (str, int) for code in visit) for visit in visits
        ):
            raise UserError(f'{row.place}: its visits are no lists of codes. Write them as in [["E11.9"], ["I10"]].')
        visits = [visit for visit in visits if visit]
        kept = visits[-MOST_SEGMENTS:]
        codes = [(as_text(code) or "").strip() for visit in kept for code in visit]
        segments = [number for number, visit in enumerate(kept) for _ in visit]
        return Record(row.place, name, [codes], [segments], cut=len(kept) < len(visits))
    ids = row.fields.get("input_ids")
    if not isinstance(ids, list):
        raise UserError(f"{row.place}: it has no list of visits or input_ids. Add one, or remove the record.")
    segments = row.fields.get("segment_ids", [0] * len(ids))
    if not isinstance(segments, list) or len(segments) != len(ids):
        raise UserError(f"{row.place}: its segment_ids are not as many as its input_ids. Give one for each.")
    if not all(type(segment) is int and 0 <= segment <= MOST_SEGMENTS for segment in segments):
        raise UserError(f"{row.place}: a segment id is no whole number from 0 to {MOST_SEGMENTS}. Renumber them.")
    return Record(row.place, name, [ids], [segments])
