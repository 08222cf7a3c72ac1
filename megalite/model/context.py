"""What a layer needs to know of the micro-batch, beside its flat `[tokens, hidden]` input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megalite.kernels.sequences import Ragged
from megalite.mpu import mappings


@dataclass
class Context:
    shapes: Sequence[tuple[int, ...]]  # of each sample
    keys: Tensor | None  # `[tokens]`, for Dropout; None where nothing is dropped
    device: torch.device
    scattered: bool = False  # between the blocks, each tensor rank holds a share of the tokens
    depths: Sequence[int] | None = None  # each alignment's rows, where `shapes` has only this context rank's
    cache: dict[Any, Any] = field(default_factory=dict)  # what the layers share, or keep while they decode
    position: int | None = None  # of the one token that is being decoded

    @cached_property
    def ragged(self) -> Ragged:
        return Ragged(list(map(math.prod, self.shapes)), self.device)

    def enter(self, x: Tensor) -> Tensor:
        """Into a block whose heads or channels are split over the tensor ranks."""
        if self.scattered:
            return mappings.gather_tokens(x, self.ragged.starts[-1], partial_use=True)
        return mappings.copy_to_tensor_model_parallel_region(x)

    def leave(self, x: Tensor) -> Tensor:
        """Out of such a block: the sum of the ranks' results."""
        if self.scattered:
            return mappings.reduce_scatter_tokens(x)
        return mappings.reduce_from_tensor_model_parallel_region(x)

    def split(self, x: Tensor) -> list[Tensor]:
        """Each sample's part of `x`, in its own shape."""
        parts = x.split(self.ragged.lengths) if len(self.shapes) > 1 else [x]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The reverse of `split`."""
        flat = [part.flatten(0, -2) for part in parts]
        return torch.cat(flat) if len(flat) > 1 else flat[0]
