"""The learning rate."""

import math
from dataclasses import dataclass

from megalite.config import Config


@dataclass
class Schedule:
    """What the rate depends on beside the flags and the step. Checkpoints keep it."""

    replicas: int = 1  # at the run's first start
    decay: float = 1.0  # what plateaus have left of the rate
    best_loss: float | None = None
    stalls: int = 0  # validations since the best, or since the rate last fell

    def rate(self, config: Config, step: int) -> float:
        """That of optimizer step `step`, counted from 1."""
        peak = config.lr * (self.replicas if config.scale_lr_by_world_size else 1)
        warmup, style = config.lr_warmup_iters, config.lr_decay_style
        if step <= warmup:
            return peak * step / warmup
        if style in ("constant", "plateau"):
            return max(config.min_lr, peak * (self.decay if style == "plateau" else 1))
        if style == "inverse-square-root":
            return max(config.min_lr, peak * math.sqrt(min(1, max(warmup, config.lr_hold_iters, 1) / step)))
        done = min(1.0, (step - 1 - warmup) / max(1, config.lr_decay_iters - warmup))
        left = 1 - done if style == "linear" else (1 + math.cos(math.pi * done)) / 2
        return config.min_lr + left * (peak - config.min_lr)

    def observe(self, config: Config, valid_loss: float) -> None:
        if self.best_loss is None or valid_loss < self.best_loss:
            self.best_loss, self.stalls = valid_loss, 0
        elif config.lr_decay_style == "plateau":
            self.stalls += 1
            if self.stalls >= config.lr_plateau_patience:
                self.decay, self.stalls = self.decay * config.lr_plateau_factor, 0
