"""Labelled examples for the classifier, held in memory."""

import hashlib
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from megalite.config import Config
from megalite.data.bert_dataset import frame, latest_visits, settle_segments
from megalite.data.entries import each, sound, without_bad
from megalite.data.examples import Example, read_examples
from megalite.data.generated import generated_text, topic_of
from megalite.data.preprocess import encode_texts
from megalite.data.readers import MOST_SEGMENTS, Record
from megalite.data.samples import Order, Packed, Samples, pack_tokens
from megalite.data.sources import tokenizer_of
from megalite.data.splits import SPLITS, Datasets, split_documents
from megalite.data.survey import given_tokenizer, learn_tokenizer
from megalite.keys import derive_key
from megalite.messages import UserError, count, notice
from megalite.tokenizer import ProteinTokenizer, Tokenizer, build_tokenizer, tokenizer_type


class Encoded(NamedTuple):
    name: str
    place: str
    tokens: np.ndarray  # with [CLS] and [SEP]
    types: np.ndarray
    label: str | None


def encode_examples(
    examples: Iterable[Example | UserError], config: Config, room: int, origin: str
) -> Iterator[Encoded]:
    """A text over `room` keeps its start, or with --keep-ends both ends. A record keeps its latest visits."""
    tokenizer, cut, unknown, total = tokenizer_of(config), 0, 0, 0
    entries = each(lambda example: (example, _encode(example.record, config)), examples)
    for example, ids in without_bad(entries, Counter()) if config.skip_bad else sound(entries):
        record, segments = example.record, None
        cut, unknown, total = cut + (len(ids) > room), unknown + int(np.sum(ids == tokenizer.unk)), total + len(ids)
        if record.numbers:
            segments = np.array(record.numbers[0])
            ids, segments = ids[(start := latest_visits(segments, room)) :], segments[start:]
        elif len(ids) > room:
            of_end = room // 2 if config.keep_ends else 0
            ids = np.concatenate([ids[: room - of_end], ids[len(ids) - of_end :]])
        yield Encoded(record.name, record.place, *frame([ids], segments, tokenizer), example.label)
    if cut:
        kept = "the latest visits" if record.numbers else "both ends" if config.keep_ends else "the start"
        notice(f"{origin}: {count(cut, 'example')} over {room:,} tokens, cut to {kept}.")
    if unknown:
        notice(f"{origin}: {unknown:,} of {count(total, 'token')} are unknown to {tokenizer}.")


def _encode(record: Record, config: Config) -> np.ndarray:
    tokenizer = tokenizer_of(config)
    (ids,) = encode_texts(record, record.texts, tokenizer)
    if not len(ids):
        raise UserError(f"{record.place}: the sequence is empty. Fill it in, or remove the example.")
    if isinstance(tokenizer, ProteinTokenizer) and tokenizer.unk in ids:
        raise UserError(f"{record.place}: this is no protein sequence. Mend it, or name the --text-column.")
    if record.numbers and 0 < (config.num_tokentypes or 0) <= max(record.numbers[0]):
        raise UserError(f"{record.place}: it has more segments than the model's {config.num_tokentypes}.")
    return ids


def pack_examples(examples: Sequence[Encoded], pooling: str) -> Packed:
    packed = pack_tokens({"tokens": [one.tokens for one in examples], "types": [one.types for one in examples]})
    if pooling == "cls":
        packed.tensors["scored"] = torch.tensor([0, *(len(one.tokens) for one in examples[:-1])]).cumsum(0)
    return packed


class LabelledSamples(Samples):
    def __init__(self, examples: Sequence[Encoded], order: Order, config: Config) -> None:
        ids = {label: index for index, label in enumerate(config.labels or [])}
        for one in examples:
            if one.label not in ids:
                raise UserError(
                    f"{one.place}: the label {one.label!r} is not among the training set's: "
                    f"{', '.join(list(ids)[:20])}. Correct it, or add such examples to the training set."
                )
        self.examples, self.order, self.pooling = examples, order, config.pooling
        self.classes = np.array([ids[one.label or ""] for one in examples])
        digest = hashlib.sha256(self.classes.tobytes() + b"".join(one.tokens.tobytes() for one in examples))
        super().__init__(len(examples), digest.hexdigest()[:16])
        self.packed, self.weights = True, None
        if config.class_weights and order.shuffled:  # their mean over the examples is 1
            sizes = np.bincount(self.classes)
            self.weights = (len(examples) / np.count_nonzero(sizes) / sizes.clip(1)).astype(np.float32)

    @property
    def losses(self) -> tuple[str, ...]:
        return ("loss",) if self.weights is None else ("weighted loss",)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.order.item(index, self.num_items)
        return {"example": self.examples[item], "label": self.classes[item]}

    def name(self, index: int) -> str:
        return self[index]["example"].place

    def cost(self, index: int) -> float:
        return len(self[index]["example"].tokens)

    def pack(self, samples: Sequence[dict[str, Any]]) -> Packed:
        packed = pack_examples([one["example"] for one in samples], self.pooling)
        labels = [one["label"] for one in samples]
        packed.tensors["labels"] = torch.tensor(labels)
        if self.weights is not None:
            packed.tensors["weights"] = torch.from_numpy(self.weights[labels])
        packed.counts = dict.fromkeys(("loss", "accuracy", *self.losses), len(samples))
        return packed


