"""One class for each sequence."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.data.samples import UNSCORED, Packed
from megalite.formats.examples import LIST_MARK, Example
from megalite.formats.numbers import is_number, without_zero_decimals
from megalite.inference.pictures import draw_confusion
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

_MOST_QUIET_NUMBERS = 20
_MOST_NAMED = 5


class Classes(Task):
    criteria: ClassVar[Mapping[str, str]] = {
        "mcc": "MCC",
        "accuracy": "accuracy",
        "f1": "macro F1",
        "auroc": "AUROC",
        "auprc": "AUPRC",
        "loss": "loss",
    }
    problem_type = "single_label_classification"

    @property
    def criterion(self) -> str:
        if self.select_by in ("auroc", "auprc") and len(self.labels) != 2:
            raise UserError(f"--select-by {self.select_by} needs two classes. Choose another figure.")
        return super().criterion

    def check(self, example: Example) -> Example:
        if len(example.labels) > 1 or example.label.startswith(LIST_MARK):
            raise UserError(f"{example.record.place}: it has several labels. Keep one, or use --task multilabel.")
        if not example.label:
            raise UserError(f"{example.record.place}: it has no label. Add one, or remove it.")
        return example

    def learn(self, train: Sequence[Encoded], source: Source) -> Values:
        """Labels that are written differently are different classes."""
        where = name_file(train)
        sizes = Counter(example.source.label for example in train)
        if len(sizes) < 2 or len(sizes) == len(train) >= 10:
            raise UserError(
                f"{where} has {count(len(sizes), 'different label')} in {count(len(train), 'example')}, which is no "
                "classification. Check --label-column."
            )
        if len(sizes) > _MOST_QUIET_NUMBERS and all(map(is_number, sizes)):
            notice(f"{where}: each of {len(sizes):,} numbers is taken for a class, not for a measurement.")
        for example in [one for one in train if sizes[one.source.label] == 1][:_MOST_NAMED]:
            notice(f"{example.place} is the only example with the label {example.source.label!r}.")
        for alike in _group(sizes, str.casefold):
            notice(f"{where}: the labels {', '.join(alike)} differ only in case, and count as different classes.")
        equal_numbers = _group(sizes, without_zero_decimals)
        for alike in equal_numbers:
            notice(f"{where}: the labels {', '.join(alike)} look like one number, and count as different classes.")
        return {"labels": sorted(sizes if equal_numbers else map(without_zero_decimals, sizes))}

    def find_strata(self, examples: Sequence[Encoded]) -> list[int]:
        ids = {label: index for index, label in enumerate(self.labels)}
        numbers = []
        for example in examples:
            label = example.source.label
            number = ids.get(label, ids.get(without_zero_decimals(label)))
            if number is None:
                raise self._refuse(example, label)
            numbers.append(number)
        return numbers

    def _refuse(self, example: Encoded, label: str) -> UserError:
        return UserError(
            f"{example.place}: the label {label!r} is not among the training set's: {', '.join(self.labels[:20])}. "
            "Correct it, or add such examples to the training set."
        )

    def make_targets(self, examples: Sequence[Encoded], source: Source) -> list[np.ndarray]:
        return list(np.array(self.find_strata(examples), np.int64)[:, None])

    def weigh_classes(self, truth: np.ndarray) -> np.ndarray:
        """Their mean over the targets is 1."""
        sizes = np.bincount(truth[truth != UNSCORED], minlength=len(self.labels))
        return (sizes.sum() / np.count_nonzero(sizes) / sizes.clip(1)).astype(np.float32)

    def add_targets(self, batch: Packed, truth: np.ndarray, weights: np.ndarray | None) -> None:
        batch.tensors["labels"] = torch.from_numpy(truth)
        batch.counts = dict.fromkeys(("loss", "accuracy", "weighted loss"), int(np.sum(truth != UNSCORED)))
        if weights is not None:
            batch.tensors["weights"] = torch.from_numpy(weights[truth])

    def compute_sums(self, logits: Tensor, batch: LabelledBatch) -> Sums:
        labels = batch["labels"]
        losses = F.cross_entropy(logits, labels, ignore_index=UNSCORED, reduction="none")
        hits = (logits.argmax(1) == labels).sum()
        if "weights" in batch.tensors:
            return Sums({"weighted loss": losses @ batch["weights"]}, {"loss": losses.sum(), "accuracy": hits})
        return Sums({"loss": losses.sum()}, {"accuracy": hits}, self.to_outputs(logits).split(list(batch.rows)))

    def to_outputs(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def compute_figures(self, truth: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """For two classes also AUROC and AUPRC, with the second as the positive one."""
        from sklearn import metrics  # it takes a second to import

        truth, outputs = _without_masked(truth, outputs)
        guessed = outputs.argmax(1)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of few examples for a class
            figures = {
                "accuracy": np.mean(guessed == truth),
                "macro F1": metrics.f1_score(truth, guessed, average="macro", zero_division=0),
                "MCC": metrics.matthews_corrcoef(truth, guessed),
            }
        if outputs.shape[1] == 2:
            scores = outputs[:, 1]
            is_defined = 0 < truth.sum() < len(truth) and np.isfinite(scores).all()
            figures["AUROC"] = metrics.roc_auc_score(truth, scores) if is_defined else math.nan
            figures["AUPRC"] = metrics.average_precision_score(truth, scores) if is_defined else math.nan
        return {name: float(value) for name, value in figures.items()}

    def run_baseline(self, train: Labelled, held_out: Labelled) -> tuple[str, np.ndarray]:
        sizes = np.bincount(train.truth[train.truth != UNSCORED], minlength=len(self.labels))
        return "the majority class", np.broadcast_to(sizes / sizes.sum(), (len(held_out.truth), len(sizes)))

    def describe(self, split: str, truth: np.ndarray, outputs: np.ndarray) -> Details:
        from sklearn import metrics

        truth, outputs = _without_masked(truth, outputs)
        guessed = outputs.argmax(1)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            *shares, sizes = metrics.precision_recall_fscore_support(
                truth, guessed, labels=range(len(self.labels)), zero_division=0
            )
            shown = choose_commonest(sizes)
            counts = metrics.confusion_matrix(truth, guessed, labels=shown)
        header = ["label", "residues" if self.by_residue else "examples", "precision", "recall", "F1"]
        rows = zip(self.labels, sizes.astype(int).tolist(), *(column.tolist() for column in shares), strict=True)
        which = f", the commonest {len(shown)} of {len(sizes):,} classes" if len(shown) < len(sizes) else ""
        title = f"{split}: accuracy {np.mean(truth == guessed):.3f}{which}"
        picture = draw_confusion(title, counts, [self.labels[index] for index in shown])
        return Details("classes", [list(header), *map(list, rows)], shown, {"confusion": picture})

    def to_prediction(self, outputs: np.ndarray) -> str:
        return "".join(self.labels[index] for index in outputs.argmax(1))

    @property
    def columns(self) -> list[str]:
        return ["label", *(f"p({label})" for label in self.labels)]

    def to_cells(self, outputs: np.ndarray) -> list[object]:
        return [self.to_prediction(outputs), *(f"{probability:.7g}" for probability in outputs[0])]


def _without_masked(truth: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = truth != UNSCORED
    return (truth, outputs) if counts.all() else (truth[counts], outputs[counts])


def _group(labels: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    """The first few groups of labels that share a key."""
    groups = defaultdict(list)
    for label in sorted(labels):
        groups[key(label)].append(label)
    return [group for group in groups.values() if len(group) > 1][:_MOST_NAMED]
