"""How cost grows with AFT's length and falls with context ranks, and a rank of 512: `python -m benchmarks.memory`."""

import os
import resource
import subprocess
import sys
import time
import timeit
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import text
from benchmarks.harness import settle
from megalite.config import Settings
from megalite.data.loader import batch_ranges
from megalite.data.samples import Samples
from megalite.messages import print_rank_0
from megalite.model.msa.plain import make_random_samples
from megalite.model.msa.settings import MSASettings
from megalite.mpu.grid import get_grid
from megalite.training.speed import make_trainer

_DATA: dict[str, Callable[[Settings], Samples]] = {
    "pretrain_msa": make_random_samples,
    "pretrain_bert": text.sequences,
    "pretrain_aft": text.windows,
}
_DEEP = "--max-length 256 --num-layers 4 --hidden-size 64 --device cpu"


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made inside held at once, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.held = self.peak = 0

    def reset(self) -> None:
        self.peak = self.held

    def _free(self, key: int) -> None:
        self.held -= self.sizes.pop(key)

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.held)
        return result


def step_of(script: str, flags: list[str]) -> tuple[Settings, Callable[[], object]]:
    """A job's settings, and a function that takes its next step on samples that are as large as they allow."""
    settings = settle(script, flags if script == "pretrain_msa" else [*flags, "--vocab-size", "1000"])
    samples = _DATA[script](settings)
    samples.packed = True
    trainer = make_trainer(script, settings)
    batches = trainer.batches(samples, batch_ranges(settings.length))
    return settings, lambda: trainer.finish_step(trainer.start_step(1, samples, batches))


def one_step(flags: list[str]) -> None:
    with PeakMemory() as memory:
        settings, step = step_of("pretrain_msa", flags)
        memory.reset()
        before = memory.held
        started = time.perf_counter()
        step()
    peak = max(get_grid().world.gather_objects(memory.peak - before)) / 2**20
    msa = settings[MSASettings]
    shape = f"{msa.max_tokens // msa.max_length:,} x {msa.max_length}, context {settings.layout.context_parallel_size}"
    seconds = time.perf_counter() - started
    print_rank_0(f"{shape}: {peak:,.0f} MiB of activations a rank, {seconds:.0f} s")


def one_rank_of_512() -> None:
    """PyTorch's fake process group moves no data, so the numbers mean nothing: the shapes and the memory are real."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ["WORLD_SIZE"] = "512"
    dist.init_process_group("fake", rank=0, world_size=512, store=FakeStore())
    flags = "--preset 1b --max-tokens 1024 --max-length 64 --tensor-model-parallel-size 8 --context-parallel-size 2"
    started = time.perf_counter()
    _, step = step_of("pretrain_msa", f"{flags} --sequence-parallel --use-distributed-optimizer --device cpu".split())
    step()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"1b, a rank of 512: a first step after {time.perf_counter() - started:.0f} s, in {peak:.1f} GiB")


def aft_scaling() -> None:
    for variant in ("simple", "local"):
        figures = []
        for length in (1024, 10240):
            flags = f"--aft-variant {variant} --seq-length {length} --num-layers 2 --hidden-size 128 --device cpu"
            step = step_of("pretrain_aft", flags.split())[1]
            seconds = min(timeit.repeat(step, number=1, repeat=6))
            with PeakMemory() as memory:
                step()
            figures.append((seconds, memory.peak))
        time_ratio, memory_ratio = (long / short for short, long in zip(*figures, strict=True))
        print(f"AFT-{variant}, ten times the length: {time_ratio:.1f} times the time, {memory_ratio:.1f} the memory")


def main() -> None:
    aft_scaling()
    for rows, ranks in ((128, 1), (128, 2), (128, 4), (1024, 4)):
        flags = f"{_DEEP} --max-tokens {256 * rows} --context-parallel-size {ranks}"
        launch = f"-m torch.distributed.run --standalone --nproc_per_node={ranks} -m benchmarks.memory {flags}"
        subprocess.run([sys.executable, *launch.split()], check=True)
    one_rank_of_512()


if __name__ == "__main__":
    one_step(sys.argv[1:]) if "RANK" in os.environ else main()
