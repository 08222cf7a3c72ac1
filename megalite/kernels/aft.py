"""The Attention Free Transformer's causal mixing (Zhai et al. 2021), as matmuls over chunks of the sequence.

Channel by channel, `y_t = sigmoid(q_t) * sum_s exp(k_s + w_ts) v_s / sum_s exp(k_s + w_ts)` over `s <= t`. A chunk
of targets reads its own keys and those within the window through a matrix of `exp(w)`, and all earlier ones through
one running summary. The exponentials are taken against the largest key up to the chunk's first token, which leaks
nothing from the future. Where a later key is over `SPAN` above that, the targets from there on are done again against
it, so any keys are safe.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.messages import notice

CHUNK, SPAN, MOST_BIAS, LOW = 32, 30.0, 20.0, -1e30  # exp(SPAN + 2 * MOST_BIAS) fits in fp32; LOW is a finite -inf
_DENSE = 128  # up to this length, one chunk is quicker in PyTorch


def aft_reference(qkv: Tensor, u: Tensor | None, v: Tensor | None, window: int) -> Tensor:
    """`qkv` is `[batch, length, 3, channels]`. `w = u v^T` where `t - s < window`, and 0 further back."""
    (q, k, values), t = qkv.unbind(2), torch.arange(qkv.shape[1], device=qkv.device)
    back = t[:, None] - t
    w = 0 * back if u is None or v is None else (u[t] @ v[t].T).clamp(-MOST_BIAS, MOST_BIAS) * (back < window)
    logits = (k[:, None] + w[..., None]).masked_fill(back[..., None] < 0, -torch.inf)
    return q.sigmoid() * (logits.softmax(2) * values[:, None]).sum(2)


def aft(qkv: Tensor, u: Tensor | None, v: Tensor | None, window: int, full: bool = False) -> Tensor:
    """As the reference. AFT-simple has no `u` and `v`, and a window of 0; AFT-full has a window of any length."""
    length = qkv.shape[1]
    if qkv.is_cuda and not full and (kernel := _fused_kernel(qkv.device)):
        return kernel(qkv, bias_blocks(u, v, window, length, CHUNK, qkv.device))
    q, k, values = qkv.to(torch.promote_types(qkv.dtype, torch.float32)).unbind(2)
    weights = bias_blocks(u, v, window, length, length if full or length <= _DENSE else CHUNK, qkv.device)
    return (q.sigmoid() * _chunked(k, values, weights.to(k.dtype))[0]).to(qkv.dtype)


def bias_blocks(
    u: Tensor | None, v: Tensor | None, window: int, length: int, size: int, device: torch.device
) -> Tensor:
    """`exp(w)`, 0 for the future, as `[chunks, size, (reach + 1) * size]`: from each chunk to itself and those before.

    Without biases all chunks are alike, and one is given.
    """
    chunks = -(-length // size)
    reach = min(chunks - 1, -(-max(0, window - 1) // size))
    back = torch.arange(size, device=device)[:, None] - torch.arange(-reach * size, size, device=device)
    if u is None or v is None:
        return (back >= 0).float()[None]
    u, v = (
        F.pad(x[:length].to(torch.promote_types(x.dtype, torch.float32)), (0, 0, 0, -length % size)) for x in (u, v)
    )
    w = u.view(chunks, size, -1) @ _with_earlier(v.view(chunks, size, -1), reach, 0.0).mT
    return (w.clamp(-MOST_BIAS, MOST_BIAS) * (back < window)).exp() * (back >= 0)


def _delayed(x: Tensor, chunks: int, filler: float) -> Tensor:
    """`x` is `[..., chunks, size, channels]`."""
    return F.pad(x, (0, 0, 0, 0, chunks, -chunks), value=filler) if chunks else x


def _with_earlier(x: Tensor, reach: int, filler: float, *first: Tensor) -> Tensor:
    parts = [*first, *(_delayed(x, delay, filler) for delay in range(reach, -1, -1))]
    return torch.cat(parts, -2) if len(parts) > 1 else x


def _chunked(k: Tensor, v: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each position, the weighted mean of the values, the sum of the weights, and the log of that sum's unit."""
    length, size = k.shape[1], weights.shape[1]
    reach, pad = weights.shape[2] // size - 1, (0, 0, 0, -length % size)
    k, v = ((F.pad(x, pad, value=fill) if pad[-1] else x).unflatten(1, (-1, size)) for x, fill in ((k, LOW), (v, 0)))
    far_k, far_v = [], []
    if k.shape[1] > reach + 1:
        # Each chunk acts as one token with this key and value, and AFT-simple over those gives the running summary.
        peak = k.detach().amax(2, keepdim=True)
        shares = (k - peak).exp()
        total = shares.sum(2)
        simple = bias_blocks(None, None, 0, k.shape[1], min(k.shape[1], CHUNK), k.device).to(k.dtype)
        mean, total, unit = _chunked(peak.squeeze(2) + total.log(), (shares * v).sum(2) / total, simple)
        far_k = [_delayed((unit + total.log())[:, :, None], reach + 1, LOW)]
        far_v = [_delayed(mean[:, :, None], reach + 1, 0)]
        weights = F.pad(weights, (1, 0), value=1.0)
    mean, total, unit = _mix(_with_earlier(k, reach, LOW, *far_k), _with_earlier(v, reach, 0, *far_v), weights)
    return tuple(x.expand_as(mean).flatten(1, 2)[:, :length] for x in (mean, total, unit))  # type: ignore[return-value]


