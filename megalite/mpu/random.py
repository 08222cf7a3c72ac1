"""Randomness that depends on what is computed, never on where: weights by name, dropout by sample and position."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from megalite.data.loader import MicroBatch, seed_generators
from megalite.keys import derive_key
from megalite.mpu.data import to_device
from megalite.mpu.grid import stage_place

_current: MicroBatch | None = None


@contextmanager
def keyed_weights(seed: int, name: str) -> Iterator[None]:
    """What is built inside draws the same numbers on every rank and layout, and other numbers for another name."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_key(seed, "weights", name))
        yield


@contextmanager
def running(micro_batch: MicroBatch, seed: int) -> Iterator[None]:
    """Tell the model which samples it is about to see. The global generators are seeded too, for `nn.Dropout`."""
    global _current
    stage, _ = stage_place()
    seed_generators(derive_key(seed, "forward", micro_batch.samples[0], stage))
    _current = micro_batch
    try:
        yield
    finally:
        _current = None


def current_micro_batch() -> MicroBatch | None:
    return _current


def token_keys(seed: int, lengths: Sequence[int], device: torch.device) -> Tensor:
    """int32 `[tokens]`: a hash of the seed, each token's sample and its position there."""
    starts = _sequence_keys(seed, len(lengths))
    counters = [
        np.arange(length, dtype=np.uint64) + np.uint64(key) for key, length in zip(starts, lengths, strict=True)
    ]
    bits = np.concatenate(counters) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)  # SplitMix64's finalizer
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return to_device((bits >> np.uint64(32)).astype(np.uint32).view(np.int32), device)


def _sequence_keys(seed: int, sequences: int) -> list[int]:
    """Outside the training loop nobody has named the samples, so the keys come from torch's generator."""
    if _current is None:
        return [int(torch.randint(2**62, ())) for _ in range(sequences)]
    samples = _current.samples
    each = math.ceil(sequences / len(samples))  # a script may cut its samples into several sequences each
    return [derive_key(seed, "dropout", samples[number // each], number % each) for number in range(sequences)]
