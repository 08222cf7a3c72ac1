"""The mixing as PyTorch matmuls over chunks, for a CPU. On a GPU it would wait for the device once in each layer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.kernels.aft.biases import CHUNK, LOW, SPAN, bias_blocks, delay_chunks, with_earlier_chunks
from megalite.kernels.replay import replayed
from megalite.kernels.sequences import Sequences

_DENSE = 128  # up to this length, one chunk is quicker


class _Mixed(NamedTuple):
    mean: Tensor  # of the values, by their weights
    total: Tensor  # of the weights
    unit: Tensor  # the log of that total's unit


@replayed
def chunked_aft(inputs: Sequence[Tensor], runs: Tensor, window: float) -> Tensor:
    """`inputs` are q, k and v, each `[tokens, channels]`, and then the biases' two factors if there are any."""
    dtype = inputs[0].dtype
    q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in inputs[:3])
    factors = (inputs[3], inputs[4]) if len(inputs) > 3 else None
    sequences = Sequences.of(runs, q.device)
    means = []
    for keys, values in zip(sequences.pad(k), sequences.pad(v), strict=True):
        length = keys.shape[1]
        size = length if length <= max(_DENSE, window) else CHUNK
        weights = bias_blocks(factors, int(window), length, size, q.device).to(k.dtype)
        means.append(_mix_sequences(keys, values, weights).mean)
    return (q.sigmoid() * sequences.unpad(means)).to(dtype)


def _mix_sequences(k: Tensor, v: Tensor, weights: Tensor) -> _Mixed:
    """`k` and `v` are `[batch, length, channels]`."""
    length = k.shape[1]
    size = weights.shape[1]
    reach = weights.shape[2] // size - 1
    if length % size:
        k = F.pad(k, (0, 0, 0, -length % size), value=LOW)
        v = F.pad(v, (0, 0, 0, -length % size))
    k = k.unflatten(1, (-1, size))
    v = v.unflatten(1, (-1, size))

    far_key = far_value = None
    if k.shape[1] > reach + 1:
        summary = _summarize(k, v)
        far_key = delay_chunks((summary.unit + summary.total.log())[:, :, None], reach + 1, LOW)
        far_value = delay_chunks(summary.mean[:, :, None], reach + 1, 0)
        weights = F.pad(weights, (1, 0), value=1.0)
    keys = with_earlier_chunks(k, reach, LOW, far_key)
    values = with_earlier_chunks(v, reach, 0, far_value)
    mixed = _mix_chunks(keys, values, weights)
    return _Mixed(*(x.expand_as(mixed.mean).flatten(1, 2)[:, :length] for x in mixed))


def _summarize(k: Tensor, v: Tensor) -> _Mixed:
    """Each chunk acts as one token, and mixing those with no biases gives the running summary."""
    chunks = k.shape[1]
    peak = k.detach().amax(2, keepdim=True)
    shares = (k - peak).exp()
    total = shares.sum(2)
    causal = bias_blocks(None, 0, chunks, min(chunks, CHUNK), k.device).to(k.dtype)
    return _mix_sequences(peak.squeeze(2) + total.log(), (shares * v).sum(2) / total, causal)


def _mix_chunks(k: Tensor, v: Tensor, weights: Tensor) -> _Mixed:
    """`k` and `v` are `[batch, chunks, sources, channels]`, and the last `size` sources are the targets themselves."""
    size = weights.shape[1]
    own_keys = k.detach()[:, :, -size:]
    unit = k.detach()[:, :, : k.shape[2] - size + 1].amax(2, keepdim=True)
    if not (own_keys.amax(2, keepdim=True) > unit + SPAN).any():
        shares = (k - unit).exp_()
        total = weights @ shares
        return _Mixed(weights @ (shares * v) / total, total, unit)

    def sums_against(unit: Tensor) -> tuple[Tensor, Tensor]:
        shares = (k - unit).clamp(max=SPAN + 1).exp()
        return weights @ (shares * v), weights @ shares

    weighted, total = sums_against(unit)
    units = unit
    while True:
        to_redo = (own_keys > unit + SPAN).cumsum(2) > 0
        if not to_redo.any():
            return _Mixed(weighted / total, total, units)
        first = to_redo & (to_redo.cumsum(2) == 1)
        unit = torch.maximum(unit, own_keys.where(first, LOW).amax(2, keepdim=True))
        new_weighted, new_total = sums_against(unit)
        weighted = new_weighted.where(to_redo, weighted)
        total = new_total.where(to_redo, total)
        units = unit.where(to_redo, units)
