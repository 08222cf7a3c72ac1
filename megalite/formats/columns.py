"""Which column of a table of examples means what."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from megalite.config.flags import flag, flag_name
from megalite.formats.entries import skip_bad
from megalite.formats.proteins import looks_like_protein
from megalite.formats.tables import Row, Table, to_key
from megalite.messages import UserError, notice

TEXT_NAMES = ("sequence", "text", "sentence", "seq", "input_ids", "visits")
LABEL_NAMES = ("label", "class", "target", "labels", "dms_score")
ID_NAMES = ("id", "name", "accession", "idx", "index")
SPLIT_NAMES = ("split", "set")
_HEADER_CELL = re.compile(r"([^\W\d][\w ]{0,30})?")
_ROWS_COMPARED = 5000


@dataclass(frozen=True, kw_only=True)
class ColumnSettings:
    """tables of examples"""

    text_column: str | None = flag(None, "a name, or a number from 1 (default: detected)", metavar="COLUMN")
    label_column: list[str] | str | None = flag(
        None, "the same; several for several targets or labels", metavar="COLUMN", repeats=True
    )
    split_column: str | None = flag(
        None, "the one that says train, valid or test; none to ignore it (default: split or set)", metavar="COLUMN"
    )
    header: bool | None = flag(None, "the first row names the columns (default: detected)", off="--no-header")

    @property
    def label_columns(self) -> list[str]:
        return (
            [self.label_column] if isinstance(self.label_column, str) else list(dict.fromkeys(self.label_column or []))
        )

    @property
    def known_names(self) -> list[str]:
        chosen = (self.text_column, *self.label_columns, self.split_column)
        return [*(name for name in chosen if name and not name.isdecimal()), *TEXT_NAMES, *LABEL_NAMES, *ID_NAMES]


class Roles(NamedTuple):
    text: str | None
    labels: list[str]
    name: str | None
    split: str | None


def settle_header(table: Table, settings: ColumnSettings) -> None:
    """Where no known name shows the header, the flag decides, or else the look of the first row."""
    if settings.header is False:
        table.set_header(None)
    if table.header or settings.header is False:
        return
    rows = list(skip_bad(islice(table.lines(), _ROWS_COMPARED)))
    if rows and settings.header:
        table.set_header(rows[0])
    elif table.width > 1 and len(rows) > 4 and _looks_like_header(rows[0].cells, [row.cells for row in rows[1:]]):
        table.set_header(rows[0])
        notice(f"{table.source.path}: line {rows[0].line} is taken for a header. If it is data, add --no-header.")


def _looks_like_header(first: list[str], others: list[list[str]]) -> bool:
    """It is all words, and one of them never comes again in a column of proteins or of a few repeated values."""
    if any(looks_like_protein(cell) or not _HEADER_CELL.fullmatch(cell) for cell in first):
        return False
    for place, cell in enumerate(first):
        values = Counter(cells[place] for cells in others)
        if cell not in values and (len(values) <= len(others) / 2 or all(map(looks_like_protein, values))):
            return True
    return False


class RoleFinder:
    """`given` has the settings that the user chose. The others, such as a checkpoint's column, are only hints."""

    def __init__(self, rows: list[Row], table: Table | None, settings: ColumnSettings, given: Collection[str]) -> None:
        self.rows = rows
        self.settings = settings
        self.given = given
        self.all_columns = list(rows[0].fields)
        filled = [name for name in self.all_columns if any(row.fields.get(name) != "" for row in rows)]
        self.columns = filled or self.all_columns
        self.place = f"{table.source.path}, line {table.header_line or rows[0].number}" if table else rows[0].place
        self.inventory = f"it has {', '.join(self.columns)}{' and no header' if table and not table.header else ''}"

    def find_roles(self, labelled: bool, needs_text: bool = True) -> Roles:
        settings = self.settings
        name = self._first_of(ID_NAMES)
        text = self._find("text_column", settings.text_column, TEXT_NAMES)
        labels = []
        split = None
        if labelled:
            found = (self._find("label_column", one, LABEL_NAMES) for one in settings.label_columns or [""])
            labels = [label for label in found if label]
        if settings.split_column != "none":
            split = self._find("split_column", settings.split_column, SPLIT_NAMES)
        if split in (text, *labels):
            split = None

        free = [one for one in self.columns if one not in (*labels, name, split, *LABEL_NAMES)]
        if text is None and free and needs_text:
            text = max(free, key=self._count_characters)
            if len(self.columns) > 1:
                notice(f"{self.place}: column {text} is taken for the text. --text-column names another.")
        free = [one for one in self.columns if one not in (text, name, split, "validation" if split else None)]
        if labelled and not labels and len(free) == 1:
            labels = free
            notice(f"{self.place}: column {free[0]} is taken for the label. --label-column names another.")
        if (text is None and needs_text) or (labelled and not labels):
            role = "text" if text is None and needs_text else "label"
            raise UserError(
                f"{self.place}: no column is clearly the {role} ({self.inventory}). Name it with --{role}-column."
            )
        return Roles(text, labels, name, split)

    def _count_characters(self, column: str) -> int:
        """In its different values: the text is the column that says the most."""
        return sum(map(len, {str(row.fields.get(column)) for row in self.rows}))

    def _first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.all_columns), None)

    def _find(self, setting: str, chosen: str | None, usual_names: Iterable[str]) -> str | None:
        if chosen and to_key(chosen) in self.all_columns:
            return to_key(chosen)
        if chosen and chosen.isdecimal() and 0 < int(chosen) <= len(self.all_columns):
            return self.all_columns[int(chosen) - 1]
        if chosen and setting in self.given:
            raise UserError(
                f"{self.place}: there is no column {chosen} ({self.inventory}). Correct {flag_name(setting)}."
            )
        return self._first_of(usual_names)
