"""From the data flags to the training, validation and test sets."""

import copy
import math
import re
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from megalite.config import Config, get_args
from megalite.data.indexed import Corpus
from megalite.data.samples import Mixture, Order, Samples
from megalite.data.sources import Source, open_source, parse_sources, tokenizer_of
from megalite.keys import derive_key
from megalite.messages import UserError, count, notice
from megalite.tokenizer import restore_tokenizer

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
        made = [make(corpus, documents, order) for (corpus, documents, _), order in zip(share, orders, strict=False)]
        parts = [part for part in made if part.num_items]
        weights = [weight for (*_, weight), part in zip(share, made, strict=True) if weight and part.num_items]
        if made and not parts and not config.attention_save:
            if split == "train" or "split" in config.given or any(separate[1:]):
                raise UserError(f"the {split} split has no sample: {made[0].why_empty}.")
            notice(f"there is no {split} set: {made[0].why_empty}.")
        dataset = parts[0] if parts else None
        if len(parts) > 1:
            dataset = Mixture(parts, weights if training else [], orders[-1])
        if dataset is not None:
            dataset.size, dataset.packed = max(size, dataset.num_items), packed
        datasets.append(dataset)
    return datasets[0], datasets[1], datasets[2]


def megatron_config(
    data_prefix: Sequence[str] | str | None, splits_string: str, seed: int, skip_warmup: bool, **more: object
) -> Config:
    """The job's settings, with the arguments of one of Megatron's dataset builders in place of the flags."""
    args = get_args()
    config = copy.copy(args)
    config.data_path = [data_prefix] if isinstance(data_prefix, str) else list(data_prefix or [])
    vars(config).update(more, split=splits_string, seed=seed, mmap_warmup=not skip_warmup)
    args.tokenizer = tokenizer_of(config)  # so that the model and the checkpoint have it
    return config


def _open(source: Source, config: Config) -> Corpus:
    corpus, tokenizer = open_source(source, config), tokenizer_of(config)
    if not len(corpus):
        raise UserError(f"{corpus.label} holds no items. Preprocess it again, from files with data.")
    if (own := corpus.description.get("tokenizer", tokenizer.describe())) != tokenizer.describe():
        tokenizer.check_same(restore_tokenizer(own), "the run", corpus.label)
    if not corpus.description and (largest := int(corpus.tokens[: 1 << 24].max())) >= tokenizer.vocab_size:
        raise UserError(
            f"{corpus.label} has the id {largest}, outside the vocabulary of {tokenizer}. Give the tokenizer flags "
            "that it was made with."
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
