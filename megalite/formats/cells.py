"""The cells of a table, as text: from CSV and TSV, from a workbook, or from Parquet."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from megalite.formats.entries import raise_at_bad
from megalite.formats.inputs import Input
from megalite.formats.text import LONGEST_TEXT, read_data_lines
from megalite.messages import UserError, notice, require

WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
ROWS_SNIFFED = 200
HEADER_ROWS = 20  # a header may stand this far down, below a title
_PARQUET_ROWS = 4096  # at a time
_DELIMITERS = "\t,;|"
_MARKDOWN_RULE = re.compile(r":?-{3,}:?")

csv.field_size_limit(LONGEST_TEXT)

IsName = Callable[[str], bool]  # whether a cell is the name of a column that the reader knows


class Cells(NamedTuple):
    line: int
    cells: list[str]


def trim(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    size = len(cells)
    while size and not cells[size - 1].strip():
        size -= 1
    return cells[:size]


def is_parquet(source: Input) -> bool:
    return source.ending == ".parquet" or source.head.startswith(b"PAR1\x15")


def is_workbook(source: Input) -> bool:
    return source.ending in WORKBOOK_ENDINGS and source.head.startswith((b"PK", b"\xd0\xcf"))


class Delimited:
    """CSV or TSV. The `csv` module parses it. `csv.Sniffer` cannot choose the delimiter below a title, so this does."""

    def __init__(self, source: Input, encoding: str | None, is_name: IsName) -> None:
        self.source = source
        self.encoding = encoding
        head = list(islice(self._read_lines(), ROWS_SNIFFED))
        usual = {".tsv": "\t", ".tab": "\t", ".csv": ","}.get(source.ending)
        self.delimiter = max(_DELIMITERS, key=lambda one: (*_rate_delimiter(one, head, is_name), one == usual))
        self.has_quotes = True
        if self.delimiter == "\t":  # most programs write TSV with no quoting, so a quote may be just text
            try:
                self.has_quotes = not any("\n" in cell and "\t" in cell for _, cells in self for cell in cells)
            except UserError:
                self.has_quotes = False

    def _read_lines(self) -> Iterator[str]:
        return (line.text + "\n" for line in raise_at_bad(read_data_lines(self.source, self.encoding)))

    def __iter__(self) -> Iterator[Cells]:
        reader = csv.reader(
            self._read_lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=self.delimiter != "\t",
        )
        line = 1
        try:
            for raw_cells in reader:
                cells = [cell.strip() for cell in raw_cells]
                if any(cells) and not self._is_markup(line, cells):
                    yield Cells(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{self.source.path}, line {line}: a quote is out of place ({error}). Double the quotes in a cell, "
                "and put the cell in quotes."
            ) from None

    def _is_markup(self, line: int, cells: list[str]) -> bool:
        """Excel's note of the delimiter, or the rule below the header of a Markdown table."""
        if line == 1 and cells[0].lower().startswith("sep="):
            return True
        return self.delimiter == "|" and all(_MARKDOWN_RULE.fullmatch(cell) for cell in cells if cell)


def _rate_delimiter(delimiter: str, head: list[str], is_name: IsName) -> tuple[bool, float]:
    """Whether it makes a header, and the share of the rows that it cuts into the same two or more cells."""
    best = False, 0.0
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if delimiter == "\t" else (csv.QUOTE_MINIMAL,):
        with suppress(csv.Error):
            rows = [row for row in csv.reader(head, delimiter=delimiter, quoting=quoting) if trim(row)]
            makes_header = any(len(row) > 1 and any(map(is_name, row)) for row in rows[:HEADER_ROWS])
            width, times = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
            best = max(best, (makes_header, times / len(rows) if width > 1 else 0.0))
    return best


def read_workbook(source: Input, is_name: IsName) -> list[Cells]:
    """The one sheet that has a known header, or else the one that has cells."""
    calamine = require("python_calamine", "tables")
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(source.read()))
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except calamine.CalamineError as error:
        raise UserError(f"{source.path} is damaged, or is no workbook ({error}). Save it again, or as CSV.") from None

    filled: dict[str, list[Cells]] = {}
    for name, rows in sheets.items():
        numbered = (Cells(line, [as_cell(value) for value in row]) for line, row in enumerate(rows, 1))
        filled[name] = [row for row in numbered if any(row.cells)]
    filled = {name: rows for name, rows in filled.items() if rows}
    known = [name for name, rows in filled.items() if any(any(map(is_name, row.cells)) for row in rows[:HEADER_ROWS])]
    candidates = known or list(filled)
    if len(candidates) > 1:
        raise UserError(
            f"{source.path} has tables on several sheets: {', '.join(candidates)}. Save each as a file of its own."
        )
    if len(filled) > 1:
        notice(f"{source.path}: the sheet {candidates[0]} is read, since only it has a known header.")
    return filled[candidates[0]] if candidates else []


def read_parquet(source: Input) -> Iterator[dict[str, Any]]:
    arrow = require("pyarrow", "tables")
    parquet = require("pyarrow.parquet", "tables")
    is_plain_file = source.spool is None and source.name.lower().endswith(".parquet")
    try:
        file = parquet.ParquetFile(source.path if is_plain_file else io.BytesIO(source.read()))
        for batch in file.iter_batches(_PARQUET_ROWS):
            yield from batch.to_pylist()
    except (arrow.ArrowException, OSError) as error:
        raise UserError(f"{source.path} is damaged, or is no Parquet file ({error}). Copy it again.") from None


def as_cell(value: object) -> str:
    """A typed value as the text that a spreadsheet would show for it."""
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()
