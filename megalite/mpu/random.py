"""Randomness that depends on what is computed, never on where: weights by name, dropout by sample and position."""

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
    seed_generators(derive_key(seed, "forward", micro_batch.samples[0], stage_place()[0]))
    _current = micro_batch
    try:
        yield
    finally:
        _current = None


def current_micro_batch() -> MicroBatch | None:
    return _current


def token_keys(seed: int, lengths: Sequence[int], device: torch.device) -> Tensor:
    """int32 `[tokens]`: a hash of the seed, each token's sample and its position there.

    Outside the training loop nobody has named the samples, so the keys come from torch's generator, like any dropout.
    """
    if _current is None:
        starts = [int(torch.randint(2**62, ())) for _ in lengths]
    else:  # a script may cut its samples into several sequences each
        samples, each = _current.samples, -(-len(lengths) // len(_current.samples))
        starts = [derive_key(seed, "dropout", samples[i // each], i % each) for i in range(len(lengths))]
    parts = [np.arange(length, dtype=np.uint64) + np.uint64(key) for key, length in zip(starts, lengths, strict=True)]
    z = np.concatenate(parts) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)  # SplitMix64's finalizer
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return to_device(torch.from_numpy((z >> np.uint64(32)).astype(np.uint32).view(np.int32)), device)
