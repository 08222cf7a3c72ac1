"""Running the checks on all ranks, so that each ends with a verdict, even where it hangs."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch.distributed as dist

from megalite.files import write_file
from megalite.messages import UserError, print_error
from megalite.training.failures import clone_store

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10  # for the other ranks, once one has failed: they may be waiting for it in a collective


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]  # on every rank. It gives what it found, or raises.
    seconds: float  # after which it is taken to hang


@dataclass
class Verdict:
    name: str
    ok: bool
    detail: str


def expect(holds: object, failure: str) -> None:
    if not holds:
        raise UserError(failure)


class Runner:
    """The ranks agree through the store, which works when the process groups do not."""

    def __init__(self, store: dist.Store, output: Path | None) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.store = dist.PrefixStore("check", clone_store(store))
        self.output = output
        self.screen = sys.stdout  # a check that hangs may have redirected it
        self.verdicts: list[Verdict] = []

    def run(self, check: Check) -> bool:
        self.verdicts.append(Verdict(check.name, ok=False, detail="the job ended during this check"))
        self._write()
        if self.rank == 0:
            print(f"{check.name:<22}", end="", flush=True)
        started = time.monotonic()
        with self._ending_a_hang(check):
            self.store.set(f"{check.name}/{self.rank}", json.dumps(self._attempt(check)))
            while self._list_unfinished(check):
                time.sleep(_POLL_SECONDS)
        reports = [json.loads(self.store.get(f"{check.name}/{rank}")) for rank in range(self.ranks)]
        failures = [detail for ok, detail in reports if not ok]
        details = dict.fromkeys(detail for _, detail in reports if detail)
        self._conclude(not failures, failures[0] if failures else "; ".join(details), started)
        return not failures

    def _attempt(self, check: Check) -> tuple[bool, str]:
        try:
            return True, check.run()
        except Exception as error:  # whatever goes wrong is this check's result
            cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            detail = f"rank {self.rank}: {' '.join(cause.split())[:600]}"
            self.store.set(f"{check.name}/failure", detail)
            return False, detail

    def _list_unfinished(self, check: Check) -> list[int]:
        if self.store.check([f"{check.name}/{rank}" for rank in range(self.ranks)]):
            return []
        return [rank for rank in range(self.ranks) if not self.store.check([f"{check.name}/{rank}"])]

    @contextmanager
    def _ending_a_hang(self, check: Check) -> Iterator[None]:
        done = threading.Event()
        started = time.monotonic()

        def watch() -> None:
            deadline = started + check.seconds
            cause = f"it hangs: no end in {check.seconds:g} s"
            while not done.wait(_POLL_SECONDS):
                if self.store.check([f"{check.name}/failure"]):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                    cause = self.store.get(f"{check.name}/failure").decode()
                if time.monotonic() > deadline:
                    self._give_up(check, cause, started)

        thread = threading.Thread(target=watch, name="megalite-check", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _give_up(self, check: Check, cause: str, started: float) -> None:
        if self.rank == 0:
            waiting = ", ".join(map(str, self._list_unfinished(check)[:16]))
            self._conclude(False, f"{cause} (unfinished ranks: {waiting})", started)
            print_error(f"the check {check.name} failed, and the job cannot go on.")
        else:
            time.sleep(_GRACE_SECONDS / 5)  # torchrun ends every rank when one ends, so rank 0 must speak first
        os._exit(1)

    def _conclude(self, ok: bool, detail: str, started: float) -> None:
        self.verdicts[-1] = Verdict(self.verdicts[-1].name, ok, detail)
        self._write()
        if self.rank == 0:
            seconds = time.monotonic() - started
            print(f"{'ok' if ok else 'FAILED':<7}{seconds:4.0f} s  {detail}", file=self.screen, flush=True)

    def _write(self) -> None:
        if self.output and self.rank == 0:
            write_file(self.output, json.dumps({"checks": [asdict(verdict) for verdict in self.verdicts]}, indent=1))
