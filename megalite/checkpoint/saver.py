"""Writing checkpoints. One is built under another name, and renamed once its manifest is on the disk."""

import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from threading import Thread

from megalite.checkpoint.folder import FORMAT_VERSION, LATEST, checkpoint_path, prune
from megalite.checkpoint.manifest import MANIFEST, STATE, Entry, describe_file
from megalite.checkpoint.state import SavedState
from megalite.checkpoint.tensors import write_tensors
from megalite.files import partial_name, sync_path, write_file, writing
from megalite.messages import UserError
from megalite.mpu.grid import Axis
from megalite.mpu.shards import Held


def write_checkpoint(
    run: Path, held: Sequence[Held], state: SavedState, ranks: Axis, check_lock: Callable[[], None] = lambda: None
) -> None:
    """Every one of `ranks` calls this. `check_lock` raises if the folder is no longer this job's."""
    final = checkpoint_path(run, state["iteration"])
    partial = ranks.broadcast_object(partial_name(final))
    try:
        with writing(final):
            mine = {path.name: describe_file(path) for path in write_tensors(partial, held, ranks)}
            files = {name: entry for theirs in ranks.gather_objects(mine) for name, entry in theirs.items()}
            if ranks.rank == 0:
                _write_state_and_manifest(partial, files, state)
                check_lock()
                partial.rename(final)
                sync_path(run)
                write_file(run / LATEST, f"{state['iteration']}\n")
    except UserError:
        shutil.rmtree(partial, ignore_errors=True)
        raise


def _write_state_and_manifest(folder: Path, files: dict[str, Entry], state: SavedState) -> None:
    if not all((folder / name).exists() for name in files):
        raise UserError(f"rank 0 cannot see the other ranks' files in {folder.parent}. Use a shared file system.")
    write_file(folder / STATE, json.dumps({"version": FORMAT_VERSION, **state}, indent=1))
    files = files | {STATE: describe_file(folder / STATE)}
    write_file(folder / MANIFEST, json.dumps({"files": files}, indent=1))
    sync_path(folder)


class Saver:
    """Saves on a thread. Training waits only for the copy to host memory, and for a save that is still under way."""

    def __init__(self, run: Path, keep: int | None, ranks: Axis, check_lock: Callable[[], None]) -> None:
        self.run = run
        self.keep = keep
        self.spared: int | None = None  # an iteration whose checkpoint is never removed
        self.ranks = ranks
        self.check_lock = check_lock
        self.thread: Thread | None = None
        self.error: Exception | None = None

    def save(self, held: Iterable[Held], state: SavedState) -> None:
        self.wait()
        copies = [one._replace(tensor=one.tensor.to("cpu", copy=True)) for one in held if one.primary]
        self.thread = Thread(target=self._write, args=(copies, state), name="megalite-save", daemon=True)
        self.thread.start()

    def _write(self, held: Sequence[Held], state: SavedState) -> None:
        try:
            write_checkpoint(self.run, held, state, self.ranks, self.check_lock)
            if self.ranks.rank == 0:
                with writing(self.run):
                    prune(self.run, self.keep, self.spared)
        except Exception as error:
            self.error = error

    def check(self) -> None:
        """Raise on the training thread what went wrong on the other."""
        if self.error is not None:
            raise self.error

    def wait(self) -> None:
        if self.thread is not None:
            self.thread.join()
        self.check()
