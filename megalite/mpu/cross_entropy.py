"""Cross-entropy over logits whose vocabulary is split over the tensor ranks. The logits are never gathered."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megalite.mpu.grid import get_grid
from megalite.mpu.saved import Saved

_MOST_LOGITS = 1 << 28


class _CrossEntropy(torch.autograd.Function):
    """`logits` is `[..., this rank's share of the vocabulary]`, from the token `first_id` on."""

    @staticmethod
    def forward(saved: Saved, logits: Tensor, target: Tensor, first_id: int, overwrite: bool) -> tuple[Tensor, Tensor]:
        axis = get_grid().tensor
        local_target = target - first_id
        column = local_target.clamp(0, logits.shape[-1] - 1).unsqueeze(-1)
        holds_target = column.squeeze(-1) == local_target

        local_peak, best = logits.max(-1)
        peak = axis.all_reduce(local_peak.to(torch.float32, copy=True), dist.ReduceOp.MAX)
        reused = logits if overwrite and logits.dtype == torch.float32 else None
        shifted = torch.sub(logits, peak.unsqueeze(-1), out=reused)  # fp32
        target_logit = torch.where(holds_target, shifted.gather(-1, column).squeeze(-1), 0)
        weights = shifted.exp_()
        correct = (best == local_target) & (local_peak == peak)
        total, target_logit, correct = axis.all_reduce(torch.stack([weights.sum(-1), target_logit, correct.float()]))

        saved.save_for_backward(weights, total, column, holds_target)
        saved.dtype = logits.dtype
        saved.overwrite = overwrite
        saved.mark_non_differentiable(correct)
        return total.log() - target_logit, correct

    @staticmethod
    def backward(saved: Saved, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        weights, total, column, holds_target = saved.saved_tensors
        result = torch.mul(weights, (grad / total).unsqueeze(-1), out=weights if saved.overwrite else None)
        result.scatter_add_(-1, column, -(grad * holds_target).unsqueeze(-1))
        return result.to(saved.dtype), None, None, None


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, first_id: int
) -> tuple[Tensor, Tensor]:
    """For each target, the loss, and 1 if it is the likeliest token. `weight` starts at the token `first_id`.

    The logits' buffer becomes their gradient's. Over a gigabyte of them are made in chunks, and again in backward.
    """

    def score(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return _CrossEntropy.apply(F.linear(x, weight, bias), target, first_id, True)

    # Every rank must cut alike, though their shares of the vocabulary may differ by a row.
    shard = getattr(weight, "shard", None)
    vocab_size = shard.shape[0] if shard else len(weight)
    rows = max(1, _MOST_LOGITS * get_grid().tensor.size // vocab_size)
    if len(x) <= rows:
        return score(x, target)
    chunks = zip(x.split(rows), target.split(rows), strict=True)
    losses, hits = zip(*(checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.cat(losses), torch.cat(hits)


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor) -> Tensor:
    """The fp32 loss of each target, from this rank's `[..., share of the vocabulary]` logits."""
    axis = get_grid().tensor
    widths = torch.zeros(axis.size, dtype=torch.int64)
    widths[axis.rank] = vocab_parallel_logits.shape[-1]
    if axis.size > 1:
        dist.all_reduce(widths, group=axis.host)
    first_id = int(widths[: axis.rank].sum())
    losses, _ = _CrossEntropy.apply(vocab_parallel_logits, target, first_id, False)
    return losses
