"""Files to records: documents, protein sequences, dialogue pairs and records of codes, before they are tokenized."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest

from megalite.config.groups import InputSettings
from megalite.formats.entries import map_entries, raise_at_bad
from megalite.formats.inputs import Input
from megalite.formats.tables import TABLE_ENDINGS, Row, has_typed_rows, read_rows, to_key
from megalite.formats.text import LONGEST_TEXT, Line, head_text, read_data_lines, read_filled_lines, read_lines
from megalite.messages import UserError, notice

MOST_SEGMENTS = 1000
CORNELL = " +++$+++ "
SEQUENCE_COLUMNS = ("sequence", "seq")
_PAIR = ("prompt", "reply")
_SURROGATE = re.compile("[\ud800-\udfff]")

Text = str | list[str] | list[int]  # what a tokenizer takes: a string, codes or ids


@dataclass
class Record:
    place: str  # the file and the line, for messages
    name: str
    texts: list[Text]  # each is tokenized
    numbers: list[Sequence[int]] = field(default_factory=list)  # stored as they are: segments, and a label
    cut: bool = False


Records = Iterator[Record | UserError]


def is_table(source: Input) -> bool:
    return source.ending in TABLE_ENDINGS or bool(re.match(r'(?i)\s*"?prompt"?[\t,;]', head_text(source)))


def is_fasta(source: Input) -> bool:
    return source.ending not in TABLE_ENDINGS and bool(re.match(r"\s*([;#].*\n\s*)*>", head_text(source)))


def as_text(value: object) -> str | None:
    """A JSON value as text, or None if it is no such thing."""
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "\n".join(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else None


def text_in(row: Row, name: str, mend: str = "Add it") -> str:
    if name not in row.fields:
        has = "no header" if "1" in row.fields else ", ".join(list(row.fields)[:12]) or "no key"
        raise UserError(f"{row.place}: there is no {name} (it has {has}). {mend}.")
    text = as_text(row.fields[name])
    if text is None:
        raise UserError(f"{row.place}: its {name} is not text. Mend it, or remove the record.")
    return text


def _name_of(source: Input, row: Row) -> str:
    name = row.fields.get("id")
    return str(name) if isinstance(name, str | int) else f"{source.stem}:{row.number}"


def read_documents(source: Input, settings: InputSettings) -> Records:
    if not (has_typed_rows(source) or is_table(source)):
        return _read_plain_documents(source, settings)
    names = [to_key(name) for name in settings.json_keys or ["text"]]

    def make_document(row: Row) -> Record:
        chosen = ["input_ids"] if not settings.json_keys and "input_ids" in row.fields else names
        ids = row.fields.get(chosen[0])
        if len(chosen) == 1 and isinstance(ids, list) and not any(isinstance(one, str) for one in ids):
            return Record(row.place, _name_of(source, row), [ids])
        texts = [text_in(row, name, "Name the right ones with --json-keys") for name in chosen]
        return Record(row.place, _name_of(source, row), ["\n\n".join(filter(None, texts))])

    return map_entries(make_document, read_rows(source, settings.encoding, names))


def _read_plain_documents(source: Input, settings: InputSettings) -> Records:
    """A document keeps its line ends and the blank lines after it, so the documents end to end are the file."""
    unit = settings.text_unit
    lines: list[Line] = []
    size = 0
    documents = 0

    def make_document() -> Record:
        first = lines[0].number
        name = source.stem if unit == "file" else f"{source.stem}:{first}"
        return Record(f"{source.path}, line {first}", name, ["\n".join(line.text for line in lines) + "\n"])

    for line in read_lines(source, settings.encoding):
        if isinstance(line, UserError):
            yield line
            continue
        is_blank = not line.text.strip()
        if lines and not is_blank and (unit == "line" or (unit == "paragraph" and not lines[-1].text.strip())):
            yield make_document()
            lines = []
            size = 0
            documents += 1
        if lines or not is_blank:
            lines.append(line)
            size += len(line.text) + 1
        if size > LONGEST_TEXT:
            place = f"{source.path}, line {lines[0].number}"
            raise UserError(f"{place}: this document is over 256 MiB. Use --text-unit line.")
    if lines:
        if not documents and len(lines) > 1 and unit == "paragraph":
            notice("a text file with no blank line is one document. --text-unit line makes each line one.")
        yield make_document()


def read_sequences(source: Input, settings: InputSettings) -> Records:
    """Proteins, from FASTA, from a table's column `sequence`, or one a line. A FASTA record's name is its header."""
    if has_typed_rows(source) or is_table(source):
        records = _read_sequence_column(source, settings)
    elif is_fasta(source):
        records = read_fasta(source, settings)
    elif re.search(r"(?m)^\s*>", head_text(source)):
        raise UserError(f"{source.path}, line 1: FASTA starts with a >name line. Add one.")
    else:
        records = _read_sequence_lines(source, settings)
    return map_entries(_clean_sequence, records)


def _read_sequence_column(source: Input, settings: InputSettings) -> Records:
    names = [to_key(name) for name in settings.json_keys or SEQUENCE_COLUMNS]

    def make_record(row: Row) -> Record:
        name = next((name for name in names if name in row.fields), names[0])
        return Record(row.place, _name_of(source, row), [text_in(row, name)])

    return map_entries(make_record, read_rows(source, settings.encoding, names))


def _read_sequence_lines(source: Input, settings: InputSettings) -> Records:
    def make_record(line: Line) -> Record:
        return Record(f"{source.path}, line {line.number}", f"{source.stem}:{line.number}", [line.text])

    return map_entries(make_record, read_filled_lines(source, settings.encoding))


def read_fasta(source: Input, settings: InputSettings) -> Records:
    record = None
    for number, text in raise_at_bad(read_data_lines(source, settings.encoding)):
        text = text.strip()
        if text.startswith(">"):
            if record:
                yield record
            record = Record(f"{source.path}, line {number}", text[1:].strip(), [])
        elif record and not text.startswith((";", "#")):
            record.texts.append(text)
    if record:
        yield record


def _clean_sequence(record: Record) -> Record:
    letters = "".join("".join(map(str, record.texts)).split()).removesuffix("*")
    wrong = re.search(r"[^-.A-Za-z]", letters)
    if wrong:
        raise UserError(f"{record.place}: this sequence has {wrong[0]!r}, which is no residue. Mend it, or remove it.")
    return Record(record.place, record.name, [letters.replace("-", "").replace(".", "")])


def read_pairs(source: Input, settings: InputSettings) -> Records:
    def make_pair(row: Row) -> Record:
        return Record(row.place, _name_of(source, row), [text_in(row, name) for name in _PAIR])

    return map_entries(make_pair, read_rows(source, settings.encoding, _PAIR))


def read_parallel(prompts: Input, replies: Input, settings: InputSettings) -> Records:
    """Two files, line by line."""
    sides = (read_lines(source, settings.encoding) for source in (prompts, replies))
    for number, (prompt, reply) in enumerate(zip_longest(*sides), 1):
        if isinstance(prompt, UserError) or isinstance(reply, UserError):
            yield next(side for side in (prompt, reply) if isinstance(side, UserError))
        elif prompt and reply:
            yield Record(f"{prompts.path}, line {number}", f"{prompts.stem}:{number}", [prompt.text, reply.text])
        elif (prompt or reply).text.strip():
            longer, shorter = (prompts, replies) if prompt else (replies, prompts)
            raise UserError(
                f"{longer.path} has a line {number}, and {shorter.path} ends before it, so the pairs may be shifted. "
                "Give both files the same number of lines."
            )


def read_cornell(sources: Iterable[Input], settings: InputSettings) -> Records:
    """The Cornell Movie-Dialogs corpus's own two files. Each line of a conversation is the prompt of the next."""
    spoken: dict[str, str] = {}
    conversations = []
    for source in sources:
        for number, text in raise_at_bad(read_lines(source, settings.encoding)):
            fields = (text + " ").split(CORNELL, 4)
            if len(fields) == 5 and fields[0].startswith("L"):
                spoken[fields[0]] = fields[4].strip()
            elif len(fields) == 4 and fields[3].startswith("["):
                conversations.append((f"{source.path}, line {number}", re.findall(r"L\d+", fields[3])))
    if not spoken or not conversations:
        lacking = "movie_conversations.txt" if spoken else "movie_lines.txt"
        raise UserError(f"the Cornell corpus needs its {lacking} too. Give both files to --input.")
    for place, names in conversations:
        for prompt, reply in pairwise(names):
            absent = [name for name in (prompt, reply) if name not in spoken]
            if absent:
                yield UserError(f"{place}: {absent[0]} is not in movie_lines.txt. Give the whole file.")
            else:
                yield Record(place, f"{prompt}-{reply}", [spoken[prompt], spoken[reply]])


