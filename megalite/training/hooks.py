"""Where a model's own reports join the one loop. Every rank runs each hook."""

from typing import Any

from megalite.training.monitor import Monitor
from megalite.training.trainer import Evaluation, Trainer


class Hooks:
    keeps_best = False  # the run's result is its best checkpoint by `criterion`, and the test set is scored with that

    def start(self, trainer: Trainer, monitor: Monitor, valid_data: Any) -> None:
        self.config, self.trainer, self.monitor, self.valid_data = trainer.config, trainer, monitor, valid_data

    def after_step(self) -> None:
        pass

    def judge(self, split: str, dataset: Any, evaluation: Evaluation) -> dict[str, float]:
        """More figures for an evaluation's line."""
        return {}

    def criterion(self, scores: dict[str, float], loss: float) -> float:
        """What makes a checkpoint the best, where lower is better."""
        return loss

    def at_end(self, best: int) -> None:
        """`best` is the iteration whose weights the model now has."""
