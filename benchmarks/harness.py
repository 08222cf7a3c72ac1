"""Times whole training steps. Each contender gets a fresh process, so that its memory and its start are its own."""

import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib import import_module
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from megalite.config.command_line import parse_command_line
from megalite.config.settings import Settings
from megalite.data.loader import batch_ranges
from megalite.data.samples import MegatronSample, Samples
from megalite.kernels.device import DTYPES, measure_matmul_flops, peak_flops, read_clock
from megalite.specs import find_spec
from megalite.tokenizer.lists import NullTokenizer
from megalite.training.job import join_job
from megalite.training.profile import list_largest
from megalite.training.speed import PLAIN_BATCHES, make_trainer, take_plain_steps, take_steps

WARM_UP = 4  # steps on a GPU; a compiled peer also sees each of its batches once
SPANS = 15
OURS = "megalite"


class Work(NamedTuple):
    """Of a step."""

    tokens: float
    flops: float = 0.0  # 0 for a peer


Peer = Callable[[Settings, Samples, bool], Iterator[Work]]  # the last argument says whether to compile
MakeModel = Callable[[Settings], nn.Module]
Collate = Callable[[list[MegatronSample]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Case:
    name: str
    device: str
    script: str
    flags: str
    make_samples: Callable[[Settings], Samples]
    peers: Mapping[str, Peer]
    compiled: tuple[bool, ...] = (False, True)
    threads: int | None = None
    decided: Mapping[str, object] = field(default_factory=dict)  # the settings that real data would decide

    @property
    def contenders(self) -> list[tuple[str, bool]]:
        return [(name, compiled) for name in (*self.peers, OURS) for compiled in self.compiled]


@dataclass
class Result:
    tokens_per_second: float
    step_seconds: float
    flops_per_token: float
    peak_bytes: int
    first_step: float  # seconds
    peak_flops: float
    matmul_flops: float


_turns: Iterator[Result | None]  # in a contender's process


def measure(case: Case, contenders: Mapping[str, tuple[str, bool]], seconds: float) -> dict[str, Result]:
    """The contenders' spans take turns, so that a machine whose speed drifts treats them alike."""
    results = {}
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        waiting = {
            label: stack.enter_context(ProcessPoolExecutor(1, spawn, _enter, (case, name, compiled, seconds)))
            for label, (name, compiled) in contenders.items()
        }
        while waiting:
            for label, process in list(waiting.items()):
                try:
                    result = process.submit(_take_turn).result()
                except (ImportError, torch.OutOfMemoryError) as error:
                    print(f"{case.name}: {label} is not timed: {str(error).splitlines()[0]}")
                    del waiting[label]
                    continue
                if result:
                    results[label] = result
                    del waiting[label]
    return results


def _enter(case: Case, name: str, compiled: bool, seconds: float) -> None:
    global _turns
    _turns = _measure(case, name, compiled, seconds)


def _take_turn() -> Result | None:
    return next(_turns)


def _measure(case: Case, name: str, compiled: bool, seconds: float) -> Iterator[Result | None]:
    started = time.perf_counter()
    is_ours = name == OURS
    device = torch.device(case.device)
    on_gpu = device.type == "cuda"
    if case.threads:
        torch.set_num_threads(case.threads)
    compile_flag = "--compile" if compiled and is_ours else "--no-compile"
    settings = settle(case.script, f"{case.flags} --device {case.device} {compile_flag} --lr 1e-4".split())
    settings = settings.replace(**case.decided)
    if on_gpu and not is_ours:
        torch.backends.cuda.enable_cudnn_sdp(True)  # a peer keeps PyTorch's default, from before it compiles
    samples = case.make_samples(settings)
    steps = our_steps(case.script, settings, samples) if is_ours else case.peers[name](settings, samples, compiled)
    next(steps)
    first_step = time.perf_counter() - started
    warm_up = WARM_UP + (PLAIN_BATCHES if compiled and not is_ours else 0)
    list(islice(steps, warm_up if on_gpu or case.threads else 1))

    spans = []
    with torch.compiler.set_stance("fail_on_recompile" if is_ours else "default"):
        for _ in range(SPANS):
            yield None
            spans.append(_time_span(steps, device, seconds / SPANS))
    if is_ours and compiled and on_gpu:
        with torch.profiler.profile() as profiler:
            list(islice(steps, 3))
        print(f"{case.name}: megalite's largest kernels\n{list_largest(profiler, True, 3)}", flush=True)

    dtype = DTYPES[settings.speed.precision or "fp32"]
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    matmul = max(measure_matmul_flops(device, dtype, 0.3) for _ in range(3))
    every_step = [step for done, _ in spans for step in done]
    yield Result(
        tokens_per_second=statistics.median(sum(step.tokens for step in done) / took for done, took in spans),
        step_seconds=statistics.median(took / len(done) for done, took in spans),
        flops_per_token=sum(step.flops for step in every_step) / sum(step.tokens for step in every_step),
        peak_bytes=torch.cuda.max_memory_allocated() if on_gpu else resident,
        first_step=first_step,
        peak_flops=peak_flops(device, dtype) if on_gpu else matmul,
        matmul_flops=matmul,
    )


def _time_span(steps: Iterator[Work], device: torch.device, seconds: float) -> tuple[list[Work], float]:
    started = read_clock(device)
    done = [next(steps)]
    while time.perf_counter() - started < seconds:
        done.append(next(steps))
    return done, read_clock(device) - started


def settle(script: str, flags: list[str]) -> Settings:
    """The tokenizer is one of `--vocab-size` ids, for the models that take any."""
    settings = join_job(parse_command_line(flags, None, import_module(script).DEFAULTS))
    spec = find_spec(settings.model_type)
    if spec and spec.tokenizer_type:
        return settings
    size = (settings.tokenizing.vocab_size or 30522) - 4  # the special tokens are added
    return settings.replace(tokenizer=NullTokenizer({"type": "NullTokenizer", "size": size}))


def our_steps(script: str, settings: Settings, samples: Samples) -> Iterator[Work]:
    samples.packed = True
    for step in take_steps(make_trainer(script, settings), samples):
        yield Work(step.totals["tokens"], math.nan if step.update.skipped else step.totals["flops"])


def plain_steps(make_model: MakeModel, settings: Settings, samples: Samples, compiled: bool) -> Iterator[Work]:
    return map(Work, take_plain_steps(make_model(settings), settings, samples, compiled))


def library_steps(
    make_model: MakeModel, collate: Collate, settings: Settings, samples: Samples, compiled: bool
) -> Iterator[Work]:
    """Another library's model at its usual best: fp32 weights under autocast, clipping and fused AdamW."""
    device = settings.layout.device
    model = make_model(settings).to(device).train()
    batches = []
    for indices in islice(batch_ranges(settings.length), PLAIN_BATCHES):
        inputs = [torch.as_tensor(array).to(device) for array in collate([samples[index] for index in indices])]
        batches.append((inputs, samples.pack([samples.make_sample(index) for index in indices]).num_tokens))
    optimizer = torch.optim.AdamW(model.parameters(), settings.optimizer.lr, fused=True)
    forward = torch.compile(model) if compiled else model
    for inputs, tokens in cycle(batches):
        with torch.autocast(device, torch.bfloat16, enabled=settings.speed.bf16):
            loss = forward(*inputs)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), settings.optimizer.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        yield Work(tokens)


def stack(samples: list[MegatronSample], key: str) -> np.ndarray:
    return np.stack([np.asarray(sample[key]) for sample in samples])
