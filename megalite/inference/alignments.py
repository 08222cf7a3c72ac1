"""How an alignment is cut down to what a model takes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megalite.config.flags import check_bounds, flag
from megalite.config.groups import ROW_CHOICES
from megalite.formats.alignments import Alignment
from megalite.inference.yardsticks import weigh_rows
from megalite.messages import notice

_WEIGHTED_POOL = 8  # times the rows wanted, as in training


@dataclass(frozen=True, kw_only=True)
class Limits:
    """alignments that are larger than the model takes"""

    max_rows: int | None = flag(None, "rows to use (default: as many as the model takes)", least=1)
    row_choice: str = flag("first", "which rows, beside the query", choices=ROW_CHOICES)
    max_columns: int | None = flag(None, "width of the overlapping windows (default: what the model takes)", least=2)
    ensemble: int = flag(1, "average over this many subsets of --max-rows rows, all but the first random", least=1)
    seed: int = flag(0, "for rows at random", least=0)


class Cut(NamedTuple):
    subsets: list[np.ndarray]  # the numbers of their rows
    windows: list[slice]  # of the columns


def cut_alignment(alignment: Alignment, limits: Limits, most_rows: int, most_columns: int) -> Cut:
    check_bounds(limits)
    depth, length = alignment.rows.shape
    rows = min(limits.max_rows or depth, most_rows)
    width = min(limits.max_columns or length, most_columns)
    if rows < depth and not limits.max_rows:
        notice(f"the model takes {rows:,} rows, so deeper alignments are cut (--row-choice {limits.row_choice}).")
    if width < length and not limits.max_columns:
        notice(f"the model takes {width:,} columns, so wider alignments are run in overlapping windows.")
    choices = [limits.row_choice]
    if rows < depth:
        choices += ["random"] * (limits.ensemble - 1)
    elif limits.ensemble > 1:
        notice("where every row is used, --ensemble has no subsets to draw. Lower --max-rows.")
    subsets = [number_rows(alignment.rows, rows, how, limits.seed + number) for number, how in enumerate(choices)]
    return Cut(subsets, make_windows(length, width))


def choose_rows(rows: np.ndarray, count: int, how: str, seed: int = 0) -> np.ndarray:
    return rows[number_rows(rows, count, how, seed)]


def number_rows(rows: np.ndarray, count: int, how: str, seed: int) -> np.ndarray:
    """The query and `count - 1` others, in the file's order. `diverse` takes the furthest on average, one by one."""
    if count >= len(rows) or how == "first":
        return np.arange(min(count, len(rows)))
    generator = np.random.default_rng(seed)
    if how == "random":
        return np.sort([0, *(1 + generator.permutation(len(rows) - 1)[: count - 1])])
    if how == "weighted":
        pool = 1 + generator.permutation(len(rows) - 1)[: _WEIGHTED_POOL * count]
        weights = weigh_rows(rows[pool])
        return np.sort([0, *generator.choice(pool, count - 1, replace=False, p=weights / weights.sum())])
    chosen = [0]
    distances = np.zeros(len(rows))
    while len(chosen) < count:
        distances += (rows != rows[chosen[-1]]).sum(1)
        distances[chosen[-1]] = -np.inf
        chosen.append(int(distances.argmax()))
    return np.sort(chosen)


def make_windows(length: int, width: int) -> list[slice]:
    """Each overlaps half of the one before."""
    starts = [*range(0, length - width, max(1, width // 2)), max(0, length - width)]
    return [slice(start, min(length, start + width)) for start in starts]
