"""Attention along the rows and along the columns of one alignment. QKV weights are stored head by head."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def tied_row_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    heads: int,
    dropout: float = 0.0,
    multiple: int = 1,
    depth: int | None = None,
    total: Callable[[Tensor], Tensor] = lambda part: part,
) -> tuple[Tensor, Tensor]:
    """From `x` `[rows, columns, hidden]`, the projected output of that shape, and the `[heads, columns, columns]` map.

    Projecting as `weight @ x.T` lays Q, K and V out as `[heads, head_dim * rows, columns]`, which is what the two
    batched matmuls take and give, so nothing is permuted. The columns are padded to `multiple` and masked, since on
    a GPU a width that is no multiple of 8 falls to slow kernels. Where `x` has only some of the alignment's `depth`
    rows, `total` sums a tensor over those who hold the others.
    """
    (rows, columns, hidden), size = x.shape, len(weight) // (3 * heads)
    padded = columns + -columns % multiple
    mask = x.new_zeros(padded)
    if padded > columns:
        x = F.pad(x, (0, 0, 0, padded - columns))
        mask[columns:] = -torch.inf
    qkv = torch.addmm(bias.unsqueeze(1), weight, x.reshape(-1, hidden).T).view(heads, 3, size * rows, padded)
    mixed, attention = _TiedRows.apply(qkv, mask, (size * (depth or rows)) ** -0.5, dropout, total)
    out = F.linear(mixed.view(heads * size, rows * padded).T, out_weight).view(rows, padded, hidden)
    return out[:, :columns] if padded > columns else out, attention[:, :columns, :columns]


def tied_row_attention_reference(x: Tensor, weight: Tensor, bias: Tensor, out_weight: Tensor, heads: int) -> Tensor:
    q, k, v = F.linear(x, weight, bias).unflatten(-1, (heads, 3, -1)).unbind(-2)
    logits = torch.einsum("rihd,rjhd->hij", q, k) / (q.shape[-1] * len(x)) ** 0.5
    return F.linear(torch.einsum("hij,rjhd->rihd", logits.softmax(-1), v).flatten(-2), out_weight)


class _TiedRows(torch.autograd.Function):
    """Written out so that backward fills one buffer, where autograd would make three and copy them into a fourth."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, mask: Tensor, scale: float, dropout: float, total: Any) -> tuple[Tensor, Tensor]:
        q, k, v = qkv.unbind(1)
        attention = total(torch.baddbmm(mask, q.mT, k, alpha=scale)).softmax(-1)
        kept = F.dropout(attention, dropout)
        ctx.save_for_backward(qkv, attention, kept)
        ctx.scale, ctx.total = scale, total
        ctx.mark_non_differentiable(attention)
        return v @ kept.mT, attention

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None, None]:
        qkv, attention, kept = ctx.saved_tensors
        q, k, v = qkv.unbind(1)
        weighted = ctx.total(grad.mT @ v).to(torch.promote_types(v.dtype, torch.float32)).mul_(kept)
        weighted.addcmul_(attention, weighted.sum(-1, keepdim=True), value=-1)
        grad_logits = weighted.mul_(ctx.scale).to(q.dtype)
        result = torch.empty_like(qkv)
        torch.bmm(k, grad_logits.mT, out=result[:, 0])
        torch.bmm(q, grad_logits, out=result[:, 1])
        torch.bmm(grad, kept, out=result[:, 2])
        return result, None, None, None, None


def column_attention(qkv: Tensor, heads: int, dropout: float = 0.0) -> Tensor:
    """From `[rows, columns, heads * 3 * head_dim]` to `[rows * columns, heads * head_dim]`."""
    if not qkv.numel():
        return qkv.flatten(0, 1)[:, : qkv.shape[-1] // 3]
    q, k, v = (part.permute(1, 2, 0, 3) for part in qkv.unflatten(-1, (heads, 3, -1)).unbind(-2))
    mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
    return mixed.permute(2, 0, 1, 3).reshape(qkv.shape[0] * qkv.shape[1], -1)
