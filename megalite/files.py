"""Reading small files with clear errors, and writing so that no kill, full disk or slip of the user's costs a file."""

import csv
import io
import json
import os
import re
import secrets
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from megalite.messages import UserError, notice, require

_SYNC_BYTES = 1 << 22
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[-+][\d.,]*([eE][-+]?\d+)?")

_inputs: set[str] | None = None  # the real paths of what the running command reads


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path and its permissions.") from None


def read_text(path: Path) -> str:
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except ValueError:
        raise UserError(f"{path} is not UTF-8 text. Check the path, or save the file as UTF-8.") from None


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(read_text(path))
        if not isinstance(value, kind):
            raise ValueError(f"it holds no {'object' if kind is dict else 'list'}")
    except ValueError as error:
        raise UserError(
            f"{path} is not the JSON that is needed: {error}. Check the path, or copy the file again."
        ) from None
    return value


def hub_folder(source: str, names: Sequence[str]) -> Path:
    """A local folder as it is, or else those files of a Hugging Face model, downloaded once."""
    if os.path.isdir(source):
        return Path(source)
    hub = require("huggingface_hub", "text")
    if not sys.stderr.isatty():
        require("huggingface_hub.utils", "text").disable_progress_bars()
    try:
        return Path(hub.snapshot_download(source, allow_patterns=list(names)))
    except Exception as error:  # each release of the client and of its HTTP library has its own kinds
        cause = str(error).strip().split("\n")[0]
        raise UserError(f"{source} is no folder, and Hugging Face did not give it ({cause}). Check the name.") from None


@contextmanager
def protecting_inputs() -> Iterator[None]:
    """Inside, no file is written over one that was passed to `note_inputs`."""
    global _inputs
    _inputs = set()
    try:
        yield
    finally:
        _inputs = None


def note_inputs(paths: Iterable[Path]) -> None:
    if _inputs is not None:
        _inputs.update(map(os.path.realpath, paths))


def check_not_an_input(path: Path) -> None:
    if _inputs and os.path.realpath(path) in _inputs:
        raise UserError(f"{path} is an input of this command, and would be overwritten. Choose another --output.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure to write at or below `path` as the user's to mend."""
    try:
        yield
    except BrokenPipeError:
        raise  # from a line that was printed meanwhile
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror or error}. Free some space there, or choose a place that you can "
            "write to."
        ) from None


def partial_name(path: Path) -> Path:
    """A name of its own beside `path`, for something that is not whole."""
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole and on the disk."""
    check_not_an_input(path)
    partial = partial_name(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            check_not_an_input(path)  # it may have been read while this was written
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def write_behind(file: BinaryIO) -> Iterator[Callable[[memoryview], None]]:
    """A function that writes to `file`, while a thread brings what is written so far to the disk."""
    with ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(lambda: None)
        synced = 0

        def write(data: memoryview) -> None:
            nonlocal syncing, synced
            file.write(data)
            if file.tell() - synced > _SYNC_BYTES and syncing.done():
                syncing.result()  # the system reports a failed write only once
                syncing = pool.submit(os.fsync, file.fileno())
                synced = file.tell()

        yield write
        syncing.result()


def write_file(path: Path, content: str | bytes) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A new folder that takes the name `path` only once it is whole."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} exists already. Remove it, or choose another --output.")
    partial = partial_name(path.resolve())
    with writing(path):
        try:
            partial.mkdir(parents=True)
            yield partial
            partial.replace(path.resolve())
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def sync_path(path: Path) -> None:
    """Make a file's content, or the renames in a folder, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class UniqueNames:
    """Gives each name back, with ~2, ~3 and so on after one that it has given before."""

    def __init__(self) -> None:
        self.given: set[str] = set()
        self.repeats = Counter[str]()

    def make(self, name: str) -> str:
        unique = name
        while unique in self.given:
            self.repeats[name] += 1
            unique = f"{name}~{self.repeats[name] + 1}"
        self.given.add(unique)
        return unique


def as_relative_path(name: str) -> str:
    """A record's name as a path that cannot leave the folder or the archive that it is written to."""
    parts = re.sub(r"[\\\x00-\x1f]", "_", name).split("/")
    path = "/".join("_" * max(1, len(part)) if part in ("", ".", "..") else part for part in parts)
    if path != name:
        notice(f"the name {name!r} is not safe as a path, and is written as {path}.")
    return path


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_keep_as_text, row) for row in rows)
    return text.getvalue()


def _keep_as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula, so such text gets an apostrophe before it."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
