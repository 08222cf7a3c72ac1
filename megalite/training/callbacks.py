"""The one interface through which logging, checkpoints, reports and users' own code join the loop."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from megalite.config import Settings
from megalite.data.loader import Dataset, MicroBatch, count_items
from megalite.data.splits import Splits
from megalite.metrics import Line
from megalite.training.state import TrainState
from megalite.training.trainer import Evaluation, Step, Trainer


class Callback:
    """Override what you need. Every rank calls every method; `run.is_main` is true on one of them."""

    def on_start(self, run: "Run") -> None:
        """The model is built and any checkpoint is loaded."""

    def on_step(self, run: "Run", step: Step) -> None:
        """A step's figures have arrived. They come one step late, so the weights may be those of the next."""

    def on_evaluation(self, run: "Run", evaluation: Evaluation) -> None:
        """A pass over the validation or test set is done. What is added to its `metrics` is logged too."""

    def on_save(self, run: "Run", path: Path) -> None:
        """A checkpoint is complete on the disk."""

    def on_end(self, run: "Run") -> None:
        """The run is complete, or has stopped early (`run.stopping`). The model has the weights of its result."""

    def pauses_at(self, run: "Run", iteration: int) -> bool:
        """Whether this callback needs an `on_pause` after that step. All ranks must answer alike."""
        return False

    def on_pause(self, run: "Run") -> None:
        """No step is under way, and any validation is done. This also comes once when training ends (`run.ending`)."""

    def around_forward(self, dataset: Dataset, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        return nullcontext()

    def on_line(self, run: "Run", line: Line) -> None:
        """For loggers: a line of metrics, with its `iteration` and `split`."""

    def on_text(self, run: "Run", tag: str, text: str) -> None:
        """For loggers."""

    def on_picture(self, run: "Run", tag: str, png: bytes) -> None:
        """For loggers. Pictures come on the main rank alone."""

    def close(self) -> None:
        """The last call, also after an error."""


@dataclass
class Run:
    """What callbacks see."""

    trainer: Trainer
    chosen: Settings  # the settings as they were before the data decided any
    datasets: Splits
    state: TrainState
    folder: Path | None  # where its results go
    is_main: bool
    callbacks: Sequence[Callback] = ()
    stopping: bool = False  # it will stop early, to be resumed. All ranks have agreed on that.
    stopped_by: str | None = None  # once it has
    ending: bool = False  # no more steps will come
    is_asked_to_stop: bool = False  # by a callback on this rank
    weights_iteration: int | None = None  # once the best checkpoint's weights are back in the model, its iteration
    lines: list[Line] = field(default_factory=list)  # that this start has logged

    @property
    def settings(self) -> Settings:
        return self.trainer.settings

    @property
    def has_steps_left(self) -> bool:
        return not self.settings.output.skip_train and self.state.iteration < self.settings.length.train_iters

    @property
    def epoch_size(self) -> int | None:
        """In samples, for a run that counts epochs."""
        return count_items(self.datasets.train) if self.settings.length.epochs else None

    def stop(self) -> None:
        """Save the run and end it early. One rank's call is enough; a step or two may still come."""
        self.is_asked_to_stop = True

    def is_due(self, interval: int) -> bool:
        """At each multiple of `interval`, and under --epochs at the end of each."""
        ends_epoch = self.epoch_size is not None and self.state.samples % self.epoch_size == 0
        return ends_epoch or self.state.iteration % interval == 0

    def log(self, iteration: int, split: str, metrics: dict[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self.lines.append({"iteration": iteration, "split": split, **finite})
        for callback in self.callbacks:
            callback.on_line(self, self.lines[-1])

    def log_text(self, tag: str, text: str) -> None:
        for callback in self.callbacks:
            callback.on_text(self, tag, text)

    def log_picture(self, tag: str, png: bytes) -> None:
        for callback in self.callbacks:
            callback.on_picture(self, tag, png)
