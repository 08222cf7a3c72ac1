"""What is worked out from the data once, and then kept for every rank and every later run."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from megalite.config.groups import DataSettings, InputSettings
from megalite.data.indexed import FORMAT_VERSION
from megalite.files import atomic_file, writing
from megalite.formats.inputs import Input


@contextmanager
def cached(settings: DataSettings, *key: object) -> Iterator[Path]:
    """A name in the cache, under a lock: the first to come builds. The lock ends with its process, even by a kill."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megalite"
    path = Path(settings.data_cache_path or home) / _digest([FORMAT_VERSION, *key])
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{path}.lock").acquire()
    with lock:
        for leftover in path.parent.glob(f"{path.name}.*.partial"):
            leftover.unlink()
        yield path


def cached_array(settings: DataSettings, key: Sequence[object], build: Callable[[], np.ndarray]) -> np.ndarray:
    with cached(settings, *key) as path:
        with suppress(OSError, ValueError, EOFError):  # not built yet, or damaged
            return np.load(path.with_suffix(".npy"), "r")
        array = build()
        with atomic_file(path.with_suffix(".npy")) as file:
            np.save(file, array)
        return array


def stamp_inputs(inputs: Sequence[Input], settings: InputSettings) -> str:
    """It changes when any file does."""
    paths = [source.path for source in inputs]
    if settings.exclude:
        paths.append(Path(settings.exclude))
    files = [(os.path.abspath(path), path.stat()) for path in paths if path.exists()]
    return _digest([(name, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for name, file in files])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
