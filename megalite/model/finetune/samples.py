"""Labelled examples, held in memory."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from megalite.data.samples import MegatronSample, Order, Packed, Samples
from megalite.model.bert.framing import Encoded, Framed, find_cls_places, pack_framed
from megalite.model.finetune.labels import number_labels
from megalite.model.finetune.settings import ClassifierSettings


class LabelledSample(NamedTuple):
    framed: Framed
    label: int


def pack_for_pooling(sequences: Sequence[Framed], pooling: str) -> Packed:
    packed = pack_framed(sequences)
    if pooling == "cls":
        packed.tensors["scored"] = torch.from_numpy(find_cls_places(sequences))
    return packed


class LabelledSamples(Samples[LabelledSample]):
    def __init__(self, examples: Sequence[Encoded], order: Order, settings: ClassifierSettings) -> None:
        self.examples = examples
        self.order = order
        self.pooling = settings.pooling
        self.classes = number_labels(examples, settings.labels or [])
        digest = hashlib.sha256(self.classes.tobytes())
        for example in examples:
            digest.update(example.framed.tokens.tobytes())
        super().__init__(len(examples), digest.hexdigest()[:16])

        self.weights = None  # by class. Their mean over the examples is 1.
        if settings.class_weights and order.shuffled:
            sizes = np.bincount(self.classes)
            self.weights = (len(examples) / np.count_nonzero(sizes) / sizes.clip(1)).astype(np.float32)

    @property
    def losses(self) -> tuple[str, ...]:
        return ("loss",) if self.weights is None else ("weighted loss",)

    def make_sample(self, index: int) -> LabelledSample:
        item = self.order.item(index, self.num_items)
        return LabelledSample(self.examples[item].framed, int(self.classes[item]))

    def name(self, index: int) -> str:
        return self.examples[self.order.item(index, self.num_items)].place

    def cost(self, index: int) -> float:
        return len(self.make_sample(index).framed.tokens)

    def pack(self, samples: Sequence[LabelledSample]) -> Packed:
        packed = pack_for_pooling([one.framed for one in samples], self.pooling)
        labels = [one.label for one in samples]
        packed.tensors["labels"] = torch.tensor(labels)
        if self.weights is not None:
            packed.tensors["weights"] = torch.from_numpy(self.weights[labels])
        packed.counts = dict.fromkeys(("loss", "accuracy", *self.losses), len(samples))
        return packed

    def to_megatron(self, sample: LabelledSample) -> MegatronSample:
        return {"text": sample.framed.tokens, "types": sample.framed.types, "label": sample.label}
