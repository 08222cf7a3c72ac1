"""Measurements as people and spreadsheets write them. A whole column decides what its commas and points mean."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from megalite.messages import UserError

DECIMAL_MARKS = {"point": ".", "comma": ","}
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "n.a.", "nan", "null", "none", "nd", "n.d.", "-", "?", "."}


def _number_pattern(mark: str, separator: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{separator}']\d{{3}})+"
    return re.compile(rf"[-+]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?%?")


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def parse_number(cell: str, mark: str) -> float:
    """NaN if the cell is no number with that decimal mark."""
    text = "".join(unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'").split())
    text = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text.removeprefix("'"))  # an accountant's negatives
    if not _PATTERNS[mark].fullmatch(text):
        return math.nan
    separator = "," if mark == "." else "."
    value = float(re.sub(f"[{separator}'%]", "", text).replace(",", "."))
    return value / 100 if text.endswith("%") else value


def without_zero_decimals(cell: str) -> str:
    """A spreadsheet, or pandas, may have made 1 into 1.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell)


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_number(cell: str) -> bool:
    return not (math.isnan(parse_number(cell, ".")) and math.isnan(parse_number(cell, ",")))


def parse_column(cells: Sequence[str], places: Sequence[str], delimiter: str | None, chosen: str | None) -> np.ndarray:
    """NaN where a cell is no number. `chosen` is a key of `DECIMAL_MARKS`, if the user gave one."""
    if chosen:
        return np.array([parse_number(cell, DECIMAL_MARKS[chosen]) for cell in cells])
    with_point, with_comma = (np.array([parse_number(cell, mark) for cell in cells]) for mark in ".,")
    needs_point = np.flatnonzero(np.isnan(with_comma) & ~np.isnan(with_point))
    needs_comma = np.flatnonzero(np.isnan(with_point) & ~np.isnan(with_comma))
    if len(needs_point) and len(needs_comma):
        one = needs_comma[0]
        other = needs_point[0]
        raise UserError(
            f"{places[one]}: {cells[one]} has a decimal comma, but {cells[other]} ({places[other]}) a decimal point. "
            "Write the column in one way."
        )
    if len(needs_point) or len(needs_comma):
        return with_comma if len(needs_comma) else with_point

    # Points group thousands only in the countries whose tables have semicolons.
    differing = np.flatnonzero(~np.isnan(with_point) & (with_point != with_comma)).tolist()
    unclear = next((index for index in differing if "," in cells[index] or delimiter == ";"), None)
    if unclear is not None:
        raise UserError(
            f"{places[unclear]}: {cells[unclear]} is {with_point[unclear]:g} with --decimal-mark point, and "
            f"{with_comma[unclear]:g} with --decimal-mark comma. Give the one that is right."
        )
    return with_point
