"""From the data flags to the training, validation and test sets."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from megalite.config import Config
from megalite.data.indexed import Corpus
from megalite.data.samples import Mixture, Order, Samples
from megalite.data.sources import Source, open_source, parse_sources, tokenizer_of
from megalite.keys import derive_key
from megalite.messages import UserError, count, notice

SPLITS = ("train", "valid", "test")
Datasets = tuple[Samples | None, Samples | None, Samples | None]


def split_documents(total: int, text: str) -> list[range]:
    """Cut whole documents into three runs. Each part with a weight gets one, the first parts first."""
    try:
        weights = [float(word) for word in re.split(r"[,/]", text)]
    except ValueError:
        weights = []
    if not 1 <= len(weights) <= 3 or not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UserError(f"--split {text} is not up to three weights for train, valid and test. Write it as 90,5,5.")
    weights += [0] * (3 - len(weights))
    sizes = [max(1, round(total * weight / sum(weights))) if weight else 0 for weight in weights]
    sizes[weights.index(max(weights))] += max(0, total - sum(sizes))
    while sum(sizes) > total:
        sizes[2 - sizes[::-1].index(max(sizes))] -= 1
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def build_splits(
    config: Config,
    make: Callable[[Corpus, range, Order], Samples],
    generate: Callable[[], Corpus],
    sizes: Sequence[int],
    packed: bool,
) -> Datasets:
    """`make` turns some documents of a corpus into samples; `generate` supplies a corpus where no path does."""
    shares: list[list[tuple[Corpus, range, float | None]]] = [[], [], []]
    separate = [config.train_data_path or config.data_path, config.valid_data_path, config.test_data_path]
    if config.train_data_path or config.valid_data_path or config.test_data_path:
        for share, words in zip(shares, separate, strict=True):
            for source in parse_sources(words or []):
                corpus = _open(source, config)
                share.append((corpus, range(corpus.num_documents), source.weight))
    else:
        for source in parse_sources(config.data_path or []) or [Source([], None)]:
            corpus = _open(source, config) if source.paths else generate()
            for share, documents in zip(shares, _split(corpus, source, config), strict=True):
                share += [(corpus, documents, source.weight)] if documents else []

    datasets: list[Samples | None] = []
    for split, share, size in zip(SPLITS, shares, sizes, strict=True):
        training = split == "train" and not config.attention_save
        orders = [Order(derive_key(config.seed, split, i), training) for i in range(len(share) + 1)]
        parts = [make(corpus, documents, order) for (corpus, documents, _), order in zip(share, orders, strict=False)]
        weights = [weight for *_, weight in share if weight and training]
        dataset = Mixture(parts, weights, orders[-1]) if len(parts) > 1 else parts[0] if parts else None
        if dataset is not None:
            dataset.size, dataset.packed = max(size, dataset.num_items), packed
        datasets.append(dataset)
    return datasets[0], datasets[1], datasets[2]


def _open(source: Source, config: Config) -> Corpus:
    corpus, tokenizer = open_source(source, config), tokenizer_of(config)
    if not len(corpus):
        raise UserError(f"{corpus.label} holds no items. Preprocess it again, from files with data.")
    if corpus.description.get("tokenizer", tokenizer.describe()) != tokenizer.describe():
        raise UserError(
            f"{corpus.label} was made with another tokenizer than the run's, {tokenizer}. Preprocess all the data "
            "with one tokenizer."
        )
    return corpus


def _split(corpus: Corpus, source: Source, config: Config) -> list[range]:
    parts = split_documents(corpus.num_documents, config.split)
    for split, part, wanted in zip(SPLITS, parts, split_documents(1 << 20, config.split), strict=True):
        if wanted and not part:
            name = source.paths[0] if source.paths else corpus.label
            lack = f"{name} has {count(corpus.num_documents, 'item')}, which leaves the {split} split empty"
            if "split" in config.given:
                raise UserError(f"--split {config.split}: {lack}. Give that part a weight of 0, or add data.")
            notice(f"{lack}.")
    return parts
