"""Samples for a language model: windows of packed documents, or dialogue pairs."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from megalite.config import Settings
from megalite.data.samples import UNSCORED, MegatronSample, Order, Packed, Samples, pack_tokens, pad, pad_labels
from megalite.data.sources import Share
from megalite.keys import derive_key
from megalite.messages import UserError, count, notice
from megalite.model.aft.settings import AFTSettings
from megalite.native import native
from megalite.tokenizer import Tokenizer

SHOWN_TOKENS = 32  # of a sample's prompt, and of its reply
_COUNTED_AT_ONCE = 1 << 24


class AFTSample(NamedTuple):
    tokens: np.ndarray  # each but the last is an input
    first_target: int

    @property
    def labels(self) -> np.ndarray:
        return np.where(np.arange(1, len(self.tokens)) >= self.first_target, self.tokens[1:], UNSCORED)


class AFTSamples(Samples[AFTSample]):
    weights: np.ndarray | None = None  # of each token's loss, under a frequency penalty

    def __init__(self, share: Share, order: Order, settings: Settings, tokenizer: Tokenizer) -> None:
        self.corpus = share.corpus
        self.order = order
        self.tokenizer = tokenizer
        self.seq_length = settings.network.seq_length
        self.score_reply_only = settings[AFTSettings].score_reply_only
        super().__init__(self._find_items(share.documents), share.corpus.fingerprint_of(share.documents))

    @abstractmethod
    def _find_items(self, documents: range) -> int:
        """It gives their number."""

    @abstractmethod
    def count_targets(self) -> np.ndarray:
        """How often each id is a target in an epoch."""

    @abstractmethod
    def prompt_and_reply(self, index: int) -> tuple[list[int], list[int]]: ...

    @property
    def losses(self) -> tuple[str, ...]:
        return ("lm loss",) if self.weights is None else ("penalized loss",)

    def pack(self, samples: Sequence[AFTSample]) -> Packed:
        packed = pack_tokens({"tokens": [one.tokens[:-1] for one in samples]}, [one.labels for one in samples])
        packed.counts = dict.fromkeys(("lm loss", "accuracy", *self.losses), len(packed["scored"]))
        if self.weights is not None:
            packed.tensors["weights"] = torch.from_numpy(self.weights[packed["labels"].numpy()])
        if len(packed["scored"]) == packed.num_tokens:
            del packed.tensors["scored"]
        return packed

    def to_megatron(self, sample: AFTSample) -> MegatronSample:
        tokens = pad(sample.tokens[:-1], self.seq_length, self.tokenizer.pad)
        return {"tokens": tokens, **pad_labels(sample.labels, self.seq_length)}


class Windows(AFTSamples):
    """The documents end to end, cut every `--seq-length` tokens. In training, the cuts move with each epoch."""

    why_empty = "it has under two tokens. Add text, or change --split"

    def _find_items(self, documents: range) -> int:
        bounds = self.corpus.bounds
        self.stream = self.corpus.span(int(bounds[documents.start]), int(bounds[documents.stop]))
        return math.ceil((len(self.stream) - 1) / self.seq_length)

    def _start(self, index: int) -> int:
        epoch = index // self.num_items
        shift = derive_key(self.order.key, "shift", epoch) % self.seq_length if self.order.shuffled else 0
        return self.order.item(index, self.num_items) * self.seq_length + shift

    def name(self, index: int) -> str:
        return f"token {self._start(index):,} on"

    def make_sample(self, index: int) -> AFTSample:
        start = self._start(index)
        size = self.seq_length + 1
        if not self.order.shuffled:  # only training wraps around the end
            size = min(size, len(self.stream) - start)
        try:
            return AFTSample(native.pack_documents(self.stream, start, size, self.tokenizer.vocab_size), 1)
        except ValueError as error:
            raise UserError(f"{self.corpus.label}, {self.name(index)}: {error}. Check the tokenizer flags.") from None

    def prompt_and_reply(self, index: int) -> tuple[list[int], list[int]]:
        tokens = self.make_sample(index).tokens.tolist()
        middle = len(tokens) // 2
        return tokens[:middle][-SHOWN_TOKENS:], tokens[middle:][:SHOWN_TOKENS]

    def count_targets(self) -> np.ndarray:
        counts = np.zeros(self.tokenizer.vocab_size, np.int64)
        for start in range(0, len(self.stream), _COUNTED_AT_ONCE):
            block = self.stream[start : start + _COUNTED_AT_ONCE]
            counts += np.bincount(block, minlength=len(counts))[: len(counts)]
        return counts


class Pairs(AFTSamples):
    """`prompt [SOS] reply [EOS]`"""

    def _find_items(self, documents: range) -> int:
        sizes = self.corpus.lengths[2 * documents.start : 2 * documents.stop].reshape(-1, 2).sum(1) + 1
        self.kept = documents.start + np.flatnonzero(sizes <= self.seq_length)
        self.why_empty = f"every pair there is over --seq-length {self.seq_length}. Raise it"
        dropped = len(documents) - len(self.kept)
        if dropped:
            notice(f"{dropped:,} of {count(len(documents), 'pair')} are over --seq-length {self.seq_length}: dropped.")
        return len(self.kept)

    def _pair(self, index: int) -> int:
        return int(self.kept[self.order.item(index, self.num_items)])

    def name(self, index: int) -> str:
        return self.corpus.name(self._pair(index))

    def prompt_and_reply(self, index: int) -> tuple[list[int], list[int]]:
        item = 2 * self._pair(index)
        return [*self.corpus[item].tolist(), self.tokenizer.sos], self.corpus[item + 1].tolist()

    def make_sample(self, index: int) -> AFTSample:
        prompt, reply = self.prompt_and_reply(index)
        return AFTSample(np.array([*prompt, *reply, self.tokenizer.eos]), len(prompt) if self.score_reply_only else 1)

    def count_targets(self) -> np.ndarray:
        counts = np.zeros(self.tokenizer.vocab_size, np.int64)
        for tokens, first_target in map(self.make_sample, range(self.num_items)):
            np.add.at(counts, tokens[first_target:], 1)
        return counts
