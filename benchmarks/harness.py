"""Times whole training steps. Each contender gets a fresh process, so that its memory and its start are its own."""

import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from megalite.config import Config, parse_args, set_args
from megalite.data.loader import batch_ranges
from megalite.data.samples import Samples
from megalite.kernels.device import matmul_flops, peak_flops
from megalite.training.job import join_job
from megalite.training.profile import largest
from megalite.training.trainer import Trainer

WARM_UP = 4  # steps on a GPU; a compiled peer also sees each of its batches once
SPANS = 15
PEER_BATCHES = 24  # built beforehand, so a peer pays nothing for its data

_turns: Iterator[Any]  # in a contender's process

Peer = Callable[[Config, Samples], tuple[nn.Module, Callable[[list[dict[str, Any]]], Any]]]


@dataclass(frozen=True)
class Case:
    """`peers` build a model whose forward gives the loss, and a function from samples to its arguments."""

    name: str
    device: str
    script: str
    flags: str
    data: Callable[[Config], Samples]
    peers: Mapping[str, Peer]
    compiled: tuple[bool, ...] = (False, True)

    @property
    def contenders(self) -> list[tuple[str, bool]]:
        return [(name, compiled) for name in (*self.peers, "megalite") for compiled in self.compiled]


@dataclass
class Result:
    tokens_per_second: float
    flops_per_token: float  # 0 for a peer
    peak_bytes: int
    first_step: float  # seconds
    peak_flops: float
    matmul_flops: float


def measure(case: Case, contenders: Mapping[str, tuple[str, bool]], seconds: float) -> dict[str, Result]:
    """The contenders' spans take turns, so that a machine whose speed drifts treats them alike."""
    results, spawn = dict[str, Result](), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        waiting = {
            label: stack.enter_context(ProcessPoolExecutor(1, spawn, _enter, (case, *contender, seconds)))
            for label, contender in contenders.items()
        }
        while waiting:
            for label, process in list(waiting.items()):
                try:
                    if (result := process.submit(_advance).result()) is None:
                        continue
                    results[label] = result
                except (ImportError, torch.OutOfMemoryError) as error:
                    print(f"{case.name}: {label} is not timed: {str(error).splitlines()[0]}")
                del waiting[label]
    return results


def _enter(*arguments: Any) -> None:
    global _turns
    _turns = _measure(*arguments)


def _advance() -> Result | None:
    return next(_turns)


def _measure(case: Case, name: str, compiled: bool, seconds: float) -> Iterator[Result | None]:
    started, ours = time.perf_counter(), name == "megalite"
    flags = f"{case.flags} --device {case.device} --{'' if compiled and ours else 'no-'}compile --lr 1e-4"
    (config, dtype), device = settle(case.script, flags.split()), torch.device(case.device)
    data = case.data(config)
    steps = (
        our_steps(case.script, config, data, dtype) if ours else _peer_steps(case.peers[name], config, data, compiled)
    )
    next(steps)
    first_step = time.perf_counter() - started
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(not ours)  # a peer keeps PyTorch's default
    list(islice(steps, 1 if device.type == "cpu" else WARM_UP + PEER_BATCHES * (compiled and not ours)))
    rates, tokens, flops = [], 0.0, 0.0
    with torch.compiler.set_stance("fail_on_recompile" if ours else "default"):
        for _ in range(SPANS):
            yield None
            start, before = _now(device), tokens
            while tokens == before or time.perf_counter() - start < seconds / SPANS:
                more_tokens, more_flops = next(steps)
                tokens, flops = tokens + more_tokens, flops + more_flops
            rates.append((tokens - before) / (_now(device) - start))
    if ours and compiled and device.type == "cuda":
        with torch.profiler.profile() as profiler:
            list(islice(steps, 3))
        print(f"{case.name}: megalite's largest kernels\n{largest(profiler, True, 3)}", flush=True)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else resident
    rate = max(matmul_flops(device, dtype, 0.3) for _ in range(3))
    known = peak_flops(device, dtype) if device.type == "cuda" else rate
    yield Result(statistics.median(rates), flops / tokens, peak, first_step, known, rate)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def settle(script: str, flags: list[str]) -> tuple[Config, torch.dtype]:
    set_args(config := parse_args(flags, None, import_module(script).DEFAULTS))
    return config, join_job(config)


def our_steps(script: str, config: Config, data: Samples, dtype: torch.dtype) -> Iterator[tuple[float, float]]:
    """The real loader and the real step. Each gives its tokens and its FLOPs."""
    functions, data.packed = import_module(script), True
    trainer = Trainer(config, functions.model_provider, functions.forward_step, dtype)
    steps = (trainer.step(data, batch) for batch in trainer.batches(data, batch_ranges(0, config.global_batch_size)))
    return ((step.totals["tokens"], math.nan if step.skipped else step.totals["flops"]) for step in steps)


def _peer_steps(peer: Peer, config: Config, data: Samples, compiled: bool) -> Iterator[tuple[float, float]]:
    """The usual best: fp32 weights under autocast, clipping and fused AdamW, with no wait for the device."""
    model, collate = peer(config, data)
    model.to(config.device).train()
    batches = []
    for indices in islice(batch_ranges(0, config.global_batch_size), PEER_BATCHES):
        samples = [data[index] for index in indices]
        inputs: list[Tensor] = [torch.as_tensor(array).to(config.device) for array in collate(samples)]
        batches.append((inputs, data.pack(samples).num_tokens))
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, fused=True)
    forward = torch.compile(model) if compiled else model
    for inputs, tokens in cycle(batches):
        with torch.autocast(config.device, torch.bfloat16, enabled=config.bf16):
            loss = forward(*inputs)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        yield tokens, 0.0
