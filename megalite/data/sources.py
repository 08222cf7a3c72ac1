"""What the data flags name: datasets to open, raw files to index first, and the tokenizer that goes with them."""

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from megalite.config import Config, get_args
from megalite.config.flags import flag_name
from megalite.config.schema import InputConfig, TokenizerConfig
from megalite.data.generated import generated_text
from megalite.data.indexed import FORMAT_VERSION, Corpus, find_prefix, open_corpus
from megalite.data.inputs import Input, find_inputs
from megalite.data.preprocess import describe_tally, preprocess
from megalite.data.survey import given_tokenizer, learn_tokenizer, make_tokenizer, survey
from megalite.files import atomic_file, read_json, write_file, writing
from megalite.messages import UserError, count, notice
from megalite.tokenizer import ProteinTokenizer, Tokenizer, build_tokenizer, restore_tokenizer, tokenizer_type
from megalite.tokenizer.fast import read_vocabulary
from megalite.tokenizer.protein import TOKENS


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


@contextmanager
def cached(config: Config, *key: object) -> Iterator[Path]:
    """A name in the cache, under a lock: the first to come builds. The lock ends with its process, even by a kill."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megalite"
    path = Path(config.data_cache_path or home) / _digest([FORMAT_VERSION, *key])
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{path}.lock").acquire()
    with lock:
        for leftover in path.parent.glob(f"{path.name}.*.partial"):
            leftover.unlink()
        yield path


def cached_array(config: Config, key: Sequence[object], build: Callable[[], np.ndarray]) -> np.ndarray:
    with cached(config, *key) as path:
        with suppress(OSError, ValueError, EOFError):
            return np.load(path.with_suffix(".npy"), "r")
        with atomic_file(path.with_suffix(".npy")) as file:
            np.save(file, array := build())
        return array


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _settings(config: Config, group: type) -> list[object]:
    return [getattr(config, field.name) for field in dataclasses.fields(group)]


def _stamp(inputs: Sequence[Input], config: Config) -> str:
    """It changes when any file does."""
    paths = [*(source.path for source in inputs), *([Path(config.exclude)] if config.exclude else [])]
    files = [(os.path.abspath(path), path.stat()) for path in paths if path.exists()]
    return _digest([(name, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for name, file in files])


def _open_raw(paths: Sequence[str], config: Config) -> Corpus:
    inputs, tokenizer = find_inputs(paths, config.include), tokenizer_of(config)
    stamp, key = _stamp(inputs, config), [list(map(os.path.abspath, paths)), _settings(config, InputConfig)]
    with cached(config, key, tokenizer.describe()) as prefix:
        with suppress(UserError):  # not built yet, or damaged
            if (corpus := open_corpus(str(prefix))).description.get("stamp") == stamp:
                return corpus
        print(f"indexing {count(len(inputs), 'file')} from {paths[0]} into {prefix.parent}", flush=True)
        content = survey(inputs, config, tokenizer.kind)
        if tally := preprocess(inputs, str(prefix), content, tokenizer, config, os.cpu_count() or 1, stamp=stamp):
            print(describe_tally(tally), flush=True)
        return open_corpus(str(prefix))


def tokenizer_of(config: Config) -> Tokenizer:
    """The dataset's own tokenizer, else the checkpoint's, else what the flags name or the raw files need."""
    if config.tokenizer is None:
        config.tokenizer = _choose_tokenizer(config)
    return config.tokenizer


def _choose_tokenizer(config: Config) -> Tokenizer:
    words = config.data_path or config.train_data_path or config.valid_data_path or config.test_data_path or []
    paths = [path for source in parse_sources(words) for path in source.paths]
    stored = (open_corpus(prefix).description.get("tokenizer") for prefix in map(find_prefix, paths) if prefix)
    if description := next(filter(None, stored), config.saved_tokenizer):
        own = restore_tokenizer(description)
        if config.saved_tokenizer and config.saved_tokenizer != description:
            restore_tokenizer(config.saved_tokenizer).check_same(own, "the checkpoint", paths[0])
        if named := sorted(config.given & {field.name for field in dataclasses.fields(TokenizerConfig)}):
            notice(f"the data or the checkpoint bring their tokenizer, {own}: {flag_name(named[0])} is not read.")
        return own
    if tokenizer := given_tokenizer(config):
        return tokenizer
    kind = tokenizer_type(config)
    if (kind or "").startswith("BertWordPiece") and "tokenizer_type" not in config.given and not config.vocab_file:
        kind = config.tokenizer_type = None  # Megatron's scripts name it as a default, even for alignments
    if config.model_type == "msa" or (config.vocab_file and read_vocabulary(Path(config.vocab_file)) == TOKENS):
        if "tokenizer_type" in config.given and kind != "MSA":
            notice(f"--tokenizer-type {kind} has no effect: alignments have their own vocabulary.")
        kind = "MSA"
    if kind and (tokenizer := build_tokenizer(kind, config)):
        return tokenizer
    if raw := [path for path in paths if not find_prefix(path)]:
        inputs = find_inputs(raw, config.include)
        key = _stamp(inputs, config), _settings(config, InputConfig), _settings(config, TokenizerConfig)
        with cached(config, "tokenizer", config.model_type, key) as path:
            with suppress(UserError):
                return restore_tokenizer(read_json(path.with_suffix(".json")))
            tokenizer = make_tokenizer(inputs, survey(inputs, config, kind, bool(config.model_type)), config)
            write_file(path.with_suffix(".json"), json.dumps(tokenizer.describe()))
            return tokenizer
    if config.model_type is None:
        return ProteinTokenizer()
    if paths:
        raise UserError(f"{paths[0]} does not record its tokenizer. Give the flags that it was made with.")
    texts = (sentence for document in generated_text() for sentence in document)
    return learn_tokenizer(kind or "Codes", texts, config.vocab_size, "the generated text")


def get_tokenizer() -> Tokenizer:
    """The running job's tokenizer, on any rank."""
    return tokenizer_of(get_args())
