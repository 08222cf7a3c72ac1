"""Sequences, texts and records with or without a label, from tables, JSON Lines, FASTA and plain lines."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from megalite.config.groups import InputSettings
from megalite.formats.columns import LABEL_NAMES, SPLIT_NAMES, ColumnSettings, RoleFinder, settle_header
from megalite.formats.entries import map_entries, skip_bad
from megalite.formats.inputs import Input, find_inputs, unpack
from megalite.formats.readers import Record, as_text, is_fasta, make_coded_record, read_sequences, text_in
from megalite.formats.tables import TABLE_ENDINGS, Row, Table, has_typed_rows, read_rows, to_key
from megalite.formats.text import Line, head_text, read_filled_lines
from megalite.messages import UserError, notice

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ROWS_SAMPLED = 1000
LIST_MARK = "\0"  # before each part of a label that was a list, and alone for an empty one


@dataclass
class Example:
    record: Record  # its name is the example's id
    labels: Sequence[str] = ()  # a cell for each label column. It is empty where the label is missing.
    split: str | None = None  # train, valid or test, where its file says
    mask: str | None = None  # for a label on each residue: 1 where that counts, and else 0
    alignment: np.ndarray | None = None  # its rows, of which its own sequence replaces the first
    chain_lengths: Sequence[int] = ()  # if that is of a complex

    @property
    def label(self) -> str:
        return self.labels[0] if self.labels else ""


Examples = Iterator[Example | UserError]


@dataclass
class ExampleReader:
    reading: InputSettings
    columns: ColumnSettings
    labelled: bool
    given: Collection[str] = ()  # the settings that the user chose
    needs_text: bool = True
    reads_splits: bool = False  # even with no labels
    # What reading finds out:
    text_header: str | None = None  # the name of the text column, in a table with a header
    label_headers: Sequence[str] = ()
    delimiter: str | None = None

    def read(self, paths: Sequence[str]) -> Examples:
        """In the files' order. An example with no id gets its number."""
        number = 0
        for source in unpack(find_inputs(paths, self.reading.include), self.reading.include):
            for example in self._read_file(source):
                number += 1
                if isinstance(example, Example) and not example.record.name:
                    example.record.name = str(number)
                yield example
        if not number:
            raise UserError(f"{', '.join(paths)} holds no example. Check the path.")

    def _read_file(self, source: Input) -> Examples:
        encoding = self.reading.encoding
        if has_typed_rows(source):
            return self._from_rows(read_rows(source, encoding, ()), None)
        if is_fasta(source):
            return map_entries(self.from_fasta, read_sequences(source, self.reading))
        if not (self.labelled or self._is_table(source)):
            return map_entries(lambda line: _from_line(source, line), read_filled_lines(source, encoding))
        table = Table(source, encoding, self.columns.known_names)
        settle_header(table, self.columns)
        return self._from_rows(table.rows(), table)

    def _is_table(self, source: Input) -> bool:
        """Prose has commas too, and may start with a word such as Name. A header names the text's column."""
        if source.ending in TABLE_ENDINGS or self.columns.header or "text_column" in self.given:
            return True
        first, *others = head_text(source).strip().split("\n")[:20]
        if "\t" in first:
            return all("\t" in line for line in others[:-1] if line.strip())
        cells = [to_key(cell.strip('" ')) for cell in re.split("[,;]", first)]
        are_names = all(cell.count("_") < 3 for cell in cells)
        return are_names and not set(cells).isdisjoint(map(to_key, self.columns.known_names))

    @property
    def _follows_splits(self) -> bool:
        return (self.labelled or self.reads_splits) and self.columns.split_column != "none"

    def from_fasta(self, record: Record) -> Example:
        """`>id label=VALUE`, `>id VALUE` or `>id|VALUE`. The split is `SET=VALUE`, or a last word `test`."""
        header = record.name
        split = None
        if self._follows_splits:
            split_keys = [self.columns.split_column] if self.columns.split_column else SPLIT_NAMES
            split = _name_split(record.place, _value_in(header, split_keys), _value_in(header, ["validation"]))
            header = re.sub(rf"(?i)\s+({'|'.join(map(re.escape, split_keys))}|validation)=\S*", "", header)
            if re.fullmatch(r"\S+(\s+\S.*|\|\S+)\s+test", header):
                header = header.removesuffix("test").rstrip()
                split = "test"

        name, rest = [*header.split(None, 1), "", ""][:2]
        labels = [_value_in(header, [key]) for key in self.columns.label_columns] or [_value_in(header, LABEL_NAMES)]
        if labels == [None] and not self.columns.label_columns:
            if self.labelled and not rest and "|" in name:
                name, _, rest = name.rpartition("|")
            labels = [rest]
        record.name = name
        return Example(record, list(map(_clean_label, labels)), split, mask=_value_in(header, ["mask"]))

    def _from_rows(self, rows: Iterator[Row | UserError], table: Table | None) -> Examples:
        head = list(islice(rows, _ROWS_SAMPLED))
        sample = list(skip_bad(head))
        if not sample:
            return (entry for entry in chain(head, rows) if isinstance(entry, UserError))
        finder = RoleFinder(sample, table, self.columns, self.given)
        roles = finder.find_roles(self.labelled, self.needs_text)
        if table and table.header:
            self.text_header = self.text_header or roles.text
        if not table or table.header:
            self.label_headers = self.label_headers or roles.labels
        self.delimiter = self.delimiter or (table.delimiter if table else None)

        split_column = roles.split if self._follows_splits else None
        if split_column and not self.columns.split_column and not _has_split_words(sample, split_column):
            notice(f"{finder.place}: column {split_column} does not say train, valid or test, so it is no split.")
            split_column = None

        def make_example(row: Row) -> Example:
            name = as_text(row.fields.get(roles.name or "")) or ""
            if roles.text in ("visits", "input_ids") and not table:
                record = make_coded_record(row, name)
            else:
                record = Record(row.place, name, [text_in(row, roles.text) if roles.text else ""])
            split = None
            if split_column:
                split = _name_split(row.place, row.fields.get(split_column) or "", row.fields.get("validation"))
            return Example(record, [_clean_label(row.fields.get(label)) for label in roles.labels], split)

        return map_entries(make_example, chain(head, rows))


