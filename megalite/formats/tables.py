"""Rows with named fields, from tables and from JSON Lines, as people save them."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from megalite.formats.cells import (
    HEADER_ROWS,
    ROWS_SNIFFED,
    WORKBOOK_ENDINGS,
    Cells,
    Delimited,
    as_cell,
    is_parquet,
    is_workbook,
    read_parquet,
    read_workbook,
    trim,
)
from megalite.formats.entries import map_entries, raise_at_bad
from megalite.formats.inputs import Input
from megalite.formats.numbers import is_number
from megalite.formats.proteins import looks_like_protein
from megalite.formats.text import Line, head_text, read_data_lines, read_filled_lines
from megalite.messages import UserError, notice

TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".parquet", *WORKBOOK_ENDINGS)
_JSON_ENDINGS = (".jsonl", ".json", ".ndjson")
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average|count|summe|gesamt)\s*:?")


@dataclass
class Row:
    place: str  # the file and the line, for messages
    number: int
    fields: dict[str, Any]  # by `to_key`; in a table with no header, by "1", "2", ...


def to_key(name: str) -> str:
    """Names of columns match whatever their case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def is_json(source: Input) -> bool:
    return source.ending in _JSON_ENDINGS or bool(re.match(r'\s*(\[\s*)?\{\s*"', head_text(source)))


def has_typed_rows(source: Input) -> bool:
    """Each row names its own fields, and a field may be a number or a list."""
    return is_parquet(source) or is_json(source)


def read_rows(source: Input, encoding: str | None, names: Collection[str]) -> Iterator[Row | UserError]:
    """Each row, or what is wrong with it. A table's header is its first row that has one of `names`."""
    if is_parquet(source):
        numbered = enumerate(read_parquet(source), 1)
        return (_make_row(f"{source.path}, row {number}", number, fields) for number, fields in numbered)
    if not is_json(source):
        return Table(source, encoding, names).rows()
    if re.match(r"\s*(\[|\{[ \t]*\n)", head_text(source)):  # one array, or objects spread over lines
        return map_entries(lambda entry: _json_row(source, *entry), _read_json_values(source, encoding))
    return map_entries(lambda line: _parse_json_line(source, line), read_filled_lines(source, encoding))


def _make_row(place: str, number: int, fields: dict[str, Any]) -> Row:
    return Row(place, number, {to_key(name): field for name, field in fields.items()})


def _parse_json_line(source: Input, line: Line) -> Row:
    """No message quotes a record, which may be a patient's."""
    try:
        value = json.loads(line.text, strict=False)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise UserError(
            f"{source.path}, line {line.number}: it is not JSON ({cause}). Mend it, or remove it."
        ) from None
    return _json_row(source, line.number, value)


def _json_row(source: Input, number: int, value: object) -> Row:
    place = f"{source.path}, line {number}"
    if not isinstance(value, dict):
        raise UserError(f'{place}: it is no JSON object. Write each record as in {{"text": "..."}}.')
    return _make_row(place, number, value)


def _read_json_values(source: Input, encoding: str | None) -> Iterator[tuple[int, object]]:
    text = "\n".join(line.text for line in raise_at_bad(read_data_lines(source, encoding)))
    decoder = json.JSONDecoder(strict=False)
    value_start = re.compile(r"[^\s,\[\]]")
    line = 1
    start = end = 0
    while True:
        match = value_start.search(text, end)
        if match is None:
            return
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            raise UserError(f"{source.path}, line {line}: it is not JSON. Mend it, or remove it.") from None
        yield line, value


class Table:
    """Cells below a header, which may stand below a title or be absent."""

    def __init__(self, source: Input, encoding: str | None, names: Collection[str]) -> None:
        self.source = source
        self.names = set(map(to_key, names))
        self.delimiter: str | None = None
        self.content: Iterable[Cells]
        if is_parquet(source):
            self.content = _parquet_cells(source)
        elif is_workbook(source):
            self.content = read_workbook(source, self._is_name)
        else:
            self.content = Delimited(source, encoding, self._is_name)
            self.delimiter = self.content.delimiter

        self.first_rows = list(islice(self.content, ROWS_SNIFFED))
        if not self.first_rows:
            raise UserError(f"{source.path} is empty. Check the path.")
        self.width = Counter(len(row.cells) for row in reversed(self.first_rows)).most_common(1)[0][0]
        self.header_line = 0
        self.header: list[str] = []
        header = next(filter(self._is_header, self.first_rows[:HEADER_ROWS]), None)
        self.set_header(self.first_rows[0] if is_parquet(source) else header)

    def set_header(self, row: Cells | None) -> None:
        self.header_line, self.header = row or (0, [])
        self.width = len(self.header) or self.width
        for name, times in Counter(map(to_key, self.header)).items():
            if times > 1 and name in self.names:
                raise UserError(f"{self.source.path}, line {self.header_line}: two columns are {name}. Rename one.")

    def _is_name(self, cell: str) -> bool:
        return to_key(cell) in self.names

    def _is_header(self, row: Cells) -> bool:
        """A known name may also be a value, as `target` is beside `decoy`. A value comes again in its column."""
        if len(trim(row.cells)) < min(2, self.width) or any(map(looks_like_protein, row.cells)):
            return False
        others = [other.cells for other in self.first_rows if other.cells != row.cells and len(other.cells) > 1]
        names = [(place, cell) for place, cell in enumerate(row.cells) if self._is_name(cell)]
        return any(not any(cells[place : place + 1] == [name] for cells in others) for place, name in names)

    def lines(self) -> Iterator[Cells | UserError]:
        """The rows below the header, each as wide as the table. A row of totals at the end is left out."""
        previous: Cells | UserError | None = None
        for entry in self._data_lines():
            if previous is not None:
                yield previous
            previous = entry
        if isinstance(previous, Cells) and _is_total(previous.cells):
            notice(f"{self.source.path}, line {previous.line} is taken for a total, and left out.")
        elif previous is not None:
            yield previous

    def _data_lines(self) -> Iterator[Cells | UserError]:
        below_title = bool(self.header)
        for line, cells in self.content:
            is_title = not below_title and len(cells) == 1 < self.width
            if line <= self.header_line or cells == self.header or is_title:
                continue
            below_title = True
            if len(trim(cells)) > self.width or (len(cells) < self.width and not self.header):
                yield UserError(
                    f"{self.source.path}, line {line}: it has {len(cells)} cells, and the table {self.width}. Mend "
                    f"it: a cell that holds {self.delimiter!r} needs quotes."
                )
            else:
                yield Cells(line, (cells + [""] * self.width)[: self.width])

    def rows(self) -> Iterator[Row | UserError]:
        keys = [to_key(name) or str(place) for place, name in enumerate(self.header or [""] * self.width, 1)]

        def name_cells(row: Cells) -> Row:
            return Row(f"{self.source.path}, line {row.line}", row.line, dict(zip(keys, row.cells, strict=True)))

        return map_entries(name_cells, self.lines())


def _parquet_cells(source: Input) -> list[Cells]:
    records = list(read_parquet(source))
    header = [Cells(0, list(records[0]))] if records else []
    return header + [Cells(number, list(map(as_cell, one.values()))) for number, one in enumerate(records, 1)]


def _is_total(cells: list[str]) -> bool:
    first, *others = (cell for cell in cells if cell)
    return len(cells) > 1 and _TOTAL.fullmatch(first) is not None and all(map(is_number, others))
