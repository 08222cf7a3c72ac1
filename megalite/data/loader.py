"""One rank's micro-batches of each global batch."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import default_collate

from megalite.config.groups import LengthSettings
from megalite.data.samples import Packed, Samples
from megalite.data.threads import map_ahead
from megalite.keys import derive_key


class Dataset(Protocol):
    """Ours, or anything of the user's with a length and indexing."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass
class MicroBatch:
    samples: Sequence[int]  # their indices in the split
    in_step: bool  # every replica runs a micro-batch of this size now, so they may average over each other
    data: Any  # what forward_step draws; None where it must come by broadcast_data

    @property
    def num_tokens(self) -> int:
        """0 for a batch of the user's own that has none of the usual keys."""
        if isinstance(self.data, Packed):
            return self.data.num_tokens
        if not isinstance(self.data, dict):
            return 0
        mask = self.data.get("padding_mask")
        if isinstance(mask, torch.Tensor):
            return int(mask.sum())
        tokens = next((self.data[key] for key in ("text", "tokens", "input_ids") if key in self.data), None)
        return tokens.numel() if isinstance(tokens, torch.Tensor) else 0


@dataclass
class Batch:
    samples: range  # of the whole global batch
    micro_batches: list[MicroBatch]  # this replica's


def count_items(dataset: Dataset | None) -> int:
    """The length of one pass over a dataset."""
    if dataset is None:
        return 0
    return dataset.num_items if isinstance(dataset, Samples) else len(dataset)


def batch_ranges(length: LengthSettings, start: int = 0, epoch: int | None = None) -> Iterator[range]:
    """Global batches from sample `start` on. Given the length of an epoch, none crosses the end of one."""
    sizes = length.batch_sizes
    while True:
        stop = start + sizes.size_after(start)
        if epoch:
            stop = min(stop, (start // epoch + 1) * epoch)
        yield range(start, stop)
        start = stop


def balance(samples: Sequence[int], costs: Sequence[float], replicas: int) -> list[list[int]]:
    """Each replica gets its usual number of samples. The costliest go first, each to whoever has the least work."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    loads = [(0.0, replica) for replica in range(min(replicas, len(samples)))]  # of the replicas that have room
    for cost, sample in sorted(zip(costs, samples, strict=True), key=lambda pair: -pair[0]):
        load, replica = heapq.heappop(loads)
        shares[replica].append(sample)
        if len(shares[replica]) < len(samples[replica::replicas]):
            heapq.heappush(loads, (load + cost, replica))
    return shares


@dataclass
class Loader:
    dataset: Dataset
    micro_batch_size: int
    seed: int
    device: torch.device
    workers: int = 0
    replica: int = 0
    replicas: int = 1
    draws: bool = True  # False off tensor rank 0, where a Megatron-style script gets its data by broadcast_data

    def batches(self, ranges: Iterable[range]) -> Iterator[Batch]:
        # A user's dataset may draw from the global generators, so it is read on this thread, seeded for each sample.
        workers = self.workers if isinstance(self.dataset, Samples) else 0
        for batch in map_ahead(self._build, ranges, workers):
            for micro in batch.micro_batches:
                if isinstance(micro.data, Packed):
                    micro.data = micro.data.to(self.device)
            yield batch

    def _build(self, samples: range) -> Batch:
        size = self.micro_batch_size
        if isinstance(self.dataset, Samples) and self.dataset.one_per_call and not self.dataset.packed:
            size = 1
        shares = self._deal(samples, size)
        mine = shares[self.replica]
        micro_batches = []
        for start in range(0, len(mine), size):
            part = slice(start, start + size)
            in_step = len(shares[0][part]) == len(shares[-1][part])  # the longest share, and the shortest
            micro_batches.append(MicroBatch(mine[part], in_step, self._collate(mine[part])))
        return Batch(samples, micro_batches)

    def _deal(self, samples: range, size: int) -> list[list[int]]:
        """Each replica's samples."""
        dataset = self.dataset
        is_packed = isinstance(dataset, Samples) and dataset.packed
        if not is_packed and size > 1 and len(samples) % (size * self.replicas) == 0:
            # The loss is then a mean of the micro-batches' means, so every layout must make the same micro-batches.
            by_turn = np.array(samples).reshape(-1, self.replicas, size)
            return [by_turn[:, replica].ravel().tolist() for replica in range(self.replicas)]
        if isinstance(dataset, Samples) and (self.replicas > 1 or len(samples) > size > 1):
            return balance(samples, [dataset.cost(index) for index in samples], self.replicas)
        return balance(samples, [1.0] * len(samples), self.replicas)

    def _collate(self, indices: Sequence[int]) -> object:
        dataset = self.dataset
        if isinstance(dataset, Samples) and dataset.packed:
            packed = dataset.pack([dataset.make_sample(index) for index in indices])
            if self.device.type == "cuda":
                with torch.cuda.device(self.device):  # a new thread would start a context on GPU 0
                    packed.tensors = {name: tensor.pin_memory() for name, tensor in packed.tensors.items()}
            return packed
        return default_collate([self._draw(index) for index in indices]) if self.draws else None

    def _draw(self, index: int) -> object:
        if isinstance(self.dataset, Samples):
            return self.dataset[index]
        seed_generators(derive_key(self.seed, "user sample", index))
        return self.dataset[index % len(self.dataset)]


def seed_generators(key: int) -> None:
    """Seed the global generators that a user's code may draw from."""
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(key)
