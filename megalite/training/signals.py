"""Requests to stop. A rank only notes one; the ranks agree on it in the sum that ends each step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_STARTED = time.monotonic()  # near enough the start of the process, which is what a scheduler counts from


class Stop:
    def __init__(self, minutes: float | None) -> None:
        self.deadline = None if minutes is None else _STARTED + 60 * minutes
        self.signal: str | None = None

    @property
    def reason(self) -> str | None:
        return self.signal or (
            "--exit-duration-in-mins" if self.deadline and time.monotonic() > self.deadline else None
        )

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        on_main = threading.current_thread() is threading.main_thread()
        caught = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1) if on_main else ()
        before = {number: signal.signal(number, self._note) for number in caught}
        try:
            yield
        finally:
            # Once asked to stop, the process may be asked again on its way out: torchrun forwards what Slurm sent.
            for number, handler in before.items():
                signal.signal(number, signal.SIG_IGN if self.signal and number != signal.SIGINT else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.signal == "SIGINT" and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C means now
        self.signal = signal.Signals(number).name