def _from_line(source: Input, line: Line) -> Example:
    return Example(Record(f"{source.path}, line {line.number}", "", [line.text]))


def _value_in(header: str, keys: Sequence[str]) -> str | None:
    match = re.search(rf"(?i)\b(?:{'|'.join(map(re.escape, keys))})=(.*?)(?=\s+\w+=|\s*\||$)", header)
    return match[1] if match else None


def _has_split_words(rows: list[Row], column: str) -> bool:
    return any(str(row.fields.get(column)).strip().lower() in _SPLIT_WORDS for row in rows)


def _name_split(place: str, value: object, validation: object) -> str | None:
    """FLIP marks its validation set as the training rows whose `validation` is True."""
    if value is None:
        return None
    split = _SPLIT_WORDS.get(str(value).strip().lower())
    if split is None:
        raise UserError(
            f"{place}: its split is {value!r}, not train, valid or test. Mend it, or use --split-column none."
        )
    is_held_out = str(validation).strip().lower() in ("true", "1", "1.0", "yes")
    return "valid" if split == "train" and is_held_out else split


def _clean_label(value: object) -> str:
    """A label is the same whether an accent is composed or not, and however many spaces it has."""
    if value is None or isinstance(value, dict):
        return ""
    if isinstance(value, list):
        return LIST_MARK + LIST_MARK.join(map(_clean_label, value))
    return " ".join(unicodedata.normalize("NFC", as_text(str(value)) or "").split())
