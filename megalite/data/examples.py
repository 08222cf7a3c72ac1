"""Sequences, texts and records with or without a label, from tables, JSON Lines, FASTA and plain lines."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from megalite.config import Config
from megalite.data.entries import each, without_bad
from megalite.data.inputs import Input, find_inputs, unpack
from megalite.data.readers import Record, as_text, coded_record, read_sequences, texts_of
from megalite.data.tables import TABLE_ENDINGS, Row, Table, is_json, key, read_rows
from megalite.data.text import filled_lines, head_text
from megalite.messages import UserError, notice

_TEXTS, _LABELS = ("sequence", "text", "sentence", "seq", "input_ids", "visits"), ("label", "class", "target", "labels")
_IDS = ("id", "name", "accession", "idx", "index")


@dataclass
class Example:
    record: Record  # its name is the example's id
    label: str | None


Examples = Iterator[Example | UserError]


def read_examples(paths: Sequence[str], config: Config, labelled: bool) -> Examples:
    """In the files' order. An example with no id gets its number."""
    number = 0

    def completed(example: Example) -> Example:
        if labelled and not example.label:
            raise UserError(f"{example.record.place}: it has no label. Add one, or remove it.")
        example.record.name = example.record.name or str(number + 1)
        return example

    for source in unpack(find_inputs(paths, config.include), config.include):
        for entry in each(completed, _read(source, config, labelled)):
            number += 1
            yield entry
    if not number:
        raise UserError(f"{', '.join(paths)} holds no example. Check the path.")


def _read(source: Input, config: Config, labelled: bool) -> Examples:
    head, chosen = head_text(source), [name for name in (config.text_column, config.label_column) if name]
    names = [name for name in (*chosen, *_TEXTS, *_LABELS, *_IDS) if not name.isdecimal()]
    if re.match(r"\s*([;#].*\n\s*)*>", head) and source.ending not in TABLE_ENDINGS:
        return each(lambda record: _from_fasta(record, config, labelled), read_sequences(source, config))
    if is_json(source):
        return _from_rows(read_rows(source, config.encoding, ()), config, labelled, None)
    first = head.lstrip().partition("\n")[0]
    has_header = set(map(key, re.split("[,;]", first))) & set(map(key, names))
    if not (labelled or has_header or source.ending in TABLE_ENDINGS or "\t" in first):
        lines = filled_lines(source, config.encoding)
        return each(lambda line: Example(Record(f"{source.path}, line {line[0]}", "", [line[1]]), None), lines)
    table = Table(source, config.encoding, names)
    if not table.header and table.width > 1:
        _find_unknown_header(table)
    return _from_rows(table.rows(), config, labelled, table)


def _from_fasta(record: Record, config: Config, labelled: bool) -> Example:
    """`>id label=VALUE`, `>id VALUE` or `>id|VALUE`"""
    name, rest = [*record.name.split(None, 1), "", ""][:2]
    keys = "|".join([re.escape(config.label_column)] if config.label_column else _LABELS)
    named = re.search(rf"(?i)\b(?:{keys})=(.*?)(?=\s+\w+=|\s*\||$)", record.name)
    label = named[1] if named else None if config.label_column else rest
    if labelled and not label and not config.label_column and "|" in name:
        name, _, label = name.rpartition("|")
    record.name = name
    return Example(record, _label(label))


def _find_unknown_header(table: Table) -> None:
    """A first row of words is a header if, in a column of a few repeated values, it has one that never comes again."""
    (number, first), *rest = list(without_bad(islice(table.lines(), 5000))) or [(0, [])]
    if not all(re.fullmatch(r"([^\W\d][\w ]{0,30})?", cell) for cell in first):
        return
    for place, cell in enumerate(first):
        values = Counter(cells[place] for _, cells in rest)
        if cell not in values and len(rest) >= 4 and len(values) <= len(rest) / 2:
            table.header_line, table.header = number, first
            notice(f"{table.source.path}: line {number} is taken for a header.")
            return


def _from_rows(rows: Iterator[Row | UserError], config: Config, labelled: bool, table: Table | None) -> Examples:
    head = list(islice(rows, 1000))
    sample = list(without_bad(head))
    text, label, name = _columns(sample, config, labelled, table) if sample else ("", None, None)

    def example(row: Row) -> Example:
        identity, coded = as_text(row.fields.get(name or "")) or "", text in ("visits", "input_ids") and not table
        record = coded_record(row, identity) if coded else Record(row.place, identity, texts_of(row, [text]))
        return Example(record, _label(row.fields.get(label or "")))

    return each(example, chain(head, rows))


def _label(value: Any) -> str | None:
    """A label is the same whether an accent is composed or not, and whether a spreadsheet made 1 into 1.0."""
    if value is None or isinstance(value, list | dict):
        return None
    label = " ".join(unicodedata.normalize("NFC", as_text(str(value)) or "").split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)


def _columns(
    rows: list[Row], config: Config, labelled: bool, table: Table | None
) -> tuple[str, str | None, str | None]:
    """Which fields are the text, the label and the id."""
    every = list(rows[0].fields)
    columns = [name for name in every if any(row.fields.get(name) != "" for row in rows)] or every
    place = f"{table.source.path}, line {table.header_line or rows[0].number}" if table else rows[0].place
    has = f"it has {', '.join(columns)}" + " and no header" * bool(table and not table.header)

    def find(given: str | None, usual: Iterable[str], flag: str) -> str | None:
        if given and key(given) in every:
            return key(given)
        if given and given.isdecimal() and 0 < int(given) <= len(every):
            return every[int(given) - 1]
        if given and flag[2:].replace("-", "_") in config.given:
            raise UserError(f"{place}: there is no column {given} ({has}). Correct {flag}.")
        return next((name for name in usual if name in every), None)

    text, name = find(config.text_column, _TEXTS, "--text-column"), find(None, _IDS, "")
    label = find(config.label_column, _LABELS, "--label-column") if labelled else None
    if text is None and (free := [one for one in columns if one not in (label, name, *_LABELS)]):
        values = {one: [str(row.fields.get(one)) for row in rows] for one in free}
        text = max(free, key=lambda one: sum(map(len, set(values[one]))))  # the column that says the most
        if len(columns) > 1:
            notice(f"{place}: column {text} is taken for the text. --text-column names another.")
    if labelled and label is None and len(free := [one for one in columns if one not in (text, name)]) == 1:
        label = free[0]
        notice(f"{place}: column {label} is taken for the label. --label-column names another.")
    if text is None or (labelled and label is None):
        what = "text" if text is None else "label"
        raise UserError(f"{place}: no column is clearly the {what} ({has}). Name it with --{what}-column.")
    if labelled and table and table.header:
        config.text_column = config.text_column or text  # the model keeps it, to know the header of new data
    return text, label, name
