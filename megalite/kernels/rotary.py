"""Rotary positions (Su et al. 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megalite.mpu.data import to_device


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # fp32 `[tokens, 1, head size / 2]`
    sin: Tensor

    @classmethod
    def of(cls, positions: Tensor, frequencies: Sequence[float]) -> "Rotation":
        angles = positions[:, None, None] * to_device(torch.tensor(frequencies), positions.device)
        return cls(angles.cos(), angles.sin())

    def apply(self, x: Tensor) -> Tensor:
        """`x` is `[tokens, heads, head size]`. Channel `i` of a head turns with channel `i + head size / 2`."""
        first, second = x.chunk(2, -1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return torch.cat(turned, -1).to(x.dtype)
