"""Requests to stop. A rank only notes one; the ranks agree on it in the sum that ends each step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from megalite.messages import output_is_closed

_started = time.monotonic()  # near enough the start of the process, which is what a scheduler counts from
_CAUGHT = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


def restart_clock() -> None:
    """For a process that makes several runs."""
    global _started
    _started = time.monotonic()


class Stop:
    def __init__(self, minutes: float | None) -> None:
        self.deadline = None if minutes is None else _started + 60 * minutes
        self.signal: signal.Signals | None = None

    @property
    def reason(self) -> str | None:
        if self.signal:
            return self.signal.name
        if self.deadline and time.monotonic() > self.deadline:
            return "--exit-duration-in-mins"
        return "the end of its output's reader" if output_is_closed() else None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in _CAUGHT} if on_main_thread else {}
        try:
            yield
        finally:
            for number, handler in before.items():
                # Once asked to stop, the process may be asked again on its way out: torchrun forwards what Slurm sent.
                ignores = self.signal not in (None, signal.SIGINT) and number != signal.SIGINT
                signal.signal(number, signal.SIG_IGN if ignores else handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C means now
        self.signal = signal.Signals(number)
