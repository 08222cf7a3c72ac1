"""What a model of proteins can be asked. It supplies two passes, and this lays them over windows and sets of rows."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalite.checkpoint.folder import Checkpoint
from megalite.checkpoint.regression import Regression
from megalite.formats.alignments import Alignment
from megalite.formats.mutants import Mutant, parse_mutant
from megalite.formats.proteins import TOKENS
from megalite.formats.queries import from_sequence
from megalite.inference.alignments import Cut, Limits, cut_alignment
from megalite.messages import UserError, notice

LogProbabilities = dict[int, np.ndarray]  # by position, of each of TOKENS
Protein = Alignment | str

_MASKING_PERIOD = 7  # for the loss, every seventh residue is masked at once: about the share of training


class Piece(NamedTuple):
    """What one pass reads."""

    rows: np.ndarray  # with all their columns
    window: slice
    chains: np.ndarray  # of each column


def score_mutant(mutant: Mutant, logs: LogProbabilities) -> float:
    return float(sum(logs[place][TOKENS.index(new)] - logs[place][TOKENS.index(old)] for old, place, new in mutant))


def _as_alignment(protein: Protein) -> Alignment:
    return from_sequence(protein) if isinstance(protein, str) else protein


class ReadsProteins(ABC):
    """Each method takes the fields of `Limits` as keywords. A protein that fits the model is used whole."""

    checkpoint: Checkpoint
    device: torch.device

    @property
    @abstractmethod
    def capacity(self) -> tuple[int, int]:
        """The most rows and residues of a pass."""

    @property
    def reads_rows(self) -> bool:
        return True

    @abstractmethod
    def _find_features(self, pieces: Sequence[Piece]) -> Tensor:
        """From one window of several sets of rows, the `[L, L, features]` that the contact regression reads."""

    @abstractmethod
    def _predict_masked(self, piece: Piece, groups: Sequence[Sequence[int]]) -> Tensor:
        """Each group of the window's places is masked together. The log-probabilities, `[all places, TOKENS]`."""

    def _score_pairs(self, pieces: Sequence[Piece], regression: Regression) -> Tensor:
        weights = torch.tensor(regression.weights, device=self.device)
        return (self._find_features(pieces) @ weights + regression.bias).sigmoid()

    def cut(self, alignment: Alignment, **limits: Any) -> Cut:
        if not self.reads_rows:
            alignment = alignment._replace(rows=alignment.rows[:1])
            limits = {"max_columns": limits.get("max_columns")}
        return cut_alignment(alignment, Limits(**limits), *self.capacity)

    def find_yardstick_rows(self, alignment: Alignment, **limits: Any) -> np.ndarray:
        """All that the model gets. Beside a model of single sequences, all that the limits allow."""
        cut = (
            self.cut(alignment, **limits)
            if self.reads_rows
            else cut_alignment(alignment, Limits(**limits), *alignment.rows.shape)
        )
        return alignment.rows[np.unique(np.concatenate(cut.subsets))]

    def _list_pieces(self, alignment: Alignment, cut: Cut, window: slice) -> list[Piece]:
        return [Piece(alignment.rows[numbers], window, alignment.chains) for numbers in cut.subsets]

    def contact_features(self, alignment: Alignment, **limits: Any) -> Iterator[tuple[slice, Tensor]]:
        cut = self.cut(alignment, **limits)
        for window in cut.windows:
            yield window, self._find_features(self._list_pieces(alignment, cut, window))

    def contacts(self, alignment: Protein, **limits: Any) -> np.ndarray:
        """`[L, L]`, with NaN for the pairs that share no window."""
        alignment = _as_alignment(alignment)
        regression = Regression.of(self.checkpoint)
        if regression.fitted_on is None:
            notice("no regression is fitted, so the heads' mean is used, which is no probability. See fit-contacts.")
        length = alignment.rows.shape[1]
        total = torch.zeros(length, length)
        times = torch.zeros(length, length, dtype=torch.uint8)
        cut = self.cut(alignment, **limits)
        for window in cut.windows:
            total[window, window] += self._score_pairs(self._list_pieces(alignment, cut, window), regression).cpu()
            times[window, window] += 1
        return total.div_(times).numpy()

    def masked_marginals(self, alignment: Protein, positions: Iterable[int], **limits: Any) -> LogProbabilities:
        """For each position, from 0, with that one masked in the query."""
        return self._predict(_as_alignment(alignment), list(positions), period=None, **limits)

    def masked_loss(self, alignment: Protein, **limits: Any) -> float:
        """The mean cross-entropy of the query's residues. Each is masked once, with every seventh beside it."""
        alignment = _as_alignment(alignment)
        query = alignment.rows[0].tolist()
        logs = self._predict(alignment, range(len(query)), _MASKING_PERIOD, **limits)
        return -float(np.mean([logs[place][token] for place, token in enumerate(query)]))

    def _predict(
        self, alignment: Alignment, positions: Sequence[int], period: int | None, **limits: Any
    ) -> LogProbabilities:
        """Each position is read in the window whose middle is nearest."""
        cut = self.cut(alignment, **limits)
        middles = np.array([(window.start + window.stop - 1) / 2 for window in cut.windows])
        groups: list[dict[int, list[int]]] = [defaultdict(list) for _ in cut.windows]
        for position in dict.fromkeys(positions):
            groups[np.abs(middles - position).argmin()][position % period if period else position].append(position)

        logs: LogProbabilities = {}
        for window, own in zip(cut.windows, groups, strict=True):
            if own:
                places = [[position - window.start for position in group] for group in own.values()]
                by_subset = [self._predict_masked(piece, places) for piece in self._list_pieces(alignment, cut, window)]
                order = (position for group in own.values() for position in group)
                logs.update(zip(order, torch.stack(by_subset).mean(0).cpu().numpy(), strict=True))
        return logs

    def score(self, alignment: Protein, mutants: Sequence[str], offset: int = 0, **limits: Any) -> list[float]:
        """For each mutant, such as `A24G:T50S`, log p(mutant) - log p(wild type), summed over its changes."""
        alignment = _as_alignment(alignment)
        try:
            parsed = [parse_mutant(text, alignment.query, offset) for text in mutants]
        except ValueError as error:
            raise UserError(f"{alignment.name}: {error}.") from None
        logs = self.masked_marginals(alignment, list_positions(parsed), **limits)
        return [score_mutant(mutant, logs) for mutant in parsed]


def list_positions(mutants: Sequence[Mutant]) -> list[int]:
    return sorted({change.place for mutant in mutants for change in mutant})


class ReadsAlignments(ReadsProteins):
    @abstractmethod
    def _embed(self, piece: Piece) -> Tensor:
        """The final states of the query's residues in the window."""

    def embed(self, alignment: Alignment, **limits: Any) -> np.ndarray:
        """The final states of the query's residues, `[L, hidden]`, averaged where windows overlap."""
        cut = self.cut(alignment, **limits)
        pieces = [piece for window in cut.windows for piece in self._list_pieces(alignment, cut, window)]
        places = torch.cat([torch.arange(piece.window.start, piece.window.stop) for piece in pieces])
        states = torch.cat([self._embed(piece).float().cpu() for piece in pieces])
        total = torch.zeros(alignment.rows.shape[1], states.shape[1]).index_add_(0, places, states)
        return (total / places.bincount()[:, None]).numpy()
