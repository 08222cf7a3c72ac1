"""The position biases `w = u v^T`, and the limits that every form of the mixing shares."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 32
SPAN = 30.0
MOST_BIAS = 20.0  # exp(SPAN + 2 * MOST_BIAS) fits in fp32
LOW = -1e30  # a finite stand-in for minus infinity

Factors = tuple[Tensor, Tensor]  # u and v, each `[positions, rank]`


def bias_blocks(factors: Factors | None, window: int, length: int, size: int, device: torch.device) -> Tensor:
    """`exp(w)`, 0 for the future, as `[chunks, size, (reach + 1) * size]`: from each chunk to itself and those before.

    Without biases all chunks are alike, and one is given.
    """
    chunks = math.ceil(length / size)
    reach = min(chunks - 1, math.ceil(max(0, window - 1) / size))
    distance = torch.arange(size, device=device)[:, None] - torch.arange(-reach * size, size, device=device)
    if factors is None:
        return (distance >= 0).float()[None]

    def in_chunks(factor: Tensor) -> Tensor:
        exact = factor[:length].to(torch.promote_types(factor.dtype, torch.float32))
        return F.pad(exact, (0, 0, 0, -length % size)).view(chunks, size, -1)

    u, v = factors
    w = in_chunks(u) @ with_earlier_chunks(in_chunks(v), reach, 0.0).mT
    return (w.clamp(-MOST_BIAS, MOST_BIAS) * (distance < window)).exp() * (distance >= 0)


def delay_chunks(x: Tensor, chunks: int, filler: float) -> Tensor:
    """`x` is `[..., chunks, size, channels]`."""
    return F.pad(x, (0, 0, 0, 0, chunks, -chunks), value=filler) if chunks else x


def with_earlier_chunks(x: Tensor, reach: int, filler: float, first: Tensor | None = None) -> Tensor:
    """Each chunk, after the `reach` chunks before it, and those after `first`."""
    parts = [delay_chunks(x, delay, filler) for delay in range(reach, -1, -1)]
    if first is not None:
        parts.insert(0, first)
    return torch.cat(parts, -2) if len(parts) > 1 else x
