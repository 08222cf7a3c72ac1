"""The learning rate."""

import math
from dataclasses import dataclass

from megalite.config.groups import OptimizerSettings


@dataclass
class Schedule:
    """What the rate depends on beside the settings and the step. Checkpoints keep it."""

    replicas: int = 1  # at the run's first start
    decay: float = 1.0  # what plateaus have left of the rate
    best_loss: float | None = None
    stalls: int = 0  # validations since the best, or since the rate last fell

    def rate(self, settings: OptimizerSettings, step: int) -> float:
        """That of optimizer step `step`, counted from 1."""
        peak = settings.lr * self.replicas if settings.scale_lr_by_world_size else settings.lr
        warm_up = settings.lr_warmup_iters
        if step <= warm_up:
            return peak * step / warm_up

        style = settings.lr_decay_style
        if style == "constant":
            return peak
        if style == "plateau":
            return max(settings.min_lr, peak * self.decay)
        if style == "inverse-square-root":
            held_until = max(warm_up, settings.lr_hold_iters, 1)
            return max(settings.min_lr, peak * math.sqrt(min(1, held_until / step)))
        done = min(1.0, (step - 1 - warm_up) / max(1, settings.lr_decay_iters - warm_up))
        left = 1 - done if style == "linear" else (1 + math.cos(math.pi * done)) / 2
        return settings.min_lr + left * (peak - settings.min_lr)

    def observe(self, settings: OptimizerSettings, valid_loss: float) -> None:
        if self.best_loss is None or valid_loss < self.best_loss:
            self.best_loss = valid_loss
            self.stalls = 0
        elif settings.lr_decay_style == "plateau":
            self.stalls += 1
            if self.stalls >= settings.lr_plateau_patience:
                self.decay *= settings.lr_plateau_factor
                self.stalls = 0
