"""Reading small files with clear errors, and writing so that no kill or full disk leaves half a file under its name."""

import csv
import io
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from megalite.messages import UserError, require

_SYNC_BYTES = 1 << 22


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


def read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(read_text(path)), dict):
            return value
        cause = "it holds no object"
    except ValueError as error:
        cause = str(error)
    raise UserError(f"{path} is not the JSON that is needed: {cause}. Check the path, or copy the file again.")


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
def writing(path: Path) -> Iterator[None]:
    """Report a failure to write at or below `path` as the user's to mend."""
    try:
        yield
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
    partial = partial_name(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def write_behind(file: BinaryIO) -> Iterator[Callable[[Any], None]]:
    """A function that writes to `file`, while a thread brings what is written so far to the disk."""
    with ThreadPoolExecutor(1) as pool:
        syncing, synced = pool.submit(lambda: None), 0

        def write(data: Any) -> None:
            nonlocal syncing, synced
            file.write(data)
            if file.tell() - synced > _SYNC_BYTES and syncing.done():
                syncing.result()  # the system reports a failed write only once
                syncing, synced = pool.submit(os.fsync, file.fileno()), file.tell()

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


def unique_names() -> Callable[[str], str]:
    """A function that gives each name back, with ~2, ~3 and so on after one that it has given before."""
    given: set[str] = set()

    def unique(name: str) -> str:
        result, number = name, 1
        while result in given:
            result = f"{name}~{(number := number + 1)}"
        given.add(result)
        return result

    return unique


def csv_text(rows: Iterable[Sequence[Any]]) -> str:
    """A spreadsheet would run a cell that starts like a formula, so such text gets an apostrophe before it."""

    def safe(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{cell}" if risky and not re.fullmatch(r"[-+][\d.,]*([eE][-+]?\d+)?", cell) else cell

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(safe, row) for row in rows)
    return text.getvalue()


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
