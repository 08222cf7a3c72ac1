"""One rank's micro-batches of each global batch."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from megalite.config import Config
from megalite.data.samples import Packed, Samples
from megalite.data.threads import map_ahead
from megalite.keys import derive_key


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
        if isinstance(mask := self.data.get("padding_mask"), torch.Tensor):
            return int(mask.sum())
        tokens = next((self.data[key] for key in ("text", "tokens", "input_ids") if key in self.data), None)
        return tokens.numel() if isinstance(tokens, torch.Tensor) else 0


@dataclass
class Batch:
    samples: range  # of the whole global batch
    micro_batches: list[MicroBatch]  # this replica's


def num_items(dataset: Any) -> int:
    """The length of one pass over a dataset, ours or the user's."""
    return 0 if dataset is None else dataset.num_items if isinstance(dataset, Samples) else len(dataset)


def batch_ranges(start: int, size: int, epoch: int | None = None) -> Iterator[range]:
    """Global batches from sample `start` on. Given the length of an epoch, none crosses the end of one."""
    while True:
        stop = min(start + size, (start // epoch + 1) * epoch) if epoch else start + size
        yield range(start, stop)
        start = stop


def deal(samples: Sequence[int], costs: Sequence[float], replicas: int) -> list[list[int]]:
    """Each replica gets its usual number of samples. The dearest go first, each to whoever has the least work."""
    hands = [list[int]() for _ in range(replicas)]
    open_hands = [(0.0, replica) for replica in range(min(replicas, len(samples)))]
    for cost, sample in sorted(zip(costs, samples, strict=True), key=lambda pair: -pair[0]):
        load, replica = heapq.heappop(open_hands)
        hands[replica].append(sample)
        if len(hands[replica]) < len(samples[replica::replicas]):
            heapq.heappush(open_hands, (load + cost, replica))
    return hands


@dataclass
class Loader:
    dataset: Any
    config: Config
    device: torch.device
    replica: int = 0
    replicas: int = 1
    draws: bool = True  # False off tensor rank 0, where a Megatron-style script gets its data by broadcast_data

    def batches(self, ranges: Iterable[range]) -> Iterator[Batch]:
        # A user's dataset may draw from the global generators, so it is read on this thread, seeded for each sample.
        workers = self.config.num_workers if isinstance(self.dataset, Samples) else 0
        for batch in map_ahead(self._build, ranges, workers or 0):
            for micro in batch.micro_batches:
                if isinstance(micro.data, Packed):
                    micro.data = micro.data.to(self.device)
            yield batch

    def _build(self, samples: range) -> Batch:
        dataset = self.dataset
        alone = isinstance(dataset, Samples) and dataset.one_per_call and not dataset.packed
        size = 1 if alone else self.config.micro_batch_size
        weighed = isinstance(dataset, Samples) and (self.replicas > 1 or len(samples) > size > 1)
        hands = deal(samples, [dataset.cost(index) if weighed else 1 for index in samples], self.replicas)
        mine, longest, shortest = hands[self.replica], hands[0], hands[-1]
        micro_batches = []
        for cut in (slice(start, start + size) for start in range(0, len(mine), size)):
            in_step = len(longest[cut]) == len(shortest[cut])
            micro_batches.append(MicroBatch(mine[cut], in_step, self._collate(mine[cut])))
        return Batch(samples, micro_batches)

    def _collate(self, indices: Sequence[int]) -> Any:
        dataset = self.dataset
        if isinstance(dataset, Samples) and dataset.packed:
            packed = dataset.pack([dataset[index] for index in indices])
            if self.device.type == "cuda":
                with torch.cuda.device(self.device):  # a new thread would start a context on GPU 0
                    packed.tensors = {name: tensor.pin_memory() for name, tensor in packed.tensors.items()}
            return packed
        return default_collate([self._sample(index) for index in indices]) if self.draws else None

    def _sample(self, index: int) -> Any:
        if isinstance(self.dataset, Samples):
            return self.dataset[index]
        seed_generators(derive_key(self.config.seed, "user sample", index))
        return self.dataset[index % len(self.dataset)]


def seed_generators(key: int) -> None:
    """Seed the global generators that a user's code may draw from."""
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(key)
