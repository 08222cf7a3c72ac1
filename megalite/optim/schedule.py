"""The learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from megalite.config.groups import OptimizerSettings

# The share of the way from the least rate to the peak that is left, by the share of the decay that is done.
_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


@dataclass
class Schedule:
    """What the rate depends on beside the settings and the step. Checkpoints keep it."""

    replicas: int = 1  # at the run's first start
    decay: float = 1.0  # what plateaus have left of the rate
    best_loss: float | None = None
    stalls: int = 0  # validations since the best, or since the rate last fell

    def rate(self, settings: OptimizerSettings, step: int, clock: Callable[[int], int] = int) -> float:
        """That of optimizer step `step`, counted from 1. Where batches grow, `clock` turns steps into samples."""
        peak = settings.lr * self.replicas if settings.scale_lr_by_world_size else settings.lr
        warm_up = settings.lr_warmup_iters
        if step <= warm_up:
            return peak * clock(step) / clock(warm_up)

        style = settings.lr_decay_style
        if style == "constant":
            return peak
        if style == "plateau":
            return max(settings.min_lr, peak * self.decay)
        if style == "inverse-square-root":
            held_until = max(warm_up, settings.lr_hold_iters, 1)
            return max(settings.min_lr, peak * math.sqrt(min(1, clock(held_until) / clock(step))))

        start = clock(max(warm_up, settings.last_stable_step or 0))
        done = (clock(step - 1) - start) / max(1, clock(settings.lr_decay_iters) - start)
        curve = _CURVES[settings.lr_wsd_decay_style if style == "WSD" else style]
        return settings.min_lr + curve(min(1.0, max(0.0, done))) * (peak - settings.min_lr)

    def observe(self, settings: OptimizerSettings, valid_loss: float) -> None:
        if self.best_loss is None or valid_loss < self.best_loss:
            self.best_loss = valid_loss
            self.stalls = 0
        elif settings.lr_decay_style == "plateau":
            self.stalls += 1
            if self.stalls >= settings.lr_plateau_patience:
                self.decay *= settings.lr_plateau_factor
                self.stalls = 0
