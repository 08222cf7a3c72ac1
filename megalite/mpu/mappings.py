"""Collectives over the tensor ranks, each paired with its backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megalite.mpu.grid import get_grid

Map = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Map, backward: Map) -> Tensor:
        ctx.backward_map = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_map(grad), None, None


def _paired(x: Tensor, forward: Map, backward: Map) -> Tensor:
    return x if get_grid().tensor.size == 1 else _Paired.apply(x, forward, backward)


def _same(x: Tensor) -> Tensor:
    return x.view_as(x)


def _sum(x: Tensor) -> Tensor:
    # A copy, since autograd may have handed the same tensor to another branch.
    return get_grid().tensor.all_reduce(x.clone(memory_format=torch.contiguous_format))


def _split(x: Tensor) -> Tensor:
    mine = get_grid().tensor.share(x.shape[-1])
    return x[..., mine.start : mine.stop].contiguous()


def _gather(x: Tensor, width: int) -> Tensor:
    axis = get_grid().tensor
    widths = [len(axis.share(width, rank)) for rank in range(axis.size)]
    x = F.pad(x, (0, widths[0] - x.shape[-1])).contiguous()
    parts = [torch.empty_like(x) for _ in widths]
    dist.all_gather(parts, x, axis.group)
    return torch.cat([part[..., :size] for part, size in zip(parts, widths, strict=True)], -1)


def copy_to_tensor_model_parallel_region(x: Tensor) -> Tensor:
    """Every rank uses `x` for its own part of the work, so its gradient is the sum of theirs."""
    return _paired(x, _same, _sum)


def reduce_from_tensor_model_parallel_region(x: Tensor) -> Tensor:
    """The sum of the ranks' partial results."""
    return _paired(x, _sum, _same)


def scatter_to_tensor_model_parallel_region(x: Tensor) -> Tensor:
    """This rank's share of the last dimension."""
    return _paired(x, _split, partial(_gather, width=x.shape[-1]))


def gather_from_tensor_model_parallel_region(x: Tensor, width: int | None = None) -> Tensor:
    """The ranks' shares of the last dimension, joined. Give the whole `width` if the shares are uneven."""
    return _paired(x, partial(_gather, width=width or x.shape[-1] * get_grid().tensor.size), _split)
