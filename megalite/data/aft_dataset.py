"""Samples for a language model: windows of packed documents, or dialogue pairs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from megalite.config import Config, get_args
from megalite.data.generated import generate_text
from megalite.data.helpers import native
from megalite.data.indexed import Corpus
from megalite.data.samples import Mixture, Order, Packed, Samples, pack_tokens, pad_sample, unpadded
from megalite.data.sources import cached_array, tokenizer_of
from megalite.data.splits import Datasets, build_splits, megatron_config
from megalite.keys import derive_key
from megalite.messages import UserError, count, notice


class AFTSamples(Samples):
    """A sample is a run of tokens; each but the last is an input, and each from `first` on a target."""

    weights: np.ndarray | None = None  # of each token's loss, under a frequency penalty

    def __init__(self, corpus: Corpus, documents: range, order: Order, config: Config, num_items: int) -> None:
        super().__init__(num_items, corpus.fingerprint_of(documents))
        self.corpus, self.order, self.config, self.tokenizer = corpus, order, config, tokenizer_of(config)

    def run(self, index: int) -> tuple[np.ndarray, int]:
        """The tokens, and `first`."""
        raise NotImplementedError

    def target_counts(self) -> np.ndarray:
        """How often each id is a target in an epoch."""
        raise NotImplementedError

    def prompt_and_reply(self, index: int) -> tuple[list[int], list[int]]:
        tokens = self.run(index)[0].tolist()
        return tokens[: len(tokens) // 2][-32:], tokens[len(tokens) // 2 :][:32]

    @property
    def losses(self) -> tuple[str, ...]:
        return ("lm loss",) if self.weights is None else ("penalized loss",)

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens, first = self.run(index)
        labels = np.where(np.arange(1, len(tokens)) >= first, tokens[1:], -1)
        return pad_sample({"tokens": tokens[:-1]}, labels, self.config.seq_length, self.tokenizer.pad)

    def pack(self, samples: Sequence[dict[str, Any]]) -> Packed:
        packed = pack_tokens({"tokens": unpadded(samples, "tokens")}, unpadded(samples, "labels"))
        packed.counts = dict.fromkeys(("lm loss", "accuracy", *self.losses), len(packed["scored"]))
        if self.weights is not None:
            packed.tensors["weights"] = torch.from_numpy(self.weights[packed["labels"].numpy()])
        if len(packed["scored"]) == packed.num_tokens:
            del packed.tensors["scored"]
        return packed


class Windows(AFTSamples):
    """The documents end to end, cut every `--seq-length` tokens. In training, the cuts move with each epoch."""

    why_empty = "it has under two tokens. Add text, or change --split"

    def __init__(self, corpus: Corpus, documents: range, order: Order, config: Config) -> None:
        self.stream = corpus.span(*corpus.bounds[[documents.start, documents.stop]].tolist())
        super().__init__(corpus, documents, order, config, -(-(len(self.stream) - 1) // config.seq_length))

    def _start(self, index: int) -> int:
        length = self.config.seq_length
        shift = derive_key(self.order.key, "shift", index // self.num_items) % length if self.order.shuffled else 0
        return self.order.item(index, self.num_items) * length + shift

    def name(self, index: int) -> str:
        return f"token {self._start(index):,} on"

    def run(self, index: int) -> tuple[np.ndarray, int]:
        start, size = self._start(index), self.config.seq_length + 1
        size = size if self.order.shuffled else min(size, len(self.stream) - start)
        try:
            return native.pack_documents(self.stream, start, size, self.tokenizer.vocab_size), 1
        except ValueError as error:
            raise UserError(f"{self.corpus.label}, {self.name(index)}: {error}. Check the tokenizer flags.") from None

    def target_counts(self) -> np.ndarray:
        size, step = self.tokenizer.vocab_size, 1 << 24
        blocks = (self.stream[start : start + step] for start in range(0, len(self.stream), step))
        return sum((np.bincount(block, minlength=size)[:size] for block in blocks), np.zeros(size, np.int64))


class Pairs(AFTSamples):
    """`prompt [SOS] reply [EOS]`"""

    def __init__(self, corpus: Corpus, documents: range, order: Order, config: Config) -> None:
        sizes = corpus.lengths[2 * documents.start : 2 * documents.stop].reshape(-1, 2).sum(1) + 1
        self.kept = documents.start + np.flatnonzero(sizes <= config.seq_length)
        super().__init__(corpus, documents, order, config, len(self.kept))
        self.why_empty = f"every pair there is over --seq-length {config.seq_length}. Raise it"
        if dropped := len(documents) - len(self.kept):
            notice(
                f"{dropped:,} of {count(len(documents), 'pair')} are over --seq-length {config.seq_length}: dropped."
            )

    def _pair(self, index: int) -> int:
        return int(self.kept[self.order.item(index, self.num_items)])

    def name(self, index: int) -> str:
        return self.corpus.name(self._pair(index))

    def prompt_and_reply(self, index: int) -> tuple[list[int], list[int]]:
        prompt, reply = (self.corpus[2 * self._pair(index) + part].tolist() for part in range(2))
        return [*prompt, self.tokenizer.sos], reply

    def run(self, index: int) -> tuple[np.ndarray, int]:
        prompt, reply = self.prompt_and_reply(index)
        return np.array([*prompt, *reply, self.tokenizer.eos]), len(prompt) if self.config.score_reply_only else 1

    def target_counts(self) -> np.ndarray:
        counts = np.zeros(self.tokenizer.vocab_size, np.int64)
        for tokens, first in map(self.run, range(self.num_items)):
            np.add.at(counts, tokens[first:], 1)
        return counts


def penalty_weights(frequencies: np.ndarray, penalty: float) -> np.ndarray:
    """`1 - penalty * f / max f`, rescaled to a mean of 1 over the training set's tokens."""
    weights = 1 - penalty * frequencies / frequencies.max()
    return (weights * frequencies.sum() / (weights @ frequencies)).astype(np.float32)


