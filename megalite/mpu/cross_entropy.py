"""Cross-entropy over logits whose vocabulary is split over the tensor ranks. The logits are never gathered."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megalite.mpu.grid import get_grid

_MOST_LOGITS = 1 << 28


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, first_id: int, overwrite: bool) -> tuple[Tensor, Tensor]:
        axis = get_grid().tensor
        local = target - first_id
        column = local.clamp(0, logits.shape[-1] - 1).unsqueeze(-1)
        held = column.squeeze(-1) == local
        local_peak, best = logits.max(-1)
        peak = axis.all_reduce(local_peak.to(torch.float32, copy=True), dist.ReduceOp.MAX)
        reused = logits if overwrite and logits.dtype == torch.float32 else None
        shifted = torch.sub(logits, peak.unsqueeze(-1), out=reused)  # fp32
        chosen = torch.where(held, shifted.gather(-1, column).squeeze(-1), 0)
        weights = shifted.exp_()
        correct = (best == local) & (local_peak == peak)
        total, chosen, correct = axis.all_reduce(torch.stack([weights.sum(-1), chosen, correct.float()]))
        ctx.save_for_backward(weights, total, column, held)
        ctx.dtype, ctx.overwrite = logits.dtype, overwrite
        ctx.mark_non_differentiable(correct)
        return total.log() - chosen, correct

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        weights, total, column, held = ctx.saved_tensors
        result = torch.mul(weights, (grad / total).unsqueeze(-1), out=weights if ctx.overwrite else None)
        return result.scatter_add_(-1, column, -(grad * held).unsqueeze(-1)).to(ctx.dtype), None, None, None


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, first_id: int
) -> tuple[Tensor, Tensor]:
    """For each target, the loss, and 1 if it is the likeliest token. `weight` starts at the token `first_id`.

    The logits' buffer becomes their gradient's. Over a gigabyte of them are made in chunks, and again in backward.
    """

    def score(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return _CrossEntropy.apply(F.linear(x, weight, bias), target, first_id, True)

    shard = getattr(weight, "shard", None)  # every rank must cut alike, though their shares may differ by a row
    rows = max(1, _MOST_LOGITS * get_grid().tensor.size // (shard.shape[0] if shard else len(weight)))
    if len(x) <= rows:
        return score(x, target)
    chunks = map(partial(checkpoint, score, use_reentrant=False), x.split(rows), target.split(rows))
    losses, hits = zip(*chunks, strict=True)
    return torch.cat(losses), torch.cat(hits)


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor) -> Tensor:
    """The fp32 loss of each target, from this rank's `[..., share of the vocabulary]` logits."""
    axis = get_grid().tensor
    widths = torch.zeros(axis.size, dtype=torch.int64)
    widths[axis.rank] = vocab_parallel_logits.shape[-1]
    if axis.size > 1:
        dist.all_reduce(widths, group=axis.host)
    return _CrossEntropy.apply(vocab_parallel_logits, target, int(widths[: axis.rank].sum()), False)[0]
