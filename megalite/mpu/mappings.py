"""Collectives over the tensor and the context ranks, each paired with its backward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megalite.mpu.grid import Axis, all_gather, get_grid, reduce_scatter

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


def _sum(x: Tensor, axis: Axis | None = None) -> Tensor:
    # A copy, since autograd may have handed the same tensor to another branch.
    return (axis or get_grid().tensor).all_reduce(x.clone(memory_format=torch.contiguous_format))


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


# Sequence parallelism. The tokens are padded at their end, so that each tensor rank holds as many.


def _pad_tokens(x: Tensor) -> Tensor:
    missing = -len(x) % get_grid().tensor.size
    return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if missing else x.contiguous()


def own_tokens(x: Tensor) -> Tensor:
    axis = get_grid().tensor
    return _pad_tokens(x).tensor_split(axis.size)[axis.rank].clone()


def _all_tokens(x: Tensor, total: int) -> Tensor:
    axis = get_grid().tensor
    whole = x.new_empty(axis.size * len(x), *x.shape[1:])
    if total:
        all_gather(whole, x.contiguous(), group=axis.group)
    return whole[:total]


def _summed_tokens(x: Tensor) -> Tensor:
    axis, x = get_grid().tensor, _pad_tokens(x)
    part = x.new_empty(len(x) // axis.size, *x.shape[1:])
    if len(x):
        reduce_scatter(part, x, group=axis.group)
    return part


def scatter_tokens(x: Tensor) -> Tensor:
    """From `[tokens, ...]` that every tensor rank has, to this rank's share."""
    return _paired(x, own_tokens, partial(_all_tokens, total=len(x)))


def gather_tokens(x: Tensor, total: int, partial_use: bool) -> Tensor:
    """The reverse. With `partial_use`, each rank does a part of the work on the result, so their gradients add up."""
    return _paired(x, partial(_all_tokens, total=total), _summed_tokens if partial_use else own_tokens)


def reduce_scatter_tokens(x: Tensor) -> Tensor:
    """This rank's share of the sum of the ranks' partial results."""
    return _paired(x, _summed_tokens, partial(_all_tokens, total=len(x)))


# Context parallelism. Each of its ranks takes an equal share of the loss, so all gradients add up over them.


def sum_over_context(x: Tensor) -> Tensor:
    both_ways = partial(_sum, axis=get_grid().context)
    return _Paired.apply(x, both_ways, both_ways)


def _exchange(x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    axis = get_grid().context
    wire = torch.device("cpu") if axis.group is axis.host else x.device
    result = torch.empty(sum(received), *x.shape[1:], dtype=x.dtype, device=wire)
    dist.all_to_all_single(result, x.to(wire).contiguous(), list(received), list(sent), axis.group)
    return result.to(x.device)


def exchange_over_context(x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """An all-to-all: context rank `i` gets the next `sent[i]` entries of `x`, and gives `received[i]`."""
    return _Paired.apply(
        x, partial(_exchange, sent=sent, received=received), partial(_exchange, sent=received, received=sent)
    )