def _make(corpus: Corpus, documents: range, order: Order, config: Config) -> Samples:
    if corpus.content in ("alignments", "records"):
        raise UserError(f"{corpus.label} holds {corpus.content}. This model takes text, sequences or dialogue pairs.")
    config.dialogue |= corpus.content == "pairs"
    if config.score_reply_only and corpus.content != "pairs":
        notice(f"--score-reply-only has no effect on {corpus.label}, which holds no pairs.")
    return (Pairs if corpus.content == "pairs" else Windows)(corpus, documents, order, config)


def build_datasets(config: Config, sizes: Sequence[int], packed: bool = True) -> Datasets:
    """The training, validation and test sets that `config` describes; None for one that has no data."""
    generate = lambda: generate_text(tokenizer_of(config))  # noqa: E731
    train, *_ = datasets = build_splits(config, partial(_make, config=config), generate, sizes, packed)
    if config.frequency_penalty and train is not None:
        parts: Any = train.parts if isinstance(train, Mixture) else [train]
        shares = getattr(train, "weights", None) or [part.num_items for part in parts]
        key = "targets", config.seq_length, config.score_reply_only
        counts = [cached_array(config, (*key, part.fingerprint), part.target_counts) / part.num_items for part in parts]
        for part in parts:
            part.weights = penalty_weights(np.average(counts, 0, shares), config.frequency_penalty)
    return datasets


def build_train_valid_test_datasets(
    data_prefix: Sequence[str] | str | None,
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    seed: int,
    skip_warmup: bool,
) -> Datasets:
    """Megatron's builder, with padded batches. `data_impl` has no effect here."""
    if get_args().frequency_penalty:
        notice("--frequency-penalty has no effect on a script that weights its own loss.")
    flags = {"model_type": "aft", "seq_length": seq_length, "frequency_penalty": 0.0}
    config = megatron_config(data_prefix, splits_string, seed, skip_warmup, **flags)
    datasets = build_datasets(config, train_valid_test_num_samples, packed=False)
    get_args().dialogue = config.dialogue
    return datasets
