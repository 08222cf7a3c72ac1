"""Attention over sequences of different lengths that lie end to end."""

import functools
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.kernels.compiler import fused
from megalite.messages import notice
from megalite.mpu.data import to_device

_LEAST_FILL, _SHORT = 0.7, 32  # a group takes sequences down to this share of its longest, or any if that is short


class Ragged:
    """The lengths of a micro-batch's sequences, and the index tensors that its layers share."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = list(lengths), device
        self.starts = list(accumulate(lengths, initial=0))
        self.uniform = min(lengths) == max(lengths)

    def _send(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self.device)

    @functools.cached_property
    def positions(self) -> Tensor:
        return self._send(np.arange(self.starts[-1]) - np.repeat(self.starts[:-1], self.lengths))

    @functools.cached_property
    def owners(self) -> Tensor:
        """Each token's sequence."""
        return self._send(np.repeat(np.arange(len(self.lengths)), self.lengths))

    @functools.cached_property
    def bounds(self) -> Tensor:
        return self._send(np.array(self.starts, np.int32))

    @functools.cached_property
    def _groups(self) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The token in each padded slot, the slot of each token, and each group's `[sequences, longest]` mask."""
        lengths, starts, groups = np.array(self.lengths), np.array(self.starts), list[list[int]]()
        for index in np.argsort(-lengths, kind="stable").tolist():
            if not groups or ((longest := lengths[groups[-1][0]]) > _SHORT and lengths[index] < _LEAST_FILL * longest):
                groups.append([])
            groups[-1].append(index)
        masks = [np.arange(lengths[group[0]]) < lengths[group, None] for group in groups]
        slots = [
            starts[group, None] + np.arange(mask.shape[1]) * mask for group, mask in zip(groups, masks, strict=True)
        ]
        tokens, real = (np.concatenate([part.ravel() for part in parts]) for parts in (slots, masks))
        back = np.empty(self.starts[-1], np.int64)
        back[tokens[real]] = np.flatnonzero(real)
        return self._send(tokens), self._send(back), list(map(self._send, masks))

    def pad(self, x: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """`[tokens, ...]` as a few `[sequences, longest, ...]` of like lengths, each with its mask of real tokens."""
        if self.uniform:
            return [(x.unflatten(0, (len(self.lengths), -1)), None)]
        tokens, _, masks = self._groups
        parts = x.index_select(0, tokens).split([mask.numel() for mask in masks])
        return [(part.unflatten(0, mask.shape), mask) for part, mask in zip(parts, masks, strict=True)]

    def unpad(self, parts: Sequence[Tensor]) -> Tensor:
        flat = torch.cat([part.flatten(0, 1) for part in parts]) if len(parts) > 1 else parts[0].flatten(0, 1)
        return flat if self.uniform else flat.index_select(0, self._groups[1])


def self_attention(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, dropout: float = 0.0) -> Tensor:
    """Each is `[tokens, heads, head_dim]`, and so is the result."""
    suits_flash = q.is_cuda and q.itemsize == 2 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 128
    unpadded = suits_flash and not ragged.uniform and _flash_works(q.device, q.dtype)
    return (_unpadded if unpadded else _padded)(q, k, v, ragged, dropout)


def _padded(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, dropout: float) -> Tensor:
    parts = []
    for group in zip(*map(ragged.pad, (q, k, v)), strict=True):
        mask = None if group[0][1] is None else group[0][1][:, None, None]
        inputs = [part.transpose(1, 2) for part, _ in group]
        parts.append(F.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], mask, dropout).transpose(1, 2))
    return ragged.unpad(parts)


def _unpadded(q: Tensor, k: Tensor, v: Tensor, ragged: Ragged, dropout: float) -> Tensor:
    """The FlashAttention kernel behind SDPA, in its form for varying lengths."""
    bounds, longest = ragged.bounds, max(ragged.lengths)
    return torch.ops.aten._flash_attention_forward(q, k, v, bounds, bounds, longest, longest, dropout, False, False)[0]


@functools.cache
def _flash_works(device: torch.device, dtype: torch.dtype) -> bool:
    """That entry point is not public, and not every GPU has it, so it is checked once against the padded form."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(*[lambda x: x] * 2):
        qkv = torch.arange(40 * 2 * 3 * 16).sin().view(40, 2, 3, 16).to(device, dtype).requires_grad_()
        try:
            q, k, v = qkv.unbind(2)
            results = [form(q, k, v, Ragged([7, 33], device), 0.0) for form in (_unpadded, _padded)]
            ours, theirs = ((one, *torch.autograd.grad(one.sum(), qkv, retain_graph=True)) for one in results)
            torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0.05)
        except (RuntimeError, AssertionError) as error:
            notice(f"unpadded FlashAttention does not work here, so attention is padded: {str(error).splitlines()[0]}")
            return False
    return True


def rotary_angles(positions: Tensor, frequencies: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The cosines and sines, fp32 `[tokens, 1, head_dim / 2]`."""
    angles = positions[:, None, None] * to_device(torch.tensor(frequencies), positions.device)
    return angles.cos(), angles.sin()


@fused(token_arguments=3)
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channel `i` of a head turns with channel `i + head_dim / 2`."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
