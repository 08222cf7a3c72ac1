"""One job to a folder.

The holder touches a file every second. A file lock would not do: on a network file system it may stay with a dead
node, or never leave the node at all. Only changes are watched, so the nodes' clocks need not agree.
"""

import json
import os
import secrets
import socket
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread

from megalite.files import write_file, writing
from megalite.messages import UserError, notice

BEAT_SECONDS, PATIENCE_SECONDS = 1.0, 8.0


class FolderLock:
    """Taking it also proves that the folder can be written."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path, self.released = folder, folder / "run.lock", Event()
        self.text = json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "token": secrets.token_hex(8)})
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with self.path.open("x") as file:
                    file.write(self.text)
            except FileExistsError:
                self._wait_for_silence()
                write_file(self.path, self.text)
                time.sleep(0.2)  # of two jobs that take over at once, the earlier learns here that it lost
        self.check()
        Thread(target=self._beat, name="megalite-lock", daemon=True).start()

    def check(self) -> None:
        """A job that was frozen for long may have been replaced, and must then write nothing more."""
        if (found := self._read()) and found[0] != self.text:
            raise UserError(f"another job has taken over {self.folder}, so this one stops. Give each its own --save.")

    def release(self) -> None:
        self.released.set()
        with suppress(OSError, UserError):
            self.check()
            self.path.unlink()

    def _beat(self) -> None:
        while not self.released.wait(BEAT_SECONDS):
            with suppress(OSError, UserError):
                self.check()
                os.utime(self.path)

    def _read(self) -> tuple[str, int] | None:
        try:
            with self.path.open(errors="replace") as file:  # opening it gets past NFS's cache of attributes
                return file.read(), os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return None

    def _wait_for_silence(self) -> None:
        first, holder = self._read(), "another job"
        with suppress(ValueError, KeyError, TypeError):
            about = json.loads(first[0] if first else "")
            holder = f"process {about['pid']} on {about['host']}"
            if about["host"] == socket.gethostname() and not _exists(about["pid"]):
                return
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if (now := self._read()) is None:
                return
            if now != first:
                raise UserError(f"{self.folder} is in use by {holder}. End that job, or choose another --save.")
            time.sleep(0.1)
        notice(f"{holder} held {self.folder} but gives no sign of life: taking over.")


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