def _mix(k: Tensor, v: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`k` and `v` are `[batch, chunks, sources, channels]`, and the last `size` sources are the targets themselves."""
    size = weights.shape[1]
    own, unit = k.detach()[:, :, -size:], k.detach()[:, :, : k.shape[2] - size + 1].amax(2, keepdim=True)

    def sums(unit: Tensor, bounded: bool) -> tuple[Tensor, Tensor]:
        shares = (k - unit).exp_() if bounded else (k - unit).clamp(max=SPAN + 1).exp()
        return weights @ (shares * v), weights @ shares

    bounded = not (own.amax(2, keepdim=True) > unit + SPAN).any()
    (weighted, total), units = sums(unit, bounded), unit
    while not bounded and (later := (own > unit + SPAN).cumsum(2) > 0).any():
        first = later & (later.cumsum(2) == 1)
        unit = torch.maximum(unit, own.where(first, LOW).amax(2, keepdim=True))
        again = sums(unit, False)
        weighted, total, units = again[0].where(later, weighted), again[1].where(later, total), unit.where(later, units)
    return weighted / total, total, units


def aft_step(qkv: Tensor, state: Tensor, biases: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """Decode one token, `[3, channels]`. `state` is `[2, sources, channels]`: keys and values, in fp32.

    `biases` go with the latest sources, this token last. All but `kept` of them are folded into the first.
    """
    k, v = state = torch.cat([state, qkv[1:, None].float()], 1)
    biases = F.pad(biases.clamp(-MOST_BIAS, MOST_BIAS), (len(k) - len(biases), 0))
    y = qkv[0].sigmoid() * ((k + biases[:, None]).softmax(0) * v).sum(0)
    if len(k) > kept:
        summary = torch.stack([k[:2].logsumexp(0), (k[:2].softmax(0) * v[:2]).sum(0)])
        state = torch.cat([summary[:, None], state[:, 2:]], 1)
    return y.to(qkv.dtype), state


@functools.cache
def _fused_kernel(device: torch.device) -> Callable[[Tensor, Tensor], Tensor] | None:
    try:
        from megalite.kernels.aft_triton import fused_aft

        fused_aft(torch.ones(1, 2, 3, 16, device=device), bias_blocks(None, None, 0, 2, CHUNK, device))
    except Exception as error:  # no Triton, no C compiler, a GPU that is too old: each raises its own kind
        notice(f"Triton does not work here, so AFT runs in plain PyTorch: {error!s:.200}")
        return None
    return fused_aft
