"""One job to a folder.

`filelock` refuses a second job at once, and the system frees its lock when the holder dies, however it dies. On a
network file system, though, that lock may never leave the node. So the holder also writes its name into the folder.
The job that wrote last is the owner, and any other stops before its next line of metrics or checkpoint.
"""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from megalite.files import write_file, writing
from megalite.messages import UserError

PATIENCE_SECONDS = 8.0  # for a killed job's workers to notice, and to end


class FolderLock:
    """Taking it also proves that the folder can be written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.owner_file = folder / "run.owner"
        self.name = f"process {os.getpid()} on {socket.gethostname()} (job {secrets.token_hex(4)})"
        self.lock = FileLock(folder / "run.lock", thread_local=False)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire(PATIENCE_SECONDS)
            except Timeout:
                owner = self._read_owner() or "another job"
                raise UserError(f"{folder} is in use by {owner}. End that job, or choose another --save.") from None
        write_file(self.owner_file, self.name)

    def check(self) -> None:
        if self._read_owner() not in (None, self.name):
            raise UserError(f"another job has taken over {self.folder}, so this one stops. Give each its own --save.")

    def release(self) -> None:
        with suppress(OSError, UserError):
            self.check()
            self.owner_file.unlink()
        self.lock.release()

    def _read_owner(self) -> str | None:
        try:
            return self.owner_file.read_text(errors="replace")
        except FileNotFoundError:
            return None
