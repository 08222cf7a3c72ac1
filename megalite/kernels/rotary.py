"""Rotary positions (Su et al. 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megalite.mpu.data import to_device


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # fp32 `[tokens, 1, head size]`
    sin: Tensor  # negative in the first half

    @classmethod
    def of(cls, positions: Tensor, frequencies: Sequence[float]) -> "Rotation":
        angles = positions[:, None, None] * to_device(torch.tensor(frequencies), positions.device)
        cos = angles.cos()
        sin = angles.sin()
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def apply(self, x: Tensor) -> Tensor:
        """`x` is `[tokens, heads, head size]`. Channel `i` of a head turns with channel `i + head size / 2`."""
        partners = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return torch.addcmul(x * self.cos, partners, self.sin).to(x.dtype)