def read_records(source: Input, settings: InputSettings) -> Records:
    def make_labelled(row: Row) -> Record:
        record = make_coded_record(row, _name_of(source, row))
        label = row.fields.get("label")
        if label not in (None, 0, 1, "0", "1"):
            raise UserError(f"{row.place}: its label is neither 0 nor 1. Mend it, or remove the record.")
        record.numbers.append([] if label is None else [int(label)])
        return record

    return map_entries(make_labelled, read_rows(source, settings.encoding, ()))


def make_coded_record(row: Row, name: str) -> Record:
    """The codes of `visits` or `input_ids`, and the segment of each. No message quotes them."""
    if "visits" in row.fields:
        return _make_record_of_visits(row, name)
    ids = row.fields.get("input_ids")
    if not isinstance(ids, list):
        raise UserError(f"{row.place}: it has no list of visits or input_ids. Add one, or remove the record.")
    segments = row.fields.get("segment_ids", [0] * len(ids))
    if not isinstance(segments, list) or len(segments) != len(ids):
        raise UserError(f"{row.place}: its segment_ids are not as many as its input_ids. Give one for each.")
    if not all(type(segment) is int and 0 <= segment <= MOST_SEGMENTS for segment in segments):
        raise UserError(f"{row.place}: a segment id is no whole number from 0 to {MOST_SEGMENTS}. Renumber them.")
    return Record(row.place, name, [ids], [segments])


def _make_record_of_visits(row: Row, name: str) -> Record:
    def is_visit(visit: object) -> bool:
        return isinstance(visit, list) and all(type(code) in (str, int) for code in visit)

    visits = row.fields["visits"]
    if not isinstance(visits, list) or not all(map(is_visit, visits)):
        raise UserError(f'{row.place}: its visits are no lists of codes. Write them as in [["E11.9"], ["I10"]].')
    visits = [visit for visit in visits if visit]
    kept = visits[-MOST_SEGMENTS:]
    codes = [(as_text(code) or "").strip() for visit in kept for code in visit]
    segments = [number for number, visit in enumerate(kept) for _ in visit]
    return Record(row.place, name, [codes], [segments], cut=len(kept) < len(visits))
