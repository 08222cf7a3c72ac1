"""Moving tokens to other places. The backward pass is a gather too, where `index_select`'s would add atomically."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megalite.mpu.data import to_device
from megalite.mpu.saved import Saved

NOWHERE = -1


@dataclass(frozen=True)
class Reordering:
    """Each token goes to one place at most. A place that no token goes to holds zeros."""

    sources: Tensor  # for each place, its token, or 0 if it is empty
    is_empty: Tensor
    places: Tensor  # for each token, its place, or 0 if it is left out
    is_left_out: Tensor

    @classmethod
    def of(cls, sources: np.ndarray, tokens: int, device: torch.device) -> "Reordering":
        """`sources` has NOWHERE for an empty place."""
        places = np.full(tokens, NOWHERE)
        filled = np.flatnonzero(sources != NOWHERE)
        places[sources[filled]] = filled
        arrays = np.maximum(sources, 0), sources == NOWHERE, np.maximum(places, 0), places == NOWHERE
        return cls(*(to_device(array, device) for array in arrays))

    def apply(self, x: Tensor) -> Tensor:
        """From `[tokens, ...]` to `[places, ...]`."""
        return _Gather.apply(x, self.sources, self.is_empty, self.places, self.is_left_out)

    def undo(self, x: Tensor) -> Tensor:
        return _Gather.apply(x, self.places, self.is_left_out, self.sources, self.is_empty)


def _gather(x: Tensor, index: Tensor, is_zero: Tensor) -> Tensor:
    if x.shape[0] == 0:
        return x.new_zeros(index.shape[0], *x.shape[1:])
    return x.index_select(0, index).masked_fill_(is_zero.view(-1, *[1] * (x.ndim - 1)), 0)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor, index: Tensor, is_zero: Tensor, inverse: Tensor, unused: Tensor) -> Tensor:
        saved.save_for_backward(inverse, unused)
        return _gather(x, index, is_zero)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gather(grad, *saved.saved_tensors), None, None, None, None
