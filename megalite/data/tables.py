"""Rows with named fields: CSV, TSV and JSON Lines, as people save them."""

import csv
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from megalite.data.entries import each, sound
from megalite.data.inputs import Input
from megalite.data.text import LONGEST_TEXT, filled_lines, head_text, read_lines
from megalite.messages import UserError

TABLE_ENDINGS, JSON_ENDINGS = (".csv", ".tsv", ".tab"), (".jsonl", ".json", ".ndjson")
_DELIMITERS, _ROWS_SNIFFED = "\t,;|", 200
csv.field_size_limit(LONGEST_TEXT)


@dataclass
class Row:
    place: str  # the file and the line, for messages
    number: int
    fields: dict[str, Any]  # by `key`; in a table with no header, by "1", "2", ...


def key(name: str) -> str:
    """Names of columns match whatever their case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def as_number(cell: str) -> float:
    """NaN if it is none. Of points and commas, the last is the decimal mark, and the others group thousands."""
    text = "".join(unicodedata.normalize("NFKC", cell).replace("\u2212", "-").split())
    text = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text)  # an accountant's negatives
    try:
        return float(re.sub(r"[.,'](?=.*[.,])", "", text).replace(",", "."))
    except ValueError:
        return math.nan


def is_json(source: Input) -> bool:
    return source.ending in JSON_ENDINGS or bool(re.match(r'\s*(\[\s*)?\{\s*"', head_text(source)))


def read_rows(source: Input, encoding: str | None, names: Collection[str]) -> Iterator[Row | UserError]:
    """Each row, or what is wrong with it. A table's header is its first row that has one of `names`."""
    return _json_rows(source, encoding) if is_json(source) else Table(source, encoding, names).rows()


def _json_rows(source: Input, encoding: str | None) -> Iterator[Row | UserError]:
    """No message quotes a record, which may be a patient's."""
    whole = re.match(r"\s*(\[|\{[ \t]*\n)", head_text(source))  # one array, or objects spread over lines

    def row(entry: tuple[int, Any]) -> Row:
        (number, value), place = entry, f"{source.path}, line {entry[0]}"
        try:
            value = value if whole else json.loads(value, strict=False)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise UserError(f"{place}: it is not JSON ({cause}). Mend it, or remove it.") from None
        if not isinstance(value, dict):
            raise UserError(f'{place}: it is no JSON object. Write each record as in {{"text": "..."}}.')
        return Row(place, number, {key(name): field for name, field in value.items()})

    return each(row, _json_values(source, encoding) if whole else filled_lines(source, encoding))


def _json_values(source: Input, encoding: str | None) -> Iterator[tuple[int, Any]]:
    text, decoder = "\n".join(line for _, line in sound(read_lines(source, encoding))), json.JSONDecoder(strict=False)
    between, start, end, line = re.compile(r"[\s,\[\]]*"), 0, 0, 1
    while (gap := between.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            raise UserError(f"{source.path}, line {line}: it is not JSON. Mend it, or remove it.") from None
        yield line, value


class Table:
    """Finds the delimiter, the quoting and the header, which may stand below a title or be absent."""

    def __init__(self, source: Input, encoding: str | None, names: Collection[str]) -> None:
        self.source, self.encoding, self.wanted = source, encoding, set(map(key, names))
        head = [line + "\n" for _, line in islice(sound(read_lines(source, encoding)), _ROWS_SNIFFED)]
        usual = "\t" if source.ending in (".tsv", ".tab") else "," if source.ending == ".csv" else ""
        self.delimiter = max(_DELIMITERS, key=lambda delimiter: (*self._fit(head, delimiter), delimiter == usual))
        self.quoting: Any = csv.QUOTE_MINIMAL
        if self.delimiter == "\t":  # most programs write TSV with no quoting, so a quote may be just text
            try:
                if any("\n" in cell and "\t" in cell for _, cells in self._cells() for cell in cells):
                    self.quoting = csv.QUOTE_NONE
            except UserError:
                self.quoting = csv.QUOTE_NONE
        first = list(islice(self._cells(), _ROWS_SNIFFED))
        if not first:
            raise UserError(f"{source.path} is empty. Check the path.")
        self.width = Counter(len(cells) for _, cells in reversed(first)).most_common(1)[0][0]
        headers = ((number, cells) for number, cells in first[:20] if self._is_header(cells))
        self.header_line, self.header = next(headers, (0, []))
        if self.header:
            self.width = len(self.header)
            for name, times in Counter(map(key, self.header)).items():
                if times > 1 and name in self.wanted:
                    raise UserError(f"{source.path}, line {self.header_line}: two columns are {name}. Rename one.")

    def _is_header(self, cells: list[str]) -> bool:
        return any(key(cell) in self.wanted for cell in cells) and len(_trim(cells)) >= min(2, self.width)

    def _fit(self, head: list[str], delimiter: str) -> tuple[bool, float]:
        """Whether it makes a header, and the share of the rows that it cuts into the same two or more cells."""
        best = False, 0.0
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if delimiter == "\t" else (csv.QUOTE_MINIMAL,):
            with suppress(csv.Error):
                rows = [row for row in csv.reader(head, delimiter=delimiter, quoting=quoting) if _trim(row)]
                headers = [row for row in rows[:20] if self.wanted & set(map(key, row))]
                width, times = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
                best = max(best, (any(len(row) > 1 for row in headers), times / len(rows) if width > 1 else 0.0))
        return best

    def _cells(self) -> Iterator[tuple[int, list[str]]]:
        lines = (line + "\n" for _, line in sound(read_lines(self.source, self.encoding)))
        spaces = self.delimiter != "\t"
        reader = csv.reader(lines, delimiter=self.delimiter, quoting=self.quoting, strict=True, skipinitialspace=spaces)
        number = 1
        try:
            for cells in reader:
                if _trim(cells) and not (number == 1 and cells[0].lower().startswith("sep=")):
                    yield number, [cell.strip() for cell in cells]
                number = reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{self.source.path}, line {number}: a quote is out of place ({error}). Double the quotes in a cell, "
                "and put the cell in quotes."
            ) from None

    def lines(self) -> Iterator[tuple[int, list[str]] | UserError]:
        """The rows below the header, each as wide as the table."""
        started = bool(self.header)
        for number, cells in self._cells():
            if number <= self.header_line or cells == self.header or (not started and len(cells) == 1 < self.width):
                continue
            started = True
            if len(_trim(cells)) > self.width or (len(cells) < self.width and not self.header):
                yield UserError(
                    f"{self.source.path}, line {number}: it has {len(cells)} cells, and the table {self.width}. Mend "
                    f"it: a cell that holds {self.delimiter!r} needs quotes."
                )
            else:
                yield number, list(islice(chain(cells, [""] * self.width), self.width))

    def rows(self) -> Iterator[Row | UserError]:
        names = [key(name) or str(place) for place, name in enumerate(self.header or [""] * self.width, 1)]

        def row(line: tuple[int, list[str]]) -> Row:
            return Row(f"{self.source.path}, line {line[0]}", line[0], dict(zip(names, line[1], strict=True)))

        return each(row, self.lines())


def _trim(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    size = len(cells)
    while size and not cells[size - 1].strip():
        size -= 1
    return cells[:size]
