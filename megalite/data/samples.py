"""Datasets in which sample `i` is a pure function of the seed and `i`, so that a run's position is one integer."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from megalite.data.helpers import native
from megalite.keys import derive_key


@dataclass
class Packed:
    """A micro-batch with no padding: its samples' tokens end to end, and their shapes."""

    tensors: dict[str, torch.Tensor]
    shapes: Sequence[tuple[int, ...]]
    counts: dict[str, int]  # for each named sum that forward_step returns, how many things it sums

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.tensors[name]

    def to(self, device: torch.device) -> "Packed":
        """Without waiting for the device, where the tensors are pinned."""
        moved = {name: tensor.to(device, non_blocking=True) for name, tensor in self.tensors.items()}
        return Packed(moved, self.shapes, self.counts)

    @property
    def num_tokens(self) -> int:
        return sum(map(math.prod, self.shapes))


def pack_tokens(parts: Mapping[str, Sequence[np.ndarray]], labels: Sequence[np.ndarray] | None = None) -> Packed:
    """Each of `parts`, end to end as `[tokens]`. `scored` indexes those with a label but -1, and `labels` has these."""
    arrays = {name: np.concatenate([one.ravel() for one in part], dtype=np.int64) for name, part in parts.items()}
    if labels is not None:
        flat = np.concatenate([one.ravel() for one in labels])
        arrays["scored"] = np.flatnonzero(flat >= 0)
        arrays["labels"] = flat[arrays["scored"]]
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return Packed(tensors, [one.shape for one in parts["tokens"]], {})


def pad_sample(parts: Mapping[str, np.ndarray], labels: np.ndarray, length: int, pad: int) -> dict[str, Any]:
    """Megatron's form of a sequence. The first of `parts` is its tokens."""
    fillers, sample = [pad, *[0] * (len(parts) - 1), -1], {}
    for (name, values), filler in zip({**parts, "labels": labels}.items(), fillers, strict=True):
        sample[name] = np.full(length, filler, np.int64)
        sample[name][: len(values)] = values
    masks = {"loss_mask": sample["labels"] >= 0, "padding_mask": np.arange(length) < len(labels)}
    return sample | {name: mask.astype(np.int64) for name, mask in masks.items()}


def unpadded(samples: Sequence[dict[str, Any]], name: str) -> list[np.ndarray]:
    return [sample[name][sample["padding_mask"] > 0] for sample in samples]


class Samples(ABC):
    """One split. Any index from 0 up is a sample: each run of `num_items` of them is an epoch."""

    one_per_call = False  # its samples differ in shape, so only a packed micro-batch holds several
    why_empty = "its documents are too few"  # for the message, where it has no item

    def __init__(self, num_items: int, fingerprint: str) -> None:
        self.num_items = num_items
        self.fingerprint = fingerprint
        self.size = num_items  # what len() answers: at least the number that the provider was asked for
        self.packed = False  # forward_step gets a Packed, on every rank

    def __len__(self) -> int:
        return self.size

    @abstractmethod
    def __getitem__(self, index: int) -> dict[str, Any]:
        """Sample `index`, with the keys that Megatron's scripts expect."""

    @abstractmethod
    def name(self, index: int) -> str:
        """The name of the item that sample `index` comes from."""

    @abstractmethod
    def pack(self, samples: Sequence[dict[str, Any]]) -> Packed: ...

    @property
    def losses(self) -> tuple[str, ...]:
        """The names of the sums that training minimises. The loop totals their counts before the backward pass."""
        return ("lm loss",)

    def cost(self, index: int) -> float:
        """How much work a sample is beside the others, if that can be told without building it."""
        return 1.0

    def locate(self, index: int) -> tuple["Samples", int]:
        """The dataset that sample `index` comes from, and its index there."""
        return self, index


@dataclass(frozen=True)
class Order:
    """The order of a split's items: shuffled anew each epoch for training, as stored for evaluation."""

    key: int
    shuffled: bool

    def item(self, index: int, num_items: int) -> int:
        epoch, place = divmod(index, num_items)
        return native.permute(place, num_items, derive_key(self.key, "order", epoch)) if self.shuffled else place

    def sample_key(self, index: int) -> int:
        return derive_key(self.key, "sample", index)


class Mixture(Samples):
    """Several datasets as one: drawn by weight, or, with no weights, each item once an epoch."""

    PERIOD = 1 << 17  # the blend repeats after this many samples, so it does not depend on the run's length

    def __init__(self, parts: Sequence[Samples], weights: Sequence[float] | None, order: Order) -> None:
        self.starts = list(accumulate((part.num_items for part in parts), initial=0))
        super().__init__(self.starts[-1], "+".join(part.fingerprint for part in parts) + f"@{weights}" * bool(weights))
        self.parts, self.weights, self.order = parts, weights, order
        self.one_per_call = parts[0].one_per_call
        if weights:
            shares = [weight / sum(weights) for weight in weights]
            self.part_of, self.index_in_part = native.build_blending_indices(shares, self.PERIOD)
            self.per_period = np.bincount(self.part_of, minlength=len(parts))

    @property
    def losses(self) -> tuple[str, ...]:
        return self.parts[0].losses

    def locate(self, index: int) -> tuple[Samples, int]:
        if self.weights:
            periods, place = divmod(index, self.PERIOD)
            which = self.part_of[place]
            return self.parts[which], periods * int(self.per_period[which]) + int(self.index_in_part[place])
        place = self.order.item(index, self.num_items)
        which = bisect.bisect_right(self.starts, place) - 1
        part = self.parts[which]
        return part, index // self.num_items * part.num_items + place - self.starts[which]

    def __getitem__(self, index: int) -> dict[str, Any]:
        part, index = self.locate(index)
        return part[index]

    def name(self, index: int) -> str:
        part, index = self.locate(index)
        return part.name(index)

    def pack(self, samples: Sequence[dict[str, Any]]) -> Packed:
        return self.parts[0].pack(samples)

    def cost(self, index: int) -> float:
        part, index = self.locate(index)
        return part.cost(index)
