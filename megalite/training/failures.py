"""When a rank raises, dies or hangs, the whole job ends soon, and the first cause is shown once."""

import itertools
import os
import re
import signal
import socket
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import NoReturn

import torch
import torch.distributed as dist

from megalite.messages import UserError, print_error
from megalite.mpu.grid import get_grid

_OUT_OF_MEMORY = (
    "out of memory. These help, and leave the run the same: a lower --micro-batch-size, --recompute-activations, "
    "--use-distributed-optimizer (with several data-parallel ranks), a higher --tensor-model-parallel-size or "
    "--pipeline-model-parallel-size. So does a lower --max-tokens or --seq-length, which changes it."
)
_FIRST_NODE = "lost contact with the job's first node."
_LOST_PEER = re.compile(r"gloo|Connection (closed|reset)|Timed out|Broken pipe|NCCL")
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(sysconfig.get_path("stdlib"), "threading.py")))
_uses = itertools.count()
_POLL_SECONDS = 0.5
SILENT_POLLS = 120  # A node that loses power or its network closes no connection.


def explain(error: BaseException) -> str | None:
    """The one message for a failure that needs no traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return _OUT_OF_MEMORY
    return "interrupted." if isinstance(error, KeyboardInterrupt) else None


def clone_store(store: dist.Store) -> dist.Store:
    """Another connection to the job's store."""
    return store.clone() if int(os.environ.get("WORLD_SIZE", 1)) > 1 else store  # type: ignore[attr-defined]


def _give_up(cause: str) -> NoReturn:
    with suppress(OSError):  # the terminal may have gone too
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print_error(cause)
    os._exit(1)


def follow_launcher() -> None:
    """Under torchrun, end this process when torchrun ends: before training, during it or after it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    launcher = os.getppid()
    cause = "torchrun was killed, so its workers stop too."

    def follow() -> None:
        while os.getppid() == launcher:
            time.sleep(_POLL_SECONDS)
        _give_up(cause)

    threading.Thread(target=follow, name="megalite-launcher", daemon=True).start()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # It may have gone while we imported PyTorch, which would then wait half an hour for its store.
        try:
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 10).close()
        except ConnectionRefusedError:
            _give_up(cause)
        except OSError:
            pass  # PyTorch tries for longer, and says what is wrong


class Watch:
    """Guards a job of several ranks. They talk through the store, which works when the process groups no longer do."""

    def __init__(self, store: dist.Store, before_exit: Callable[[], None]) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        # A connection of its own: the main thread may be blocked on the other.
        self.store = dist.PrefixStore(f"watch/{next(_uses)}", clone_store(store))
        self.store.set_timeout(timedelta(seconds=SILENT_POLLS * _POLL_SECONDS))
        self.before_exit = before_exit
        self.timeout: float | None = None  # seconds
        self.last_progress = time.monotonic()
        self.main_thread = threading.get_ident()
        self.done = threading.Event()
        self.failing = threading.Lock()

    def start_timing(self, seconds: float) -> None:
        """Not before training starts, since indexing data may take hours."""
        self.note_progress()
        self.timeout = seconds

    def note_progress(self) -> None:
        self.last_progress = time.monotonic()

    def __enter__(self) -> "Watch":
        if self.ranks > 1:
            threading.Thread(target=self._watch, name="megalite-watch", daemon=True).start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            try:
                get_grid().world.barrier()  # a rank that is done waits to hear that all are
            except RuntimeError as late_error:
                error = late_error
        if error is None or isinstance(error, SystemExit) or self.ranks == 1:
            self.done.set()
            return
        with suppress(ValueError):  # off the main thread
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun sends it as soon as any rank has died
        self._fail(lambda: self._describe(error), traceback.extract_tb(error.__traceback__))

    def _describe(self, error: BaseException) -> str:
        message = explain(error)
        if message:
            return message
        if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
            return f"rank {self.rank} lost contact with another ({str(error).splitlines()[0]})\n{self._whereabouts()}"
        return f"rank {self.rank} raised:\n{''.join(traceback.format_exception(error))}"

    def _watch(self) -> None:
        """Each rank counts up a pulse in the store, and watches that of its neighbour."""
        neighbour = (self.rank + 1) % self.ranks
        last_pulse = 0
        silent_polls = 0
        asker = futures.ThreadPoolExecutor(1)  # a call to a store that has fallen silent never returns

        def ask() -> tuple[int, bool]:
            self.store.add(f"pulse/{self.rank}", 1)
            return self.store.add(f"pulse/{neighbour}", 0), self.store.check(["failures"])

        while not self.done.wait(_POLL_SECONDS):
            if self.timeout and time.monotonic() - self.last_progress > self.timeout:
                minutes = self.timeout / 60
                self._fail_with_places(
                    f"timed out: no progress in {minutes:g} minutes (--distributed-timeout-minutes)."
                )
            answer = asker.submit(ask)
            if not any(futures.wait([answer], _POLL_SECONDS).done for _ in range(SILENT_POLLS)):
                _give_up(_FIRST_NODE)
            try:
                pulse, failed = answer.result()
                silent_polls = silent_polls + 1 if self.timeout and pulse == last_pulse else 0
                last_pulse = pulse
            except RuntimeError:
                failed = not self.done.wait(1.0)  # the store's host may just have finished first
            if failed:
                self._fail(lambda: _FIRST_NODE)
            if silent_polls > SILENT_POLLS:
                self._fail_with_places(f"rank {neighbour} gave no sign of life for {SILENT_POLLS * _POLL_SECONDS:g} s.")

    def _fail_with_places(self, cause: str) -> NoReturn:
        self._fail(lambda: f"{cause}\n{self._whereabouts()}")

    def _fail(self, describe: Callable[[], str], stack: traceback.StackSummary | None = None) -> NoReturn:
        """The first rank to come here speaks. The others wait for that, or the launcher might end it mid-sentence."""
        self.failing.acquire()
        threading.Timer(30, _give_up, [_FIRST_NODE]).start()  # if it was that, the store will block us
        stack = stack or traceback.extract_stack(sys._current_frames()[self.main_thread])
        frames = [frame for frame in reversed(stack) if not frame.filename.startswith(_LIBRARIES)][:4]
        place = " < ".join(f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})" for frame in frames)
        try:
            self.store.set(f"place/{self.rank}", place)
            is_first = self.store.add("failures", 1) == 1
        except RuntimeError:
            is_first = os.environ.get("LOCAL_RANK", "0") == "0"
        with suppress(RuntimeError, OSError):
            if is_first:
                print_error(describe())
                self.store.set("reported", "")
            self._wait_for(["reported"], 10.0)
        with suppress(OSError):
            self.before_exit()
            sys.stdout.flush()
        os._exit(1)  # a normal exit would wait on process groups whose peers are gone

    def _wait_for(self, keys: list[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _whereabouts(self) -> str:
        keys = [f"place/{rank}" for rank in range(self.ranks)]
        ranks_at: dict[str, list[str]] = {}
        with suppress(RuntimeError):
            self._wait_for(keys, 2.0)
            for rank, key in enumerate(keys):
                place = f"in {self.store.get(key).decode()}" if self.store.check([key]) else "no answer: dead or frozen"
                ranks_at.setdefault(place, []).append(str(rank))
        return "\n".join(f"  rank {', '.join(ranks)}: {place}" for place, ranks in ranks_at.items())