def stratified(examples: Sequence[Encoded], split: str, seed: int) -> list[list[Encoded]]:
    """Each class is divided by the weights. A class too small to divide stays in the first part."""
    dice, parts = random.Random(derive_key(seed, "split")), [0] * len(examples)
    for label in sorted({one.label or "" for one in examples}):
        members = sorted((i for i, one in enumerate(examples) if one.label == label), key=lambda _: dice.random())
        for part, share in enumerate(split_documents(len(members), split)):
            for place in share:
                parts[members[place]] = part
    return [[one for one, own in zip(examples, parts, strict=True) if own == part] for part in range(3)]


def _generated() -> Iterator[Example]:
    notice("no --train-data-path: training on GENERATED sentences, labelled by their topic.")
    for number, (sentence, *_) in enumerate(generated_text()[:600], 1):
        yield Example(Record(f"generated sentence {number}", str(number), [sentence]), topic_of(sentence))


def build_datasets(config: Config) -> Datasets:
    paths = [config.train_data_path or config.data_path, config.valid_data_path, config.test_data_path]
    read = [list(read_examples(one, config, labelled=True)) if one else [] for one in paths]
    read[0] = read[0] if any(paths) else list(_generated())
    records = [one.record for part in read for one in without_bad(part)]
    if config.tokenizer is None and not config.saved_tokenizer:
        config.tokenizer = tokenizer_for([record.texts[0] for record in records[: len(read[0])]], config)
    segmented = config.num_tokentypes is None and any(record.numbers for record in records)
    settle_segments(config, MOST_SEGMENTS + 1 if segmented else 0)
    parts = [
        list(encode_examples(part, config, config.seq_length - 2, (path or ["the generated data"])[0]))
        for part, path in zip(read, paths, strict=True)
    ]
    if config.labels is None:
        config.labels = sorted({one.label or "" for one in parts[0]})
        _check_labels(config.labels, parts[0])
    if "split" in config.given:
        parts = stratified(parts[0], config.split, config.seed)
    elif parts[0] and not parts[1]:
        parts[:2] = stratified(parts[0], "9,1", config.seed)[:2]
        notice(f"no --valid-data-path: a stratified tenth of the training set, {len(parts[1]):,}, picks the model.")
    orders = [Order(derive_key(config.seed, split), split == "train") for split in SPLITS]
    train, valid, test = (
        LabelledSamples(p, order, config) if p else None for p, order in zip(parts, orders, strict=True)
    )
    return train, valid, test


def _check_labels(labels: list[str], examples: Sequence[Encoded]) -> None:
    where = examples[0].place.rpartition(", line")[0] if examples else "the training set"
    if len(labels) < 2 or (len(examples) >= 10 and len(labels) == len(examples)):
        raise UserError(
            f"{where} has {count(len(labels), 'different label')} in {count(len(examples), 'example')}, which is no "
            "classification. Check --label-column."
        )
    sizes = Counter(one.label for one in examples)
    for one in [one for one in examples if sizes[one.label] == 1][:5]:
        notice(f"{one.place} is the only example with the label {one.label!r}.")
    for label, times in Counter(label.casefold() for label in labels).items():
        if times > 1:
            notice(f"{where}: {times} labels differ from {label!r} only in case, and count as different classes.")


def tokenizer_for(texts: Sequence[Any], config: Config) -> Tokenizer:
    """For a classifier with no pretrained model."""
    if tokenizer := given_tokenizer(config):
        return tokenizer
    if not (kind := tokenizer_type(config)):
        proteins = all(isinstance(text, str) and re.fullmatch("[A-Z]*", text) for text in texts)
        coded = any(isinstance(text, list) for text in texts)
        kind = "Codes" if coded or not (config.train_data_path or config.data_path) else "SentencePieceTokenizer"
        kind = "Protein" if proteins else kind
    return build_tokenizer(kind, config) or learn_tokenizer(kind, texts, config.vocab_size, "the training set")
