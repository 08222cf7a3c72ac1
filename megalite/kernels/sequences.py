"""Sequences of different lengths that lie end to end in a `[tokens, ...]` tensor.

A layer gets their lengths as `runs`: a flat host tensor of (count, length) pairs. A compiled call does not look at its
values, so new lengths cause no recompile. The kernels turn it into `Sequences`, which all layers then share.
"""

import functools
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalite.mpu.data import to_device

_LEAST_FILL = 0.7  # a group takes sequences down to this share of its longest
_SHORT = 32  # or any sequence, if its longest is this short


def make_runs(lengths: Iterable[int]) -> Tensor:
    pairs = [(len(list(run)), length) for length, run in groupby(lengths)]
    return torch.tensor(pairs, dtype=torch.int64, device="cpu").flatten()


class _Groups(NamedTuple):
    tokens: Tensor  # the token in each padded slot
    slots: Tensor  # the slot of each token
    masks: list[Tensor]


class Sequences:
    """Index tensors, each made on first use."""

    def __init__(self, runs: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.lengths = np.repeat(runs[1::2], runs[::2])
        self.starts = np.concatenate([[0], self.lengths.cumsum()])
        self.longest = max(runs[1::2])
        self.is_uniform = len(runs) == 2

    @staticmethod
    def of(runs: Tensor, device: torch.device) -> "Sequences":
        return _cached_sequences(tuple(runs.tolist()), device)

    def __len__(self) -> int:
        return len(self.lengths)

    def _send(self, array: np.ndarray) -> Tensor:
        with torch.inference_mode(False):  # it is cached, and a later backward pass may need it
            return to_device(array, self.device)

    @functools.cached_property
    def positions(self) -> Tensor:
        """Each token's place in its sequence."""
        return self._send(np.arange(self.starts[-1]) - np.repeat(self.starts[:-1], self.lengths))

    @functools.cached_property
    def owners(self) -> Tensor:
        """Each token's sequence."""
        return self._send(np.repeat(np.arange(len(self)), self.lengths))

    @functools.cached_property
    def bounds(self) -> Tensor:
        """int32 `[sequences + 1]`: where each starts, and where the last ends."""
        return self._send(self.starts.astype(np.int32))

    @property
    def masks(self) -> Sequence[Tensor | None]:
        """For each group of `pad`, bool `[sequences, longest]`: which slots are real. None where all are."""
        return [None] if self.is_uniform else self._groups.masks

    def pad(self, x: Tensor) -> list[Tensor]:
        """For kernels that need rectangles: `[tokens, ...]` as a few groups of `[sequences, longest, ...]`.

        A group has sequences of like lengths. The padding repeats real tokens.
        """
        if self.is_uniform:
            return [x.view(-1, self.longest, *x.shape[1:])]
        masks = self._groups.masks
        parts = x.index_select(0, self._groups.tokens).split([mask.numel() for mask in masks])
        return [part.unflatten(0, mask.shape) for part, mask in zip(parts, masks, strict=True)]

    def unpad(self, parts: Sequence[Tensor]) -> Tensor:
        if self.is_uniform:
            return parts[0].flatten(0, 1)
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, self._groups.slots)

    def pad_by_head(self, x: Tensor) -> list[Tensor]:
        """The same for `[tokens, heads, ...]`, with each group as `[sequences, heads, longest, ...]`."""
        if not self.is_uniform or torch.is_grad_enabled():
            return [group.transpose(1, 2) for group in self.pad(x)]
        # One view in place of two, since this runs nine times a layer.
        tokens, heads, *sizes = x.shape
        token, head, *strides = x.stride()
        shape = tokens // self.longest, heads, self.longest, *sizes
        return [x.as_strided(shape, (token * self.longest, head, token, *strides))]

    def unpad_by_head(self, parts: Sequence[Tensor]) -> Tensor:
        return self.unpad([part.transpose(1, 2) for part in parts]).contiguous()

    @functools.cached_property
    def _groups(self) -> _Groups:
        masks = []
        tokens = []
        for group in self._group_by_length():
            columns = np.arange(self.lengths[group[0]])
            masks.append(columns < self.lengths[group, None])
            tokens.append((self.starts[group, None] + columns * masks[-1]).ravel())
        token_of_slot = np.concatenate(tokens)
        is_real = np.concatenate([mask.ravel() for mask in masks])
        slot_of_token = np.empty(self.starts[-1], np.int64)
        slot_of_token[token_of_slot[is_real]] = np.flatnonzero(is_real)
        return _Groups(self._send(token_of_slot), self._send(slot_of_token), [self._send(mask) for mask in masks])

    def _group_by_length(self) -> list[list[int]]:
        groups: list[list[int]] = []
        least = np.inf
        for index in np.argsort(-self.lengths, kind="stable").tolist():
            length = self.lengths[index]
            if length < least:
                groups.append([])
                least = _LEAST_FILL * length if length > _SHORT else 0
            groups[-1].append(index)
        return groups


_cached_sequences = functools.lru_cache(maxsize=64)(Sequences)  # enough for the micro-batches in a deep pipeline
