"""What a model of alignments can be asked, and how an alignment is cut down to what it takes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from megalite.config.flags import check_bounds, flag
from megalite.formats.alignments import Alignment
from megalite.formats.mutants import Mutant, parse_mutant
from megalite.formats.proteins import TOKENS
from megalite.messages import UserError, notice

LogProbabilities = dict[int, np.ndarray]  # by position, of each token


@dataclass(frozen=True, kw_only=True)
class Limits:
    """alignments that are larger than the model takes"""

    max_rows: int | None = flag(None, "rows to use (default: as many as the model takes)", least=1)
    row_choice: str = flag("first", "which rows, beside the query", choices=("first", "random", "diverse"))
    max_columns: int | None = flag(None, "width of the overlapping windows (default: what the model takes)", least=2)
    ensemble: int = flag(1, "average over this many subsets of --max-rows rows, all but the first random", least=1)
    seed: int = flag(0, "for rows at random", least=0)


class Cut(NamedTuple):
    subsets: list[np.ndarray]  # of the rows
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
    subsets = [choose_rows(alignment.rows, rows, how, limits.seed + number) for number, how in enumerate(choices)]
    return Cut(subsets, make_windows(length, width))


def choose_rows(rows: np.ndarray, count: int, how: str, seed: int = 0) -> np.ndarray:
    """The query and `count - 1` others, in the file's order. `diverse` takes the furthest on average, one by one."""
    if count >= len(rows) or how == "first":
        return rows[:count]
    if how == "random":
        others = 1 + np.random.default_rng(seed).permutation(len(rows) - 1)[: count - 1]
        return rows[[0, *sorted(others)]]
    chosen = [0]
    distances = np.zeros(len(rows))
    while len(chosen) < count:
        distances += (rows != rows[chosen[-1]]).sum(1)
        distances[chosen[-1]] = -np.inf
        chosen.append(int(distances.argmax()))
    return rows[sorted(chosen)]


def make_windows(length: int, width: int) -> list[slice]:
    """Each overlaps half of the one before."""
    starts = [*range(0, length - width, max(1, width // 2)), max(0, length - width)]
    return [slice(start, min(length, start + width)) for start in starts]


def score_mutant(mutant: Mutant, logs: LogProbabilities) -> float:
    return float(sum(logs[place][TOKENS.index(new)] - logs[place][TOKENS.index(old)] for old, place, new in mutant))


class ReadsAlignments(ABC):
    """Each method takes the fields of `Limits` as keywords. An alignment that fits the model is used whole."""

    @abstractmethod
    def contact_features(self, alignment: Alignment, **limits: Any) -> Iterator[tuple[slice, Tensor]]:
        """Each window of columns, and the `[L, L, features]` that the contact regression reads."""

    @abstractmethod
    def contacts(self, alignment: Alignment, **limits: Any) -> np.ndarray:
        """`[L, L]`, with NaN for the pairs that share no window."""

    @abstractmethod
    def embed(self, alignment: Alignment, **limits: Any) -> np.ndarray:
        """The final states of the query's residues, `[L, hidden]`, averaged where windows overlap."""

    @abstractmethod
    def masked_marginals(self, alignment: Alignment, positions: Iterable[int], **limits: Any) -> LogProbabilities:
        """For each position, from 0, with that one masked in the query."""

    def score(self, alignment: Alignment, mutants: Sequence[str], offset: int = 0, **limits: Any) -> list[float]:
        """For each mutant, such as `A24G:T50S`, log p(mutant) - log p(wild type), summed over its changes."""
        try:
            parsed = [parse_mutant(text, alignment.query, offset) for text in mutants]
        except ValueError as error:
            raise UserError(f"{alignment.name}: {error}.") from None
        positions = sorted({change.place for mutant in parsed for change in mutant})
        logs = self.masked_marginals(alignment, positions, **limits)
        return [score_mutant(mutant, logs) for mutant in parsed]
