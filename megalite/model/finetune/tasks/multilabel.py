"""Any number of labels for each sequence: columns of 0 and 1, or a list in one cell."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.data.samples import Packed
from megalite.formats.examples import LIST_MARK, Example
from megalite.formats.numbers import is_missing
from megalite.messages import UserError, count, notice
from megalite.model.bert.framing import Encoded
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

TRUTHS = dict.fromkeys(("0", "0.0", "0,0", "false", "no"), 0.0) | dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), 1.0)
_THRESHOLDS = np.arange(1, 101) / 100


def compute_f_max(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """CAFA's: the best F over thresholds, of precision and recall that are means over the proteins.

    Precision counts the proteins that get a label at the threshold, and recall those that have one.
    """
    is_true = truth == 1
    has_labels = is_true.any(1)
    if not has_labels.any():
        return math.nan
    probabilities = np.where(np.isnan(truth), 0, probabilities)
    best = 0.0
    for threshold in _THRESHOLDS:
        is_given = probabilities >= threshold
        given = is_given.sum(1)
        hits = (is_given & is_true).sum(1)
        if hits.any():
            precision = np.mean(hits[given > 0] / given[given > 0])
            recall = np.mean(hits[has_labels] / is_true.sum(1)[has_labels])
            best = max(best, 2 * precision * recall / (precision + recall))
    return float(best)


class MultiLabel(Task):
    criteria: ClassVar[Mapping[str, str]] = {"auprc": "average precision", "fmax": "F-max", "loss": "loss"}
    problem_type = "multi_label_classification"

    def _has_list(self, example: Example) -> bool:
        return len(example.labels) == 1

    def _list_labels(self, example: Example) -> set[str]:
        separator = LIST_MARK if example.label.startswith(LIST_MARK) else self.settings.label_separator
        parts = example.label.split(separator) if separator else [example.label]
        return {part.strip() for part in parts} - {""}

    def check(self, example: Example) -> Example:
        place = example.record.place
        if self._has_list(example):
            if not (self.settings.label_separator or example.label.startswith(LIST_MARK) or not example.label):
                raise UserError(
                    f"{place}: multilabel needs several --label-column, or a --label-separator. Add either."
                )
            return example
        for cell in example.labels:
            if cell.lower() not in TRUTHS and not is_missing(cell):
                raise UserError(f"{place}: {cell!r} is neither 0 nor 1. Mend it, or leave the cell empty.")
        return example

    def learn(self, train: Sequence[Encoded], source: Source) -> Values:
        if train and not self._has_list(train[0].source):
            numbers = range(1, len(train[0].source.labels) + 1)
            return {"labels": list(source.headers) or [f"label {number}" for number in numbers]}
        labels = sorted({label for example in train for label in self._list_labels(example.source)})
        if not labels:
            raise UserError(f"{name_file(train)} has no label. Check --label-column.")
        return {"labels": labels}

    def make_targets(self, examples: Sequence[Encoded], source: Source) -> list[np.ndarray]:
        ids = {label: index for index, label in enumerate(self.labels)}
        targets = np.zeros((len(examples), 1, len(ids)), np.float32)
        unknown = set()
        for (row,), example in zip(targets, examples, strict=True):
            if self._has_list(example.source):
                labels = self._list_labels(example.source)
                unknown |= labels - ids.keys()
                row[[ids[label] for label in labels & ids.keys()]] = 1
            elif len(example.source.labels) == len(ids) and list(source.headers or self.labels) == self.labels:
                row[:] = [TRUTHS.get(cell.lower(), math.nan) for cell in example.source.labels]
            else:
                raise UserError(
                    f"the model's labels are {', '.join(self.labels)}. Give those as --label-column, in order."
                )
        if unknown:
            notice(
                f"no figure counts {count(len(unknown), 'label')} that the training set lacks, such as {min(unknown)}."
            )
        return list(targets)

    def add_targets(self, batch: Packed, truth: np.ndarray, weights: np.ndarray | None) -> None:
        is_known = ~np.isnan(truth)
        batch.tensors["labels"] = torch.from_numpy(np.nan_to_num(truth))
        batch.tensors["known"] = torch.from_numpy(is_known)
        batch.counts = {"loss": int(is_known.sum())}

    def compute_sums(self, logits: Tensor, batch: LabelledBatch) -> Sums:
        losses = F.binary_cross_entropy_with_logits(logits, batch["labels"], reduction="none") * batch["known"]
        return Sums({"loss": losses.sum()}, outputs=self.to_outputs(logits))

    def to_outputs(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def compute_figures(self, truth: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """Average precision is the mean over the labels that some example has."""
        precisions = [one for one in _average_precisions(truth, outputs) if not math.isnan(one)]
        mean = float(np.mean(precisions)) if precisions else math.nan
        return {"average precision": mean, "F-max": compute_f_max(truth, outputs)}

    def run_baseline(self, train: Labelled, held_out: Labelled) -> tuple[str, np.ndarray]:
        shares = np.nansum(train.truth, 0) / np.sum(~np.isnan(train.truth), 0).clip(1)
        return "each label's frequency", np.broadcast_to(shares, held_out.truth.shape)

    def describe(self, split: str, truth: np.ndarray, outputs: np.ndarray) -> Details:
        sizes = np.sum(truth == 1, 0)
        rows = zip(self.labels, sizes.tolist(), _average_precisions(truth, outputs), strict=True)
        return Details(
            "labels", [["label", "examples", "average precision"], *map(list, rows)], choose_commonest(sizes), {}
        )

    def to_prediction(self, outputs: np.ndarray) -> list[str]:
        return [label for label, probability in zip(self.labels, outputs[0], strict=True) if probability >= 0.5]

    @property
    def columns(self) -> list[str]:
        return ["label", *(f"p({label})" for label in self.labels)]

    def to_cells(self, outputs: np.ndarray) -> list[object]:
        labels = (self.settings.label_separator or ";").join(self.to_prediction(outputs))
        return [labels, *(f"{probability:.7g}" for probability in outputs[0])]


def _average_precisions(truth: np.ndarray, outputs: np.ndarray) -> list[float]:
    from sklearn.metrics import average_precision_score  # it takes a second to import

    precisions = []
    for labels, scores in zip(truth.T, outputs.T, strict=True):
        known = ~np.isnan(labels)
        is_defined = np.any(labels == 1) and np.isfinite(scores).all()
        precisions.append(float(average_precision_score(labels[known], scores[known])) if is_defined else math.nan)
    return precisions
