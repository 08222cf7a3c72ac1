"""What a run changes as it goes."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from megalite.checkpoint.state import SavedState


@dataclass
class TrainState:
    """Every rank has the same."""

    iteration: int = 0  # steps that have been started
    samples: int = 0  # drawn so far: the whole state of the data
    window: dict[str, float] = field(default_factory=dict)  # totals since the last line of metrics
    epoch: dict[str, float] = field(default_factory=dict)  # and since the epoch began
    bad_steps: int = 0  # non-finite steps in a row
    validated: int | None = None  # the last iteration that was validated
    criterion: float | None = None  # its result, where lower is better
    best: int | None = None  # the same two for the best so far
    best_criterion: float | None = None

    @classmethod
    def of(cls, saved: SavedState) -> "TrainState":
        progress = dict(saved["progress"])
        return cls(iteration=saved["iteration"], bad_steps=progress.pop("faults"), **progress)

    def as_progress(self) -> dict[str, Any]:
        """In the checkpoint's names."""
        progress = dataclasses.asdict(self)
        del progress["iteration"]
        progress["faults"] = progress.pop("bad_steps")
        return progress

    def note_validation(self, criterion: float | None) -> None:
        self.validated = self.iteration
        self.criterion = criterion
        if criterion is not None and (self.best_criterion is None or criterion < self.best_criterion):
            self.best = self.iteration
            self.best_criterion = criterion
