"""Datasets in which sample `i` is a pure function of the seed and `i`, so that a run's position is one integer."""

import bisect
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, Self, TypeVar

import numpy as np
import torch

from megalite.keys import derive_key
from megalite.native import native

Sample = TypeVar("Sample")
MegatronSample = dict[str, np.ndarray | int]
UNSCORED = -1  # the label of a token that takes no loss


@dataclass
class Packed:
    """A micro-batch with no padding: its samples' tokens end to end, and their shapes."""

    tensors: dict[str, torch.Tensor]
    shapes: Sequence[tuple[int, ...]]
    counts: dict[str, int]  # for each named sum that forward_step returns, how many things it sums

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.tensors[name]

    def to(self, device: torch.device) -> Self:
        """Without waiting for the device, where the tensors are pinned."""
        moved = {name: tensor.to(device, non_blocking=True) for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, tensors=moved)

    @property
    def num_tokens(self) -> int:
        return sum(map(math.prod, self.shapes))


def pack_tokens(parts: Mapping[str, Sequence[np.ndarray]], labels: Sequence[np.ndarray] | None = None) -> Packed:
    """Each of `parts`, end to end as `[tokens]`. `scored` indexes those with a label, and `labels` has these."""
    arrays = {name: np.concatenate([one.ravel() for one in part], dtype=np.int64) for name, part in parts.items()}
    if labels is not None:
        all_labels = np.concatenate([one.ravel() for one in labels], dtype=np.int64)
        arrays["scored"] = np.flatnonzero(all_labels != UNSCORED)
        arrays["labels"] = all_labels[arrays["scored"]]
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return Packed(tensors, [one.shape for one in parts["tokens"]], {})


def pad(values: np.ndarray, length: int, filler: int) -> np.ndarray:
    padded = np.full(length, filler, np.int64)
    padded[: len(values)] = values
    return padded


def pad_labels(labels: np.ndarray, length: int) -> MegatronSample:
    """With the two masks that Megatron's scripts expect beside them."""
    return {
        "labels": pad(labels, length, UNSCORED),
        "loss_mask": pad(labels != UNSCORED, length, 0),
        "padding_mask": pad(np.ones_like(labels), length, 0),
    }


class Samples(ABC, Generic[Sample]):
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

    def __getitem__(self, index: int) -> MegatronSample:
        return self.to_megatron(self.make_sample(index))

    @abstractmethod
    def make_sample(self, index: int) -> Sample: ...

    @abstractmethod
    def pack(self, samples: Sequence[Sample]) -> Packed: ...

    @abstractmethod
    def to_megatron(self, sample: Sample) -> MegatronSample:
        """With the keys and the padding that Megatron's scripts expect."""

    @abstractmethod
    def name(self, index: int) -> str:
        """The name of the item that sample `index` comes from."""

    @property
    def losses(self) -> tuple[str, ...]:
        """The names of the sums that training minimises. The loop totals their counts before the backward pass."""
        return ("lm loss",)

    def cost(self, index: int) -> float:
        """How much work a sample is beside the others, if that can be told without building it."""
        return 1.0

    def locate(self, index: int) -> tuple["Samples[Sample]", int]:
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


class Mixture(Samples[Sample]):
    """Several datasets as one: drawn by weight, or, with no weights, each item once an epoch."""

    PERIOD = 1 << 17  # the blend repeats after this many samples, so it does not depend on the run's length

    def __init__(self, parts: Sequence[Samples[Sample]], weights: Sequence[float], order: Order) -> None:
        self.starts = list(accumulate((part.num_items for part in parts), initial=0))
        fingerprint = "+".join(part.fingerprint for part in parts)
        super().__init__(self.starts[-1], f"{fingerprint}@{weights}" if weights else fingerprint)
        self.parts = parts
        self.weights = weights
        self.order = order
        self.one_per_call = parts[0].one_per_call
        if weights:
            shares = [weight / sum(weights) for weight in weights]
            self.part_of, self.index_in_part = native.build_blending_indices(shares, self.PERIOD)
            self.per_period = np.bincount(self.part_of, minlength=len(parts))

    @property
    def losses(self) -> tuple[str, ...]:
        return self.parts[0].losses

    def locate(self, index: int) -> tuple[Samples[Sample], int]:
        if self.weights:
            periods, place = divmod(index, self.PERIOD)
            which = self.part_of[place]
            return self.parts[which], periods * int(self.per_period[which]) + int(self.index_in_part[place])
        place = self.order.item(index, self.num_items)
        which = bisect.bisect_right(self.starts, place) - 1
        part = self.parts[which]
        return part, index // self.num_items * part.num_items + place - self.starts[which]

    def make_sample(self, index: int) -> Sample:
        part, index = self.locate(index)
        return part.make_sample(index)

    def pack(self, samples: Sequence[Sample]) -> Packed:
        return self.parts[0].pack(samples)

    def to_megatron(self, sample: Sample) -> MegatronSample:
        return self.parts[0].to_megatron(sample)

    def name(self, index: int) -> str:
        part, index = self.locate(index)
        return part.name(index)

    def cost(self, index: int) -> float:
        part, index = self.locate(index)
        return part.cost(index)
