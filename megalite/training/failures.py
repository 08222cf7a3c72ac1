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
from typing import Any, NoReturn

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
SILENT_POLLS = 120  # of half a second. A node that loses power or its network closes no connection.


def explain(error: BaseException) -> str | None:
    """The one message for a failure that needs no traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return _OUT_OF_MEMORY
    return "interrupted." if isinstance(error, KeyboardInterrupt) else None


def _give_up(cause: str) -> NoReturn:
    with suppress(OSError):  # the terminal may have gone too
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print_error(cause)
    os._exit(1)


def follow_launcher() -> None:
    """Under torchrun, end this process when torchrun ends: before training, during it or after it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    launcher, cause = os.getppid(), "torchrun was killed, so its workers stop too."

    def follow() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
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
    """Guards a job. Ranks talk through the store, which works when the process groups no longer do."""

    def __init__(self, store: Any, before_exit: Callable[[], None]) -> None:
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        # A connection of its own: the main thread may be blocked on the other.
        self.store = dist.PrefixStore(f"watch/{next(_uses)}", store.clone() if self.ranks > 1 else store)
        self.store.set_timeout(timedelta(seconds=SILENT_POLLS / 2))
        self.before_exit = before_exit
        self.timeout: float | None = None  # seconds; set once training starts, as indexing data may take hours
        self.last_beat, self.main = time.monotonic(), threading.get_ident()
        self.done, self.failing = threading.Event(), threading.Lock()

    def beat(self) -> None:
        self.last_beat = time.monotonic()

    def __enter__(self) -> "Watch":
        if self.ranks > 1:
            threading.Thread(target=self._watch, name="megalite-watch", daemon=True).start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            try:
                get_grid().world.gather_objects(None)  # a rank that is done waits to hear that all are
            except RuntimeError as late:
                error, trace = late, late.__traceback__
        if error is None or isinstance(error, SystemExit):
            self.done.set()
        elif self.ranks > 1:
            with suppress(ValueError):  # off the main thread
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun sends it as soon as any rank has died
            self._fail(lambda: self._describe(error), traceback.extract_tb(trace))
        else:
            self.done.set()
            if message := explain(error):
                print_error(message)
                raise SystemExit(1) from None

    def _describe(self, error: BaseException) -> str:
        if message := explain(error):
            return message
        if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
            return f"rank {self.rank} lost contact with another ({str(error).splitlines()[0]})\n{self._whereabouts()}"
        return f"rank {self.rank} raised:\n{''.join(traceback.format_exception(error))}"

    def _watch(self) -> None:
        neighbour, pulse, silent = (self.rank + 1) % self.ranks, 0, 0
        asker = futures.ThreadPoolExecutor(1)  # a call to a store that has fallen silent never returns

        def ask() -> tuple[int, bool]:
            self.store.add(f"pulse/{self.rank}", 1)
            return self.store.add(f"pulse/{neighbour}", 0), self.store.check(["failures"])

        while not self.done.wait(0.5):
            if self.timeout and time.monotonic() - self.last_beat > self.timeout:
                cause = f"timed out: no progress in {self.timeout / 60:g} minutes (--distributed-timeout-minutes)."
                self._fail_with_places(cause)
            answer = asker.submit(ask)
            if not any(futures.wait([answer], 0.5).done for _ in range(SILENT_POLLS)):
                _give_up(_FIRST_NODE)
            try:
                before, (pulse, failed) = pulse, answer.result()
                silent = silent + 1 if self.timeout and pulse == before else 0
            except RuntimeError:
                failed = not self.done.wait(1.0)  # the store's host may just have finished first
            if failed:
                self._fail(lambda: _FIRST_NODE)
            if silent > SILENT_POLLS:
                self._fail_with_places(f"rank {neighbour} gave no sign of life for {SILENT_POLLS // 2} s.")

    def _fail_with_places(self, cause: str) -> NoReturn:
        self._fail(lambda: f"{cause}\n{self._whereabouts()}")

    def _fail(self, describe: Callable[[], str], stack: traceback.StackSummary | None = None) -> NoReturn:
        """The first rank to come here speaks. The others wait for that, or the launcher might end it mid-sentence."""
        self.failing.acquire()
        threading.Timer(30, _give_up, [_FIRST_NODE]).start()  # if it was that, the store will block us
        stack = stack or traceback.extract_stack(sys._current_frames()[self.main])
        frames = [frame for frame in stack if not frame.filename.startswith(_LIBRARIES)][::-1][:4]
        place = " < ".join(f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})" for frame in frames)
        try:
            self.store.set(f"place/{self.rank}", place)
            first = self.store.add("failures", 1) == 1
        except RuntimeError:
            first = os.environ.get("LOCAL_RANK", "0") == "0"
        with suppress(RuntimeError, OSError):
            if first:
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
        keys, places = [f"place/{rank}" for rank in range(self.ranks)], dict[str, list[str]]()
        with suppress(RuntimeError):
            self._wait_for(keys, 2.0)
            for rank, key in enumerate(keys):
                place = f"in {self.store.get(key).decode()}" if self.store.check([key]) else "no answer: dead or frozen"
                places.setdefault(place, []).append(str(rank))
        return "\n".join(f"  rank {', '.join(ranks)}: {place}" for place, ranks in places.items())
