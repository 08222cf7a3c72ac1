"""Attention along the rows and along the columns of one alignment. QKV weights are stored head by head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def tied_row_attention(
    x: Tensor, weight: Tensor, bias: Tensor, out_weight: Tensor, heads: int, dropout: float = 0.0, multiple: int = 1
) -> tuple[Tensor, Tensor]:
    """From `x` `[rows, columns, hidden]`, the projected output of that shape, and the `[heads, columns, columns]` map.

    Projecting as `weight @ x.T` lays Q, K and V out as `[heads, head_dim * rows, columns]`, which is what the two
    batched matmuls take and give, so nothing is permuted. The columns are padded to `multiple` and masked, since on
    a GPU a width that is no multiple of 8 falls to slow kernels.
    """
    rows, columns, hidden = x.shape
    padded = columns + -columns % multiple
    mask = x.new_zeros(padded)
    if padded > columns:
        x = F.pad(x, (0, 0, 0, padded - columns))
        mask[columns:] = -torch.inf
    qkv = torch.addmm(bias.unsqueeze(1), weight, x.reshape(-1, hidden).T)
    mixed, attention = _TiedRows.apply(qkv.view(heads, 3, -1, padded), mask, dropout)
    out = F.linear(mixed.view(-1, rows * padded).T, out_weight).view(rows, padded, -1)
    return out[:, :columns] if padded > columns else out, attention[:, :columns, :columns]


def tied_row_attention_reference(x: Tensor, weight: Tensor, bias: Tensor, out_weight: Tensor, heads: int) -> Tensor:
    q, k, v = F.linear(x, weight, bias).unflatten(-1, (heads, 3, -1)).unbind(-2)
    logits = torch.einsum("rihd,rjhd->hij", q, k) / (q.shape[-1] * len(x)) ** 0.5
    return F.linear(torch.einsum("hij,rjhd->rihd", logits.softmax(-1), v).flatten(-2), out_weight)


class _TiedRows(torch.autograd.Function):
    """Written out so that backward fills one buffer, where autograd would make three and copy them into a fourth."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, mask: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
        q, k, v = qkv.unbind(1)
        attention = torch.baddbmm(mask, q.mT, k, alpha=q.shape[1] ** -0.5).softmax(-1)
        kept = F.dropout(attention, dropout)
        ctx.save_for_backward(qkv, attention, kept)
        ctx.mark_non_differentiable(attention)
        return v @ kept.mT, attention

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        qkv, attention, kept = ctx.saved_tensors
        q, k, v = qkv.unbind(1)
        weighted = (grad.mT @ v).to(torch.promote_types(v.dtype, torch.float32)).mul_(kept)
        weighted.addcmul_(attention, weighted.sum(-1, keepdim=True), value=-1)
        grad_logits = weighted.mul_(q.shape[1] ** -0.5).to(q.dtype)
        result = torch.empty_like(qkv)
        torch.bmm(k, grad_logits.mT, out=result[:, 0])
        torch.bmm(q, grad_logits, out=result[:, 1])
        torch.bmm(grad, kept, out=result[:, 2])
        return result, None, None


def column_attention(qkv: Tensor, heads: int, dropout: float = 0.0) -> Tensor:
    """From `[rows, columns, heads * 3 * head_dim]` to `[rows * columns, heads * head_dim]`."""
    q, k, v = (part.permute(1, 2, 0, 3) for part in qkv.unflatten(-1, (heads, 3, -1)).unbind(-2))
    mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
    return mixed.permute(2, 0, 1, 3).reshape(qkv.shape[0] * qkv.shape[1], -1)
