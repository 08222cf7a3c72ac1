"""From the data flags to the documents of each split. Raw files are indexed first."""

import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple

from megalite.config import Settings
from megalite.data.cache import cached, stamp_inputs
from megalite.data.clusters import ClusterTable, Members
from megalite.data.indexed import Corpus, find_prefix, open_corpus
from megalite.data.paths import Source, parse_sources
from megalite.data.preprocess import describe_tally, preprocess
from megalite.formats.inputs import find_inputs
from megalite.formats.survey import survey
from megalite.keys import derive_key
from megalite.messages import UserError, count, notice
from megalite.tokenizer import Tokenizer, restore_tokenizer

SPLITS = ("train", "valid", "test")
_TOKENS_CHECKED = 1 << 24


class Share(NamedTuple):
    """What one source gives to one split."""

    corpus: Corpus
    documents: range
    weight: float | None
    members: Members | None = None  # under --clusters, those of the documents that are this split's


Shares = dict[str, list[Share]]  # by split


def open_shares(settings: Settings, tokenizer: Tokenizer, generate: Callable[[], Corpus]) -> Shares:
    """`generate` supplies a corpus where no path does."""
    if settings.data.clusters and not settings.output.visit_all:
        return _open_by_cluster(ClusterTable(settings.data.clusters), settings, tokenizer)
    shares: Shares = {split: [] for split in SPLITS}
    if settings.data.has_separate_paths:
        for split, words in zip(SPLITS, settings.data.paths_by_split, strict=True):
            for source in parse_sources(words):
                corpus = _open_source(source, settings, tokenizer)
                shares[split].append(Share(corpus, range(corpus.num_documents), source.weight))
        return shares
    for source in parse_sources(settings.data.data_path or []) or [Source([], None)]:
        corpus = _open_source(source, settings, tokenizer) if source.paths else generate()
        name = source.paths[0] if source.paths else corpus.label
        parts = _split_items(corpus.num_documents, f"{name} has {count(corpus.num_documents, 'item')}", settings)
        for split, documents in zip(SPLITS, parts, strict=True):
            if documents:
                shares[split].append(Share(corpus, documents, source.weight))
    return shares


def _open_by_cluster(table: ClusterTable, settings: Settings, tokenizer: Tokenizer) -> Shares:
    if not any(settings.data.paths_by_split):
        raise UserError("--clusters names the items of your own data. Add --data-path.")
    opened: dict[str, list[tuple[Share, list[str]]]] = {split: [] for split in SPLITS}
    for split, words in zip(SPLITS, settings.data.paths_by_split, strict=True):
        for source in parse_sources(words):
            corpus = _open_source(source, settings, tokenizer)
            share = Share(corpus, range(corpus.num_documents), source.weight)
            opened[split].append((share, table.assign(corpus, source.paths[0])))
    clusters = {split: {one for _, own in sources for one in own} for split, sources in opened.items()}

    if settings.data.has_separate_paths:
        divided = clusters["train"] & (clusters["valid"] | clusters["test"])
        if divided:
            notice(
                f"training leaves out {count(len(divided), 'cluster')} with held-out members, such as {min(divided)}."
            )
        clusters["train"] -= divided
    else:
        ordered = sorted(clusters["train"], key=lambda cluster: derive_key(0, "cluster", cluster))
        parts = _split_items(len(ordered), f"{table.path} gives {count(len(ordered), 'cluster')}", settings)
        clusters = {split: set(ordered[part.start : part.stop]) for split, part in zip(SPLITS, parts, strict=True)}
        opened = dict.fromkeys(SPLITS, opened["train"])

    shares: Shares = {}
    for split, sources in opened.items():
        parts_of_split = [share._replace(members=Members.of(own, clusters[split])) for share, own in sources]
        shares[split] = [share for share in parts_of_split if share.members and len(share.members.documents)]
    return shares


def parse_split(text: str) -> list[float]:
    try:
        weights = [float(word) for word in re.split(r"[,/]", text)]
    except ValueError:
        weights = []
    if not 1 <= len(weights) <= 3 or not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UserError(f"--split {text} is not up to three weights for train, valid and test. Write it as 90,5,5.")
    return weights + [0] * (3 - len(weights))


def split_documents(total: int, weights: Sequence[float]) -> list[range]:
    """Cut whole documents into three runs. Each part with a weight gets one, the first parts first."""
    sizes = [max(1, round(total * weight / sum(weights))) if weight else 0 for weight in weights]
    sizes[weights.index(max(weights))] += max(0, total - sum(sizes))
    while sum(sizes) > total:
        last_of_the_largest = max(range(3), key=lambda part: (sizes[part], part))
        sizes[last_of_the_largest] -= 1
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _split_items(total: int, description: str, settings: Settings) -> list[range]:
    weights = parse_split(settings.data.split)
    parts = split_documents(total, weights)
    for split, part, weight in zip(SPLITS, parts, weights, strict=True):
        if weight and not part:
            lack = f"{description}, which leaves the {split} split empty"
            if "split" in settings.given:
                raise UserError(f"--split {settings.data.split}: {lack}. Give that part a weight of 0, or add data.")
            notice(f"{lack}.")
    return parts


def _open_source(source: Source, settings: Settings, tokenizer: Tokenizer) -> Corpus:
    prefix = find_prefix(source.paths[0])
    corpus = open_corpus(prefix) if prefix else _index_raw_files(source.paths, settings, tokenizer)
    if not len(corpus):
        raise UserError(f"{corpus.label} holds no items. Preprocess it again, from files with data.")
    _check_vocabulary(corpus, tokenizer)
    if settings.data.mmap_warmup:
        corpus.warm_up()
    return corpus


def _check_vocabulary(corpus: Corpus, tokenizer: Tokenizer) -> None:
    own = corpus.description.get("tokenizer")
    if own and own != tokenizer.describe():
        tokenizer.check_same(restore_tokenizer(own), "the run", corpus.label)
    largest = 0 if own else int(corpus.tokens[:_TOKENS_CHECKED].max())
    if largest >= tokenizer.vocab_size:
        raise UserError(
            f"{corpus.label} has the id {largest}, outside the vocabulary of {tokenizer}. Give the tokenizer flags "
            "that it was made with."
        )


def _index_raw_files(paths: Sequence[str], settings: Settings, tokenizer: Tokenizer) -> Corpus:
    reading = settings.input
    inputs = find_inputs(paths, reading.include)
    stamp = stamp_inputs(inputs, reading)
    with cached(settings.data, list(map(os.path.abspath, paths)), vars(reading), tokenizer.describe()) as prefix:
        with suppress(UserError):  # not built yet, or damaged
            corpus = open_corpus(str(prefix))
            if corpus.description.get("stamp") == stamp:
                return corpus
        print(f"indexing {count(len(inputs), 'file')} from {paths[0]} into {prefix.parent}", flush=True)
        content = survey(inputs, reading, tokenizer.kind)
        tally = preprocess(inputs, str(prefix), content, tokenizer, reading, os.cpu_count() or 1, {"stamp": stamp})
        if tally:
            print(describe_tally(tally), flush=True)
        return open_corpus(str(prefix))
