"""What a layer needs to know of the micro-batch, beside its flat `[tokens, hidden]` input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megalite.mpu import mappings


@dataclass
class Context:
    """A compiled layer must read only its tensors and switches: a list of shapes would compile it for each batch."""

    shapes: Sequence[tuple[int, ...]]  # of each sample
    keys: Tensor | None  # `[tokens]`, for Dropout; None where nothing is dropped
    device: torch.device
    # Under sequence parallelism each tensor rank holds a share of the tokens between the blocks. These two tensors
    # are then as long as all the tokens, and as that share.
    all_tokens: Tensor | None = None
    own_tokens: Tensor | None = None

    def enter(self, x: Tensor) -> Tensor:
        """Into a block whose heads or channels are split over the tensor ranks."""
        if self.all_tokens is not None:
            return mappings.gather_tokens(x, self.all_tokens.shape[0], partial_use=True)
        return mappings.copy_to_tensor_model_parallel_region(x)

    def leave(self, x: Tensor) -> Tensor:
        """Out of such a block: the sum of the ranks' results."""
        if self.own_tokens is not None:
            return mappings.reduce_scatter_tokens(x, self.own_tokens.shape[0])
        return mappings.reduce_from_tensor_model_parallel_region(x)

    def split(self, x: Tensor) -> list[Tensor]:
        """Each sample's part of `x`, in its own shape."""
        parts = x.split([math.prod(shape) for shape in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The reverse of `split`."""
        return torch.cat([part.flatten(0, -2) for part in parts])


def select(keep: Tensor | None, x: Tensor) -> Tensor:
    """The tokens in `keep`, or all of them."""
    return x if keep is None else x.index_select(0, keep)
