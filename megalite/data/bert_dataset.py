"""Samples for BERT: a pair of sentence runs, a piece of text, a protein or a record of codes, masked."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from megalite.config import Config, get_args
from megalite.data.generated import generate_text
from megalite.data.helpers import native
from megalite.data.indexed import Corpus
from megalite.data.readers import MOST_SEGMENTS
from megalite.data.samples import Order, Packed, Samples, pack_tokens, pad_sample, unpadded
from megalite.data.sources import cached_array, tokenizer_of
from megalite.data.splits import Datasets, build_splits, megatron_config
from megalite.messages import UserError, count, notice
from megalite.tokenizer import Tokenizer

Body = tuple[list[np.ndarray], np.ndarray | None, int]  # the runs of tokens, their segments if given, and the label


def frame(
    runs: Sequence[np.ndarray], segments: np.ndarray | None, tokenizer: Tokenizer
) -> tuple[np.ndarray, np.ndarray]:
    """`[CLS] A [SEP]` or `[CLS] A [SEP] B [SEP]`, and each token's segment: its run's number, unless given."""
    closed = (part for run in runs for part in (run, [tokenizer.sep]))
    tokens = np.concatenate([[tokenizer.cls], *closed], dtype=np.int64)
    if segments is not None:
        return tokens, np.concatenate([[0], segments, segments[-1:]], dtype=np.int64)
    return tokens, (np.arange(len(tokens)) > len(runs[0]) + 1).astype(np.int64)


def latest_visits(segments: np.ndarray, room: int) -> int:
    """Where to start so that whole visits fit, unless the last alone does not."""
    start = max(0, len(segments) - room)
    later = np.flatnonzero(segments[start:] != segments[start - 1]) if start else [0]
    return start + int(later[0] if len(later) else 0)


class BertSamples(Samples):
    def __init__(self, corpus: Corpus, documents: range, order: Order, config: Config) -> None:
        _settle_task(corpus, config)
        self.corpus, self.documents, self.order, self.config = corpus, documents, order, config
        self.tokenizer = tokenizer = tokenizer_of(config)
        self.pairs = config.sentence_task in ("nsp", "sop")
        self.room = config.seq_length - (3 if self.pairs else 2)
        if self.room < 2:
            raise UserError(f"--seq-length {config.seq_length} leaves no room beside [CLS] and [SEP]. Raise it.")
        self.kinds, self.ordinary = _mask_kinds(tokenizer, config.whole_word_masking), np.array(tokenizer.ordinary)
        fingerprint = corpus.fingerprint_of(documents)
        bounds = corpus.bounds[documents.start : documents.stop + 1]
        self.spans: np.ndarray | None = None
        if corpus.content in ("text", "sentences"):
            build = partial(native.build_mapping, np.array(bounds), np.require(corpus.lengths, None, "A"))
            key = "spans", fingerprint, self.room, self.pairs
            self.spans = cached_array(config, key, lambda: build(self.room, self.pairs))
        super().__init__(len(documents if self.spans is None else self.spans), fingerprint)
        if self.pairs:
            self.why_empty = (
                f"every document of {corpus.label} there has one sentence, and --sentence-task {config.sentence_task} "
                "needs two. Use --bert-no-binary-head, or preprocess longer documents with --split-sentences"
            )
            if (lone := np.count_nonzero(np.diff(bounds) < 2)) and self.num_items and order.shuffled:
                notice(f"{count(int(lone), 'document')} of one sentence make no pair, and are left out.")
        if config.sentence_task == "label" and (bare := np.flatnonzero(corpus.lengths[bounds[:-1] + 2] == 0)).size:
            raise UserError(
                f"{corpus.label}: record {documents.start + bare[0] + 1} has no label. Give every record one, or use "
                "--bert-no-binary-head."
            )

    @property
    def losses(self) -> tuple[str, ...]:
        return ("lm loss", "sentence loss") if self.config.sentence_task else ("lm loss",)

    def _document(self, place: int) -> int:
        if self.spans is None:
            return self.documents[place]
        return int(np.searchsorted(self.corpus.bounds, self.spans[place, 0], "right")) - 1

    def name(self, index: int) -> str:
        document = self._document(self.order.item(index, self.num_items))
        return f"record {document + 1}" if self.corpus.content == "records" else self.corpus.name(document)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Megatron's keys, padded to the sequence length. `is_random` is the label of the second task."""
        key, length = self.order.sample_key(index), self.config.seq_length
        runs, segments, label = self._body(self.order.item(index, self.num_items), random.Random(key))
        tokens, types = frame(runs, segments, self.tokenizer)
        try:
            masking = self.kinds, self.ordinary, key, self.config.mask_prob, self.tokenizer.mask
            tokens, labels = native.mask_tokens(tokens, *masking)
        except ValueError as error:
            raise UserError(f"{self.corpus.label}, {self.name(index)}: {error}. Check the tokenizer flags.") from None
        sample = pad_sample({"text": tokens, "types": types}, labels, length, self.tokenizer.pad)
        return sample | {"is_random": label, "truncated": int(len(tokens) == length)}

    def _body(self, place: int, dice: random.Random) -> Body:
        corpus = self.corpus
        if self.pairs:
            return self._pair(place, dice)
        if self.spans is not None:
            first, stop, piece, pieces = self.spans[place].tolist()
            tokens = corpus.span(first, stop)
            return [tokens[len(tokens) * piece // pieces : len(tokens) * (piece + 1) // pieces]], None, 0
        first = int(corpus.bounds[self.documents[place]])
        if corpus.content == "sequences":
            start = dice.randrange(max(0, len(corpus[first]) - self.room) + 1)
            return [corpus[first][start : start + self.room]], None, 0
        tokens, segments, label = (corpus[first + part] for part in range(3))
        start = latest_visits(segments, self.room)
        return [tokens[start:]], segments[start:], int(label.sum())

    def _halves(self, place: int, dice: random.Random) -> tuple[np.ndarray, np.ndarray]:
        assert self.spans is not None
        first, stop = self.spans[place, :2].tolist()
        middle = dice.randrange(first + 1, stop)
        return self.corpus.span(first, middle), self.corpus.span(middle, stop)

    def _pair(self, place: int, dice: random.Random) -> Body:
        (a, b), label, room = self._halves(place, dice), dice.randrange(2), self.room
        if label and self.config.sentence_task == "nsp":
            for _ in range(10):  # from another document, where there is one
                if self._document(other := dice.randrange(self.num_items)) != self._document(place):
                    break
            b, label = (self._halves(other, dice)[1], 1) if other != place else (b, 0)
        if dice.random() < self.config.short_seq_prob:
            room = dice.randint(2, room)
        of_a = min(len(a), max(room // 2, room - len(b)))  # the longer gives way, and the joint between them stays
        a, b = a[len(a) - of_a :], b[: room - of_a]
        return [b, a] if label and self.config.sentence_task == "sop" else [a, b], None, label

    def pack(self, samples: Sequence[dict[str, Any]]) -> Packed:
        """`scored` has the masked tokens and then, for a second task, each sample's `[CLS]`."""
        tokens, types, labels = (unpadded(samples, name) for name in ("text", "types", "labels"))
        packed = pack_tokens({"tokens": tokens, "types": types}, labels)
        scored = packed["scored"]
        packed.tensors["hidden"] = (packed["tokens"][scored] == self.tokenizer.mask).float()
        packed.counts = dict.fromkeys(("lm loss", "masked accuracy"), len(scored))
        packed.counts["mask-only loss"] = int(packed["hidden"].sum())
        if self.config.sentence_task:
            packed.tensors["scored"] = torch.cat([scored, torch.tensor([0, *map(len, tokens[:-1])]).cumsum(0)])
            packed.tensors["is_random"] = torch.tensor([sample["is_random"] for sample in samples])
            packed.counts |= dict.fromkeys(("sentence loss", "sentence accuracy"), len(samples))
        return packed


def _mask_kinds(tokenizer: Tokenizer, whole_words: bool) -> np.ndarray:
    kinds = np.ones(tokenizer.vocab_size, np.uint8)
    if whole_words:
        kinds += np.array(list(map(tokenizer.continues_word, tokenizer.tokens)))
        if kinds.max() == 1:
            notice(f"--whole-word-masking has no effect: {tokenizer.kind} has no pieces of words.")
    kinds[[index for role, index in tokenizer.special.items() if role != "unk"]] = 0
    return kinds


def _settle_task(corpus: Corpus, config: Config) -> None:
    """The first dataset decides the second task and the number of segments, where no flag or checkpoint has."""
    content = corpus.content
    if content in ("alignments", "pairs"):
        raise UserError(f"{corpus.label} holds {content}. BERT takes text, records, or FASTA with the type Protein.")
    if not (config.sentence_task or config.bert_no_binary_head):
        if content == "sentences" and config.num_tokentypes != 0:
            config.sentence_task = "nsp"
        elif content == "records" and corpus.lengths[2::3].any():
            config.sentence_task = "label"
        else:
            config.bert_no_binary_head = True
            notice("training on masked tokens alone: a second task needs --split-sentences, or records with labels.")
    task = config.sentence_task
    if task and content != ("records" if task == "label" else "sentences"):
        needs = "records with a label" if task == "label" else "documents of two sentences or more (--split-sentences)"
        raise UserError(
            f"--sentence-task {task} needs {needs}, and {corpus.label} has none. Use --bert-no-binary-head."
        )
    settle_segments(config, MOST_SEGMENTS + 1 if content == "records" else 2 if task else 0)


def settle_segments(config: Config, needed: int) -> None:
    if config.num_tokentypes is None:
        config.num_tokentypes = needed or 2 * (config.bert_norm == "post")
    elif 0 < config.num_tokentypes < needed:
        raise UserError(
            f"--num-tokentypes is {config.num_tokentypes}, and these data need {needed}. Use another model."
        )


def build_datasets(config: Config, sizes: Sequence[int], packed: bool = True) -> Datasets:
    """The training, validation and test sets that `config` describes; None for one that has no data."""
    config.split_sentences |= not config.bert_no_binary_head  # for raw files
    make = partial(BertSamples, config=config)
    return build_splits(config, make, lambda: generate_text(tokenizer_of(config)), sizes, packed)


def build_train_valid_test_datasets(
    data_prefix: Sequence[str] | str | None,
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    max_seq_length: int | None = None,
    masked_lm_prob: float = 0.15,
    short_seq_prob: float = 0.1,
    seed: int = 1234,
    skip_warmup: bool = True,
    binary_head: bool | None = None,
    *,
    seq_length: int | None = None,
) -> Datasets:
    """Megatron's builder, with padded batches. `data_impl` has no effect here."""
    args = get_args()
    flags: dict[str, Any] = {"model_type": "bert", "mask_prob": masked_lm_prob, "short_seq_prob": short_seq_prob}
    flags["seq_length"] = max_seq_length or seq_length or args.seq_length
    if binary_head is not None:
        flags |= {"bert_no_binary_head": not binary_head, "sentence_task": (args.sentence_task or "nsp") * binary_head}
    config = megatron_config(data_prefix, splits_string, seed, skip_warmup, **flags)
    datasets = build_datasets(config, train_valid_test_num_samples, packed=False)
    args.sentence_task, args.num_tokentypes = config.sentence_task or None, config.num_tokentypes
    return datasets
