"""The kinds of label. Each is a `Task`, which has all that differs: targets, loss, figures, baseline and report."""

from collections.abc import Sequence

from megalite.formats.examples import LIST_MARK, Example
from megalite.formats.numbers import is_missing
from megalite.messages import notice
from megalite.model.finetune.settings import ClassifierSettings
from megalite.model.finetune.tasks.base import Task
from megalite.model.finetune.tasks.classes import Classes
from megalite.model.finetune.tasks.multilabel import TRUTHS, MultiLabel
from megalite.model.finetune.tasks.regression import Regression, looks_measured
from megalite.model.finetune.tasks.residues import ResidueClasses, looks_per_residue

_TASKS: dict[str, type[Task]] = {
    "class": Classes,
    "regression": Regression,
    "multilabel": MultiLabel,
    "token": ResidueClasses,
}


def make_task(settings: ClassifierSettings) -> Task:
    return _TASKS[settings.task or "class"](settings)


def choose_task(examples: Sequence[Example], settings: ClassifierSettings) -> str:
    if settings.task:
        return settings.task
    name, reason = _guess(examples, settings)
    notice(f"the task is {name}, since {reason}. --task names another.")
    return name


def _guess(examples: Sequence[Example], settings: ClassifierSettings) -> tuple[str, str]:
    cells = [cell for example in examples for cell in example.labels]
    if settings.label_file or settings.mask_file or looks_per_residue(examples):
        return "token", "the labels are as long as the sequences"
    if settings.label_separator or any(cell.startswith(LIST_MARK) for cell in cells):
        return "multilabel", "a label is a list"
    if len(cells) > len(examples):
        if all(cell.lower() in TRUTHS or is_missing(cell) for cell in cells):
            return "multilabel", "the label columns hold 0 and 1"
        return "regression", "there are several label columns, which hold more than 0 and 1"
    if looks_measured(cells):
        return "regression", "the labels are many different numbers"
    return "class", "the labels are names, or a few numbers"
