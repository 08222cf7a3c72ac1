"""The mixing's reference, the form that a layer calls, and decoding."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.kernels.aft.biases import CHUNK, MOST_BIAS, Factors, bias_blocks
from megalite.kernels.aft.chunked import chunked_aft
from megalite.kernels.aft.fused import fused_aft
from megalite.kernels.sequences import make_runs
from megalite.messages import notice


def aft_reference(q: Tensor, k: Tensor, v: Tensor, factors: Factors | None, window: int) -> Tensor:
    """For one sequence, each `[length, channels]`. `w = u v^T` where `t - s < window`, and 0 further back."""
    positions = torch.arange(len(q), device=q.device)
    distance = positions[:, None] - positions
    w = torch.zeros_like(distance)
    if factors is not None:
        w = (factors[0][positions] @ factors[1][positions].T).clamp(-MOST_BIAS, MOST_BIAS) * (distance < window)
    logits = (k + w[..., None]).masked_fill(distance[..., None] < 0, -torch.inf)
    return q.sigmoid() * (logits.softmax(1) * v).sum(1)


def aft(q: Tensor, k: Tensor, v: Tensor, factors: Factors | None, window: int, runs: Tensor, fused: bool) -> Tensor:
    """As the reference, for sequences that lie end to end. With no factors the window is 0."""
    if not fused:
        return chunked_aft([q, k, v, *(factors or ())], runs, float(window))
    positions = factors[0].shape[0] if factors else CHUNK  # the whole table, so that no shape depends on the lengths
    return fused_aft(q, k, v, bias_blocks(factors, window, positions, CHUNK, q.device), runs)


@functools.cache
def has_fused_kernel(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        ones = torch.ones(2, 16, device=device)
        aft(ones, ones, ones, None, 0, make_runs([2]), fused=True)
    except Exception as error:  # no Triton, no C compiler, a GPU that is too old: each raises its own kind
        notice(f"Triton does not work here, so AFT runs in plain PyTorch: {error!s:.200}")
        return False
    return True


def aft_step(q: Tensor, k: Tensor, v: Tensor, state: Tensor | None, biases: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """Decode one token, each `[channels]`. `state` is `[2, sources, channels]`: the earlier keys and values, in fp32.

    `biases` go with the latest sources, this token last. All but `kept` of the sources are folded into the first.
    """
    new = torch.stack([k, v])[:, None].float()
    state = new if state is None else torch.cat([state, new], 1)
    keys, values = state
    biases = F.pad(biases.clamp(-MOST_BIAS, MOST_BIAS), (len(keys) - len(biases), 0))
    y = q.sigmoid() * ((keys + biases[:, None]).softmax(0) * values).sum(0)
    if len(keys) > kept:
        summary = torch.stack([keys[:2].logsumexp(0), (keys[:2].softmax(0) * values[:2]).sum(0)])
        state = torch.cat([summary[:, None], state[:, 2:]], 1)
    return y.to(q.dtype), state
