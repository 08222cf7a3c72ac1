"""What the data flags name: datasets to open, raw files to index first, and the tokenizer that goes with them."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from megalite.config import Config, get_args
from megalite.data.indexed import FORMAT_VERSION, Corpus, find_prefix, open_corpus
from megalite.data.inputs import find_inputs
from megalite.data.preprocess import preprocess
from megalite.files import writing
from megalite.messages import UserError, count
from megalite.tokenizer import Tokenizer, build_tokenizer, restore_tokenizer


class Source(NamedTuple):
    paths: list[str]  # one dataset's prefix, or raw files and folders
    weight: float | None


def parse_sources(words: Sequence[str]) -> list[Source]:
    """`A`, `A B` or `0.7 A 0.3 B`. Raw files with no weights make one dataset together."""
    weights = [_weight(word) for word in words[::2]]
    if len(words) > 1 and weights[0] is not None:
        if len(words) % 2 or not all(weight is not None and 0 <= weight < math.inf for weight in weights):
            raise UserError(f"the data path {' '.join(words)} is no list of pairs. Write it as in: 0.7 A 0.3 B.")
        if not any(weights):
            raise UserError(f"every weight in the data path {' '.join(words)} is 0. Raise one.")
        return [Source([path], weight) for weight, path in zip(weights, words[1::2], strict=True) if weight]
    raw = [word for word in words if not find_prefix(word)]
    return [Source([word], None) for word in words if find_prefix(word)] + ([Source(raw, None)] if raw else [])


def _weight(word: str) -> float | None:
    try:
        return None if os.path.exists(word) else float(word)
    except ValueError:
        return None


def open_source(source: Source, config: Config) -> Corpus:
    prefix = find_prefix(source.paths[0])
    corpus = open_corpus(prefix) if prefix else _open_raw(source.paths, config)
    if config.mmap_warmup:
        corpus.warm_up()
    return corpus


def _open_raw(paths: Sequence[str], config: Config) -> Corpus:
    """Index raw files once. Whoever takes the lock first builds; the lock ends with its process, however that ends."""
    inputs, tokenizer = find_inputs(paths), tokenizer_of(config)
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megalite"
    folder = Path(config.data_cache_path or home)
    prefix = folder / _digest([FORMAT_VERSION, [os.path.abspath(path) for path in paths], tokenizer.describe()])
    files = [(source.name, source.path.stat()) for source in inputs if source.path.exists()]
    stamp = _digest([(name, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for name, file in files])
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{prefix}.lock").acquire()
    with lock:
        try:
            if (corpus := open_corpus(str(prefix))).description.get("stamp") == stamp:
                return corpus
        except UserError:
            pass  # not built yet, or damaged
        print(f"indexing {count(len(inputs), 'file')} from {paths[0]} into {folder}", flush=True)
        for leftover in folder.glob(f"{prefix.name}.*.partial"):
            leftover.unlink()
        preprocess(inputs, str(prefix), tokenizer, os.cpu_count() or 1, stamp=stamp)
        return open_corpus(str(prefix))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def tokenizer_of(config: Config) -> Tokenizer:
    """The dataset's own tokenizer, else the checkpoint's, else the one that the flags name."""
    if config.tokenizer is None:
        words = config.data_path or config.train_data_path or config.valid_data_path or config.test_data_path or []
        stored = (open_corpus(prefix).description.get("tokenizer") for prefix in map(find_prefix, words) if prefix)
        description = next(filter(None, stored), config.saved_tokenizer)
        config.tokenizer = restore_tokenizer(description) if description else build_tokenizer(config)
    return config.tokenizer


def get_tokenizer() -> Tokenizer:
    """The running job's tokenizer, on any rank."""
    return tokenizer_of(get_args())
