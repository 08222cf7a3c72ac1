"""What a long run pays for its checkpoints, and whether its memory grows: `python -m benchmarks.long_run`."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil
import torch
from torch import Tensor

import pretrain_msa as script
from megalite import IterCounter
from megalite.checkpoint.saver import Saver
from megalite.mpu.grid import get_grid
from megalite.training import pretrain
from megalite.training.trainer import Trainer


def train(flags: str, forward_step: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        argv = f"{flags} --save {folder} --keep-checkpoints 2 --log-interval 1000".split()
        providers = script.train_valid_test_datasets_provider, script.model_provider
        pretrain(*providers, forward_step, args_defaults=script.DEFAULTS, argv=argv)


def pauses() -> str:
    """The paper's model on small samples, so that a step is short and any hold-up by the writer shows."""
    steps: dict[bool, list[float]] = {False: [], True: []}  # by whether a write is under way
    copies: list[float] = []
    paused: list[float] = []
    written: list[float] = []
    savers: set[Saver] = set()
    start_step = Trainer.start_step
    save = Saver.save
    write = Saver._write

    def timed(function: Any, times: list[float], *arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments, **options)
        times.append(time.perf_counter() - started)
        return result

    def timed_save(saver: Saver, held: Any, state: Any) -> None:
        def copy() -> list[Tensor]:
            return [one.tensor.to("cpu", copy=True) for one in held]

        held = list(held)
        savers.add(saver)
        saver.wait()
        copy()  # so that neither timing pays for fresh pages
        timed(copy, copies)
        timed(save, paused, saver, held, state)

    def timed_step(*arguments: Any, **options: Any) -> Any:
        is_writing = any(saver.thread.is_alive() for saver in savers if saver.thread)
        return timed(start_step, steps[is_writing], *arguments, **options)

    torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # a GPU's host has a core to spare for the writer
    flags = "--preset paper --max-tokens 64 --max-length 32 --train-iters 45 --save-interval 15 --eval-iters 0"
    with (
        mock.patch.object(Trainer, "start_step", timed_step),
        mock.patch.multiple(Saver, save=timed_save, _write=lambda *arguments: timed(write, written, *arguments)),
    ):
        train(flags, script.forward_step)
    median = statistics.median
    return (
        f"a plain copy to host memory takes {median(copies):.2f} s, the pause for a save {median(paused):.2f} s, and "
        f"the write behind it {median(written):.1f} s\na step takes {median(steps[False]):.2f} s; during a write, "
        f"{median(steps[True]):.2f} s and at most {max(steps[True]):.2f} s"
    )


def memory() -> str:
    sizes: dict[int, list[float]] = {}

    def forward_step(data: Iterator[Any], model: Any, given: Tensor | None) -> Any:
        sizes.setdefault(IterCounter.get_iter() // 1000, []).append(psutil.Process().memory_info().rss / 2**20)
        return script.forward_step(data, model, given)

    train("--num-layers 2 --max-tokens 1024 --train-iters 5000 --save-interval 100 --eval-interval 500", forward_step)
    medians = ", ".join(f"{statistics.median(sizes[thousand]):,.0f}" for thousand in range(5))
    return f"resident memory on the {get_grid().device.type}, the median of each 1,000 steps: {medians} MiB"


if __name__ == "__main__":
    print(memory(), pauses(), sep="\n")
