"""Megatron's named timers. A script's own read the host's clock, and never wait for the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megalite.messages import UserError


class Timer:
    def __init__(self, name: str) -> None:
        self.name = name
        self.seconds = 0.0
        self.started: float | None = None

    def start(self) -> None:
        self.started = time.perf_counter()

    def stop(self) -> None:
        if self.started is None:
            raise UserError(f"the timer {self.name!r} was stopped, but not started. Call .start() first.")
        self.seconds += time.perf_counter() - self.started
        self.started = None

    def elapsed(self, reset: bool = True) -> float:
        seconds = self.seconds
        if reset:
            self.seconds = 0.0
        return seconds


class Timers(dict[str, Timer]):
    def __call__(self, name: str) -> Timer:
        return self.setdefault(name, Timer(name))

    @contextmanager
    def part(self, name: str, device: torch.device) -> Iterator[None]:
        """Time a part of a step for `--profile`, waiting for the device so that its work counts here."""
        self(name).start()
        with torch.profiler.record_function(name):
            yield
        if device.type == "cuda":
            torch.cuda.synchronize()
        self(name).stop()

    def __str__(self) -> str:
        return ", ".join(f"{name} {timer.seconds:.2f} s" for name, timer in self.items())


_timers = Timers()


def get_timers() -> Timers:
    """`get_timers()("name")` has `.start()` and `.stop()`. A run prints rank 0's totals when it ends."""
    return _timers
