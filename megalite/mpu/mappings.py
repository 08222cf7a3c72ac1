"""Collectives over the tensor and the context ranks, each paired with its backward. All can be compiled."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from megalite.mpu.grid import all_gather, get_grid, reduce_scatter
from megalite.mpu.opaque import opaque
from megalite.mpu.saved import Saved


@opaque(lambda x, axis: None, mutates=("x",))
def _all_reduce(x: Tensor, axis: str) -> None:
    getattr(get_grid(), axis).all_reduce(x)


def _sum_over(x: Tensor, axis: str) -> Tensor:
    # A copy, since autograd may have handed the same tensor to another branch. The compiler drops it where it can.
    total = x.clone(memory_format=torch.contiguous_format)
    _all_reduce(total, axis)
    return total


def _is_alone() -> bool:
    return get_grid().tensor.size == 1


# Tensor parallelism.


def _split_channels(x: Tensor) -> Tensor:
    mine = get_grid().tensor.share(x.shape[-1])
    return x[..., mine.start : mine.stop].contiguous()


def _gather_channels(x: Tensor, width: int) -> Tensor:
    axis = get_grid().tensor
    widths = [len(axis.share(width, rank)) for rank in range(axis.size)]
    x = F.pad(x, (0, widths[0] - x.shape[-1])).contiguous()
    parts = [torch.empty_like(x) for _ in widths]
    dist.all_gather(parts, x, axis.group)
    return torch.cat([part[..., :size] for part, size in zip(parts, widths, strict=True)], -1)


class _Copy(Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> Tensor:
        return _sum_over(grad, "tensor")


class _Reduce(Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor) -> Tensor:
        return _sum_over(x, "tensor")

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> Tensor:
        return grad


class _ScatterChannels(Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor) -> Tensor:
        saved.width = x.shape[-1]
        return _split_channels(x)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> Tensor:
        return _gather_channels(grad, saved.width)


class _GatherChannels(Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor, width: int) -> Tensor:
        return _gather_channels(x, width)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor, None]:
        return _split_channels(grad), None


def copy_to_tensor_model_parallel_region(x: Tensor) -> Tensor:
    """Every rank uses `x` for its own part of the work, so its gradient is the sum of theirs."""
    return x if _is_alone() else _Copy.apply(x)


def reduce_from_tensor_model_parallel_region(x: Tensor) -> Tensor:
    """The sum of the ranks' partial results."""
    return x if _is_alone() else _Reduce.apply(x)


def scatter_to_tensor_model_parallel_region(x: Tensor) -> Tensor:
    """This rank's share of the last dimension."""
    return x if _is_alone() else _ScatterChannels.apply(x)


def gather_from_tensor_model_parallel_region(x: Tensor, width: int | None = None) -> Tensor:
    """The ranks' shares of the last dimension, joined. Give the whole `width` if the shares are uneven."""
    return x if _is_alone() else _GatherChannels.apply(x, width or x.shape[-1] * get_grid().tensor.size)


# Sequence parallelism. The tokens are padded at their end, so that each tensor rank holds as many.


def _pad_tokens(x: Tensor) -> Tensor:
    missing = -len(x) % get_grid().tensor.size
    return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if missing else x.contiguous()


def own_tokens(x: Tensor) -> Tensor:
    axis = get_grid().tensor
    return _pad_tokens(x).tensor_split(axis.size)[axis.rank].clone()


def _empty_tokens(x: Tensor, count: int) -> Tensor:
    return x.new_empty(count, *x.shape[1:])


@opaque(_empty_tokens)
def _all_gather_tokens(x: Tensor, total: int) -> Tensor:
    axis = get_grid().tensor
    whole = _empty_tokens(x, axis.size * len(x))
    if total:
        all_gather(whole, x.contiguous(), group=axis.group)
    return whole[:total]


@opaque(_empty_tokens)
def _reduce_scatter_tokens(x: Tensor, share: int) -> Tensor:
    part = _empty_tokens(x, share)
    if share:
        reduce_scatter(part, _pad_tokens(x), group=get_grid().tensor.group)
    return part


class _ScatterTokens(Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor) -> Tensor:
        saved.total = x.shape[0]
        return own_tokens(x)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> Tensor:
        return _all_gather_tokens(grad, saved.total)


class _GatherTokens(Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor, total: int, partial_use: bool) -> Tensor:
        saved.share = x.shape[0]
        saved.partial_use = partial_use
        return _all_gather_tokens(x, total)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor, None, None]:
        mine = _reduce_scatter_tokens(grad, saved.share) if saved.partial_use else own_tokens(grad)
        return mine, None, None


class _ReduceScatterTokens(Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor, share: int) -> Tensor:
        saved.total = x.shape[0]
        return _reduce_scatter_tokens(x, share)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor, None]:
        return _all_gather_tokens(grad, saved.total), None


def scatter_tokens(x: Tensor) -> Tensor:
    """From `[tokens, ...]` that every tensor rank has, to this rank's share."""
    return _ScatterTokens.apply(x)


def gather_tokens(x: Tensor, total: int, partial_use: bool) -> Tensor:
    """The reverse. With `partial_use`, each rank does a part of the work on the result, so their gradients add up."""
    return _GatherTokens.apply(x, total, partial_use)


def reduce_scatter_tokens(x: Tensor, share: int) -> Tensor:
    """This rank's `share` tokens of the sum of the ranks' partial results."""
    return _ReduceScatterTokens.apply(x, share)


# Context parallelism. Each of its ranks takes an equal share of the loss, so all gradients add up over them.


@opaque(lambda x, sent, received, total: _empty_tokens(x, total))
def _all_to_all(x: Tensor, sent: Tensor, received: Tensor, total: int) -> Tensor:
    return get_grid().context.all_to_all(x, sent.tolist(), received.tolist())


class _SumOverContext(Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor) -> Tensor:
        return _sum_over(x, "context")

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> Tensor:
        return _sum_over(grad, "context")


class _Exchange(Function):
    @staticmethod
    def forward(saved: Saved, x: Tensor, sent: Tensor, received: Tensor, total: int) -> Tensor:
        saved.save_for_backward(sent, received)
        saved.total = x.shape[0]
        return _all_to_all(x, sent, received, total)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor, None, None, None]:
        sent, received = saved.saved_tensors
        return _all_to_all(grad, received, sent, saved.total), None, None, None


def sum_over_context(x: Tensor) -> Tensor:
    return x if get_grid().context.size == 1 else _SumOverContext.apply(x)


def exchange_over_context(x: Tensor, sent: Tensor, received: Tensor, total: int) -> Tensor:
    """An all-to-all: context rank `i` gets the next `sent[i]` tokens of `x`, and gives `received[i]`, of `total`.

    The two counts are tensors on the host.
    """
    return _Exchange.apply(x, sent, received, total)
