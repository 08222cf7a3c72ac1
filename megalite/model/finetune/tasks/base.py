"""What every task offers.

An example's targets are rows: one for the sequence, or one for each residue. The head gives a row of logits for each.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from megalite.data.samples import Packed
from megalite.formats.examples import Example
from megalite.messages import UserError
from megalite.model.bert.framing import Encoded
from megalite.model.finetune.settings import ClassifierSettings
from megalite.specs import Values
from megalite.training.scores import Sums

Table = list[list[object]]  # with a header


class Source(NamedTuple):
    """What reading the files found out about their labels."""

    headers: Sequence[str]
    delimiter: str | None


class Labelled(NamedTuple):
    examples: Sequence[Encoded]
    truth: np.ndarray  # their targets, end to end


class Details(NamedTuple):
    """A split's results, by class, label or target."""

    name: str  # of the file
    table: Table
    shown: Sequence[int]  # the rows below the header that go on the screen
    pictures: Mapping[str, bytes]


@dataclass
class LabelledBatch(Packed):
    rows: Sequence[int] = ()  # of each sample's targets


class Task(ABC):
    criteria: ClassVar[Mapping[str, str]]  # the metric of each choice of --select-by. The first is the default.
    problem_type: ClassVar[str]  # in Hugging Face's words
    by_residue: ClassVar[bool] = False

    def __init__(self, settings: ClassifierSettings) -> None:
        self.settings = settings
        self.labels = settings.labels or []

    @property
    def select_by(self) -> str:
        return self.settings.select_by or next(iter(self.criteria))

    @property
    def criterion(self) -> str:
        if self.select_by not in self.criteria:
            raise UserError(
                f"--select-by {self.select_by} is no figure of --task {self.settings.task}. Choose one of "
                f"{', '.join(self.criteria)}."
            )
        return self.criteria[self.select_by]

    # From the files to the targets.

    def check(self, example: Example) -> Example:
        """Raise what is wrong with its label, if `--skip-bad` may leave it out."""
        return example

    @abstractmethod
    def learn(self, train: Sequence[Encoded], source: Source) -> Values:
        """The settings that the training set decides."""

    @abstractmethod
    def make_targets(self, examples: Sequence[Encoded], source: Source) -> list[np.ndarray]: ...

    def find_strata(self, examples: Sequence[Encoded]) -> list[int]:
        """The groups that a split divides alike."""
        return [0] * len(examples)

    def weigh_classes(self, truth: np.ndarray) -> np.ndarray:
        raise UserError(f"--class-weights is for classes, and the task is {self.settings.task}. Drop the flag.")

    # Training.

    @abstractmethod
    def add_targets(self, batch: Packed, truth: np.ndarray, weights: np.ndarray | None) -> None:
        """Its `labels` and its counts."""

    @abstractmethod
    def compute_sums(self, logits: Tensor, batch: LabelledBatch) -> Sums: ...

    @abstractmethod
    def to_outputs(self, logits: Tensor) -> Tensor:
        """Probabilities, or for regression the standard values."""

    # Judging.

    @abstractmethod
    def compute_figures(self, truth: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """NaN is undefined."""

    @abstractmethod
    def run_baseline(self, train: Labelled, held_out: Labelled) -> tuple[str, np.ndarray]:
        """A simple model's name, and its outputs."""

    @abstractmethod
    def describe(self, split: str, truth: np.ndarray, outputs: np.ndarray) -> Details: ...

    # Predicting.

    @abstractmethod
    def to_prediction(self, outputs: np.ndarray) -> object:
        """What one example's outputs come to."""

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """Of `megalite predict`'s table."""

    @abstractmethod
    def to_cells(self, outputs: np.ndarray) -> list[object]: ...


def name_file(examples: Sequence[Encoded]) -> str:
    return (examples[0].place.rpartition(", ")[0] if examples else "") or "the training set"


def choose_commonest(sizes: np.ndarray, most: int = 40) -> list[int]:
    """Those that a screen or a picture has room for, in their own order."""
    return np.sort(np.argsort(-sizes, kind="stable")[:most]).tolist()
