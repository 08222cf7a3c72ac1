"""The learning rate."""

import math

from megalite.config import Config


def learning_rate(config: Config, step: int) -> float:
    """The rate of optimizer step `step`, counted from 1."""
    warmup, style = config.lr_warmup_iters, config.lr_decay_style
    if step <= warmup:
        return config.lr * step / warmup
    if style == "constant":
        return config.lr
    if style == "inverse-square-root":
        return max(config.min_lr, config.lr * math.sqrt(max(warmup, 1) / step))
    done = min(1.0, (step - 1 - warmup) / max(1, config.lr_decay_iters - warmup))
    left = 1 - done if style == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.min_lr + left * (config.lr - config.min_lr)
