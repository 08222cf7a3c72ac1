"""Samples for BERT: a pair of sentence runs, a piece of text, a protein or a record of codes, masked."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from megalite.config import Settings
from megalite.data.cache import cached_array
from megalite.data.samples import MegatronSample, Order, Packed, Samples, pad, pad_labels
from megalite.data.sources import Share
from megalite.messages import UserError, count, notice
from megalite.model.bert.framing import Framed, find_cls_places, frame, pack_framed, start_of_latest_visits
from megalite.model.bert.settings import BertTaskSettings
from megalite.native import native
from megalite.tokenizer import Tokenizer

_NEVER_MASKED, _STARTS_WORD, _CONTINUES_WORD = range(3)  # the kinds of token that `native.mask_tokens` knows
_TRIES_FOR_ANOTHER_DOCUMENT = 10


class BertSample(NamedTuple):
    masked: Framed
    labels: np.ndarray
    binary_label: int  # of the second task


class _Body(NamedTuple):
    runs: list[np.ndarray]
    segments: np.ndarray | None = None
    binary_label: int = 0


class BertSamples(Samples[BertSample]):
    def __init__(self, share: Share, order: Order, settings: Settings, tokenizer: Tokenizer) -> None:
        corpus = share.corpus
        documents = share.documents
        self.corpus = corpus
        self.documents = documents
        self.order = order
        self.tokenizer = tokenizer
        self.tasks = settings[BertTaskSettings]
        self.mask_prob = settings.data.mask_prob
        self.seq_length = settings.network.seq_length
        self.makes_pairs = self.tasks.sentence_task in ("nsp", "sop")
        self.room = self.seq_length - (3 if self.makes_pairs else 2)
        if self.room < 2:
            raise UserError(f"--seq-length {self.seq_length} leaves no room beside [CLS] and [SEP]. Raise it.")
        self.token_kinds = _classify_tokens(tokenizer, self.tasks.whole_word_masking)
        self.replacements = np.array(tokenizer.ordinary)

        fingerprint = corpus.fingerprint_of(documents)
        bounds = np.array(corpus.bounds[documents.start : documents.stop + 1])
        self.spans: np.ndarray | None = None  # of text: a row of first item, stop, piece and pieces for each sample
        if corpus.content in ("text", "sentences"):
            self.spans = cached_array(
                settings.data,
                ("spans", fingerprint, self.room, self.makes_pairs),
                lambda: native.build_mapping(
                    bounds, np.require(corpus.lengths, None, "A"), self.room, self.makes_pairs
                ),
            )
        super().__init__(len(documents if self.spans is None else self.spans), fingerprint)
        self._check_second_task(bounds)

    def _check_second_task(self, bounds: np.ndarray) -> None:
        label = self.corpus.label
        if self.makes_pairs:
            self.why_empty = (
                f"every document of {label} there has one sentence, and --sentence-task {self.tasks.sentence_task} "
                "needs two. Use --bert-no-binary-head, or preprocess longer documents with --split-sentences"
            )
            single = int(np.count_nonzero(np.diff(bounds) < 2))
            if single and self.num_items and self.order.shuffled:
                notice(f"{count(single, 'document')} of one sentence make no pair, and are left out.")
        if self.tasks.sentence_task == "label":
            unlabelled = np.flatnonzero(self.corpus.lengths[bounds[:-1] + 2] == 0)
            if len(unlabelled):
                raise UserError(
                    f"{label}: record {self.documents.start + unlabelled[0] + 1} has no label. Give every record one, "
                    "or use --bert-no-binary-head."
                )

    @property
    def losses(self) -> tuple[str, ...]:
        return ("lm loss", "sentence loss") if self.tasks.sentence_task else ("lm loss",)

    def _document(self, item: int) -> int:
        if self.spans is None:
            return self.documents[item]
        return int(np.searchsorted(self.corpus.bounds, self.spans[item, 0], "right")) - 1

    def name(self, index: int) -> str:
        document = self._document(self.order.item(index, self.num_items))
        return f"record {document + 1}" if self.corpus.content == "records" else self.corpus.name(document)

    def make_sample(self, index: int) -> BertSample:
        key = self.order.sample_key(index)
        body = self._choose_body(self.order.item(index, self.num_items), random.Random(key))
        tokens, types = frame(body.runs, body.segments, self.tokenizer)
        try:
            masked, labels = native.mask_tokens(
                tokens, self.token_kinds, self.replacements, key, self.mask_prob, self.tokenizer.mask
            )
        except ValueError as error:
            raise UserError(f"{self.corpus.label}, {self.name(index)}: {error}. Check the tokenizer flags.") from None
        return BertSample(Framed(masked, types), labels, body.binary_label)

    def _choose_body(self, item: int, generator: random.Random) -> _Body:
        corpus = self.corpus
        if self.makes_pairs:
            return self._choose_pair(item, generator)
        if self.spans is not None:
            first, stop, piece, pieces = self.spans[item].tolist()
            tokens = corpus.span(first, stop)
            return _Body([tokens[len(tokens) * piece // pieces : len(tokens) * (piece + 1) // pieces]])
        first = int(corpus.bounds[self.documents[item]])
        tokens = corpus[first]
        if corpus.content == "sequences":
            start = generator.randrange(max(0, len(tokens) - self.room) + 1)
            return _Body([tokens[start : start + self.room]])
        segments = corpus[first + 1]
        start = start_of_latest_visits(segments, self.room)
        return _Body([tokens[start:]], segments[start:], int(corpus[first + 2].sum()))

    def _choose_pair(self, item: int, generator: random.Random) -> _Body:
        first, second = self._cut_in_two(item, generator)
        is_altered = generator.randrange(2)
        if is_altered and self.tasks.sentence_task == "nsp":
            other = self._choose_other_item(item, generator)
            if other == item:
                is_altered = 0
            else:
                _, second = self._cut_in_two(other, generator)
        room = generator.randint(2, self.room) if generator.random() < self.tasks.short_seq_prob else self.room

        # The longer gives way, and the place where they meet stays.
        from_first = min(len(first), max(room // 2, room - len(second)))
        runs = [first[len(first) - from_first :], second[: room - from_first]]
        if is_altered and self.tasks.sentence_task == "sop":
            runs.reverse()
        return _Body(runs, binary_label=is_altered)

    def _cut_in_two(self, item: int, generator: random.Random) -> tuple[np.ndarray, np.ndarray]:
        assert self.spans is not None
        first, stop = self.spans[item, :2].tolist()
        middle = generator.randrange(first + 1, stop)
        return self.corpus.span(first, middle), self.corpus.span(middle, stop)

    def _choose_other_item(self, item: int, generator: random.Random) -> int:
        """From another document, where there is one."""
        for _ in range(_TRIES_FOR_ANOTHER_DOCUMENT):
            other = generator.randrange(self.num_items)
            if self._document(other) != self._document(item):
                break
        return other

    def pack(self, samples: Sequence[BertSample]) -> Packed:
        """`scored` has the masked tokens and then, for a second task, each sample's `[CLS]`."""
        sequences, labels, binary_labels = zip(*samples, strict=True)
        packed = pack_framed(sequences, labels)
        scored = packed["scored"]
        packed.tensors["hidden"] = (packed["tokens"][scored] == self.tokenizer.mask).float()
        packed.counts = dict.fromkeys(("lm loss", "masked accuracy"), len(scored))
        packed.counts["mask-only loss"] = int(packed["hidden"].sum())
        if self.tasks.sentence_task:
            packed.tensors["scored"] = torch.cat([scored, torch.from_numpy(find_cls_places(sequences))])
            packed.tensors["is_random"] = torch.tensor(binary_labels)
            packed.counts |= dict.fromkeys(("sentence loss", "sentence accuracy"), len(samples))
        return packed

    def to_megatron(self, sample: BertSample) -> MegatronSample:
        return {
            "text": pad(sample.masked.tokens, self.seq_length, self.tokenizer.pad),
            "types": pad(sample.masked.types, self.seq_length, 0),
            **pad_labels(sample.labels, self.seq_length),
            "is_random": sample.binary_label,
            "truncated": int(len(sample.labels) == self.seq_length),
        }


def _classify_tokens(tokenizer: Tokenizer, whole_words: bool) -> np.ndarray:
    kinds = np.full(tokenizer.vocab_size, _STARTS_WORD, np.uint8)
    if whole_words:
        continues = np.array([tokenizer.continues_word(token) for token in tokenizer.tokens])
        kinds[continues] = _CONTINUES_WORD
        if not continues.any():
            notice(f"--whole-word-masking has no effect: {tokenizer.kind} has no pieces of words.")
    kinds[[index for role, index in tokenizer.special.items() if role != "unk"]] = _NEVER_MASKED
    return kinds
