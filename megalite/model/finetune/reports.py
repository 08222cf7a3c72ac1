"""A classifier's figures: at each evaluation, and class by class at the end."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from megalite.files import csv_text, write_file
from megalite.inference.pictures import draw_confusion
from megalite.messages import UserError, notice, require
from megalite.model.finetune.settings import CRITERIA, ClassifierSettings
from megalite.training.callbacks import Callback, Run
from megalite.training.trainer import Evaluation

_COLUMNS = ("examples", "precision", "recall", "F1")
_MOST_SHOWN = 40  # classes in the picture and on the screen: the commonest


class _Guesses(NamedTuple):
    truth: np.ndarray
    guessed: np.ndarray


def compute_figures(truth: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Macro F1 and MCC and, for two classes, AUROC and AUPRC with the second as the positive one. NaN is undefined."""
    from sklearn import metrics  # it takes a second to import

    guessed = probabilities.argmax(1)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of few examples for a class
        figures = {
            "macro F1": metrics.f1_score(truth, guessed, average="macro", zero_division=0),
            "MCC": metrics.matthews_corrcoef(truth, guessed),
        }
    if probabilities.shape[1] == 2:
        scores = probabilities[:, 1]
        is_defined = 0 < truth.sum() < len(truth) and np.isfinite(scores).all()
        figures["AUROC"] = metrics.roc_auc_score(truth, scores) if is_defined else math.nan
        figures["AUPRC"] = metrics.average_precision_score(truth, scores) if is_defined else math.nan
    return {name: float(value) for name, value in figures.items()}


class ClassifierReports(Callback):
    def on_start(self, run: Run) -> None:
        self.task = run.settings[ClassifierSettings]
        self.guesses: dict[str, _Guesses] = {}
        if run.folder:
            require("matplotlib", "plots")
        if self.task.select_by in ("auroc", "auprc") and len(self.task.labels or []) != 2:
            raise UserError(f"--select-by {self.task.select_by} needs two classes. Choose another figure.")

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        samples = sorted(evaluation.outputs)
        truth = np.array([evaluation.dataset[sample]["label"] for sample in samples])
        probabilities = np.stack([evaluation.outputs[sample] for sample in samples])
        self.guesses[evaluation.split] = _Guesses(truth, probabilities.argmax(1))
        evaluation.metrics |= compute_figures(truth, probabilities)
        if math.isnan(evaluation.metrics.get("AUROC", 0)):
            notice(f"AUROC and AUPRC are undefined on the {evaluation.split} set: they need both classes.")
        if self.task.select_by != "loss":
            evaluation.criterion = -evaluation.metrics[CRITERIA[self.task.select_by]]

    def on_end(self, run: Run) -> None:
        if run.stopping:
            return
        if "valid" in self.guesses and run.datasets.valid is not None:
            with_best_weights = run.trainer.evaluate("valid", run.datasets.valid) if run.weights_iteration else None
            if with_best_weights:
                self.on_evaluation(run, with_best_weights)
            if run.folder and run.state.best and not run.settings.output.skip_train:
                criterion = self.task.select_by
                notice(f"the run's model is that of iteration {run.state.best}, the best by validation {criterion}.")
        for split in ("valid", "test"):
            if run.is_main and split in self.guesses:
                self._report_classes(run, split)

    def _report_classes(self, run: Run, split: str) -> None:
        from sklearn import metrics

        labels = self.task.labels or []
        truth, guessed = self.guesses[split]
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            *shares, sizes = metrics.precision_recall_fscore_support(
                truth, guessed, labels=range(len(labels)), zero_division=0
            )
            shown = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_SHOWN])
            counts = metrics.confusion_matrix(truth, guessed, labels=shown)
        rows = list(zip(labels, sizes.astype(int).tolist(), *(column.tolist() for column in shares), strict=True))
        which = f", the commonest {len(shown)} of {len(labels):,} classes" if len(shown) < len(labels) else ""

        width = max(len(split), *(len(labels[index]) for index in shown))
        lines = [f"{split:<{width}}" + "".join(f"{name:>11}" for name in _COLUMNS) + which]
        for label, size, *figures in (rows[index] for index in shown):
            lines.append(f"{label:<{width}}{size:>11,}" + "".join(f"{figure:>11.3f}" for figure in figures))
        run.log_text(f"{split}/classes", "\n".join(lines))
        if run.folder:
            title = f"{split}: accuracy {np.mean(truth == guessed):.3f}{which}"
            picture = draw_confusion(title, counts, [labels[index] for index in shown])
            write_file(run.folder / f"{split}_classes.csv", csv_text([["label", *_COLUMNS], *rows]))
            write_file(run.folder / f"{split}_confusion.png", picture)
            run.log_picture(f"{split}/confusion", picture)
