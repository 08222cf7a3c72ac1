"""One number for each sequence, or several. The head works in standard units, and all else in the user's."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from scipy import sparse, stats
from torch import Tensor

from megalite.data.samples import Packed
from megalite.formats.examples import Example
from megalite.formats.numbers import is_missing, is_number, parse_column, without_zero_decimals
from megalite.inference.pictures import Scatter, draw_scatters
from megalite.messages import UserError, count, notice
from megalite.model.bert.framing import Encoded
from megalite.model.finetune.settings import ClassifierSettings
from megalite.model.finetune.tasks.base import (
    Details,
    Labelled,
    LabelledBatch,
    Source,
    Task,
    choose_commonest,
    name_file,
)
from megalite.specs import Values
from megalite.training.scores import Sums

_MOST_FRACTIONS = 5  # more different fractions than this are a measurement
_FIGURES = ("spearman", "pearson", "rmse")
_MOST_DRAWN = 12


def looks_measured(cells: Sequence[str]) -> bool:
    values = {cell for cell in cells if not is_missing(cell)}
    numbers = [value for value in values if is_number(value)]
    fractions = [number for number in numbers if not re.fullmatch(r"[-+]?\d+", without_zero_decimals(number))]
    are_mostly_unique = len(numbers) >= 10 and len(numbers) > len(cells) / 2
    return len(numbers) >= 0.9 * len(values) and (len(fractions) > _MOST_FRACTIONS or are_mostly_unique)


class Regression(Task):
    criteria: ClassVar[Mapping[str, str]] = {name: name for name in (*_FIGURES, "loss")}
    problem_type = "regression"

    def __init__(self, settings: ClassifierSettings) -> None:
        super().__init__(settings)
        self.means = np.array(settings.target_means or [])
        self.spreads = np.array(settings.target_spreads or [])

    def check(self, example: Example) -> Example:
        for cell in example.labels:
            if not is_number(cell) and not is_missing(cell):
                raise UserError(f"{example.record.place}: {cell!r} is no number. Mend it, or leave the cell empty.")
        return example

    def learn(self, train: Sequence[Encoded], source: Source) -> Values:
        values = self._parse(train, source)
        names = list(source.headers) or [f"target {number}" for number in range(1, values.shape[1] + 1)]
        for name, column in zip(names, values.T, strict=True):
            if len(set(column[~np.isnan(column)])) < 2:
                raise UserError(f"{name_file(train)}: {name} has under two different numbers. Check --label-column.")
        means = np.nanmean(values, 0).tolist()
        return {"labels": names, "target_means": means, "target_spreads": np.nanstd(values, 0).tolist()}

    def _parse(self, examples: Sequence[Encoded], source: Source) -> np.ndarray:
        places = [example.place for example in examples]
        columns = zip(*(example.source.labels for example in examples), strict=True)
        return np.stack([parse_column(one, places, source.delimiter, self.settings.decimal_mark) for one in columns], 1)

    def make_targets(self, examples: Sequence[Encoded], source: Source) -> list[np.ndarray]:
        values = self._parse(examples, source)
        if values.shape[1] != len(self.labels) or (
            len(self.labels) > 1 and list(source.headers or self.labels) != self.labels
        ):
            raise UserError(
                f"the model's targets are {', '.join(self.labels)}. Give those as --label-column, in order."
            )
        missing = int(np.isnan(values).sum())
        if missing:
            notice(f"{missing:,} of {count(values.size, 'value')} are missing, and take no loss.")
        return list(values[:, None])

    def add_targets(self, batch: Packed, truth: np.ndarray, weights: np.ndarray | None) -> None:
        standard = (truth - self.means) / self.spreads
        is_known = ~np.isnan(truth)
        batch.tensors["labels"] = torch.from_numpy(np.nan_to_num(standard)).float()
        batch.tensors["known"] = torch.from_numpy(is_known)
        batch.counts = {"loss": int(is_known.sum())}

    def compute_sums(self, logits: Tensor, batch: LabelledBatch) -> Sums:
        squares = (logits - batch["labels"]).square() * batch["known"]
        return Sums({"loss": squares.sum()}, outputs=logits)

    def to_outputs(self, logits: Tensor) -> Tensor:
        return logits

    def in_own_units(self, outputs: np.ndarray) -> np.ndarray:
        """In float64, since the mean may be far larger than the spread."""
        return outputs.astype(np.float64) * self.spreads + self.means

    def compute_figures(self, truth: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """With several targets, the means over those for which they are defined."""
        by_target = np.ma.masked_invalid([_judge(*pair) for pair in self._pair_up(truth, outputs)])
        return dict(zip(_FIGURES, by_target.mean(0).filled(math.nan).tolist(), strict=True))

    def _pair_up(self, truth: np.ndarray, outputs: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each target, its measured values and their predictions."""
        columns = zip(truth.T, self.in_own_units(outputs).T, strict=True)
        return [(measured[~np.isnan(measured)], predicted[~np.isnan(measured)]) for measured, predicted in columns]

    def run_baseline(self, train: Labelled, held_out: Labelled) -> tuple[str, np.ndarray]:
        from sklearn.linear_model import Ridge  # it takes a second to import

        examples = [*train.examples, *held_out.examples]
        are_aligned = len({example.length for example in examples}) == 1
        features = _count_features(examples, are_aligned)
        standard = (train.truth - self.means) / self.spreads
        predictions = []
        for values in standard.T:
            known = np.flatnonzero(~np.isnan(values))
            model = Ridge(alpha=1.0, tol=1e-6).fit(features[known], values[known])
            predictions.append(model.predict(features[len(standard) :]))
        return f"ridge on {'one-hot residues' if are_aligned else 'composition'}", np.stack(predictions, 1)

    def describe(self, split: str, truth: np.ndarray, outputs: np.ndarray) -> Details:
        table: list[list[object]] = [["target", "examples", *_FIGURES]]
        scatters = []
        for name, (measured, predicted) in zip(self.labels, self._pair_up(truth, outputs), strict=True):
            spearman, pearson, rmse = _judge(measured, predicted)
            table.append([name, len(measured), spearman, pearson, rmse])
            scatters.append(Scatter(f"{split}, {name}: Spearman {spearman:.3f}", measured, predicted))
        shown = choose_commonest(np.sum(~np.isnan(truth), 0), _MOST_DRAWN)
        return Details("targets", table, shown, {"predictions": draw_scatters([scatters[index] for index in shown])})

    def to_prediction(self, outputs: np.ndarray) -> float | np.ndarray:
        (values,) = self.in_own_units(outputs)
        return float(values[0]) if len(values) == 1 else values

    @property
    def columns(self) -> list[str]:
        return ["prediction"] if len(self.labels) == 1 else [f"prediction({label})" for label in self.labels]

    def to_cells(self, outputs: np.ndarray) -> list[object]:
        return [f"{value:.10g}" for value in self.in_own_units(outputs)[0]]


def _judge(measured: np.ndarray, predicted: np.ndarray) -> tuple[float, float, float]:
    if not len(measured):
        return math.nan, math.nan, math.nan
    rmse = float(np.sqrt(np.mean((measured - predicted) ** 2)))
    if not (np.ptp(measured) > 0 and np.ptp(predicted) > 0):
        return math.nan, math.nan, rmse
    return float(stats.spearmanr(measured, predicted).statistic), float(np.corrcoef(measured, predicted)[0, 1]), rmse


def _count_features(examples: Sequence[Encoded], by_position: bool) -> sparse.csr_matrix:
    """Each token at each position, or else each token's percentage of its sequence."""
    tokens = np.concatenate([example.framed.tokens[1:-1] for example in examples])
    lengths = np.array([example.length for example in examples])
    owners = np.arange(len(examples)).repeat(lengths)
    if by_position:
        tokens = tokens * lengths[0] + np.arange(len(tokens)) % lengths[0]
    values = np.ones(len(tokens)) if by_position else 100 / lengths[owners]
    return sparse.csr_matrix((values, (owners, np.unique(tokens, return_inverse=True)[1])))
