"""Labelled examples, held in memory."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megalite.data.samples import MegatronSample, Order, Packed, Samples
from megalite.model.bert.framing import Encoded
from megalite.model.finetune.tasks.base import Labelled, Task
from megalite.model.finetune.views import View, Viewer


class LabelledSample(NamedTuple):
    views: list[View]
    truth: np.ndarray


class LabelledSamples(Samples[LabelledSample]):
    def __init__(
        self, examples: Sequence[Encoded], targets: Sequence[np.ndarray], order: Order, task: Task, viewer: Viewer
    ) -> None:
        self.examples = examples
        self.targets = targets
        self.order = order
        self.task = task
        self.viewer = viewer
        truth = np.concatenate(targets)
        digest = hashlib.sha256(truth.tobytes())
        for example in examples:
            digest.update(example.framed.tokens.tobytes())
        super().__init__(len(examples), digest.hexdigest()[:16])
        self.weights = task.weigh_classes(truth) if task.settings.class_weights and order.shuffled else None

    @property
    def losses(self) -> tuple[str, ...]:
        return ("loss",) if self.weights is None else ("weighted loss",)

    def _item(self, index: int) -> int:
        return self.order.item(index, self.num_items)

    def select(self, indices: Sequence[int]) -> Labelled:
        """Those samples' examples, with all their targets."""
        items = list(map(self._item, indices))
        return Labelled([self.examples[item] for item in items], np.concatenate([self.targets[item] for item in items]))

    def make_sample(self, index: int) -> LabelledSample:
        item = self._item(index)
        views = self.viewer.look(self.examples[item], self.order.sample_key(index) if self.order.shuffled else None)
        return LabelledSample(views, self.targets[item][views[0].owned.start : views[-1].owned.stop])

    def name(self, index: int) -> str:
        return self.examples[self._item(index)].place

    def cost(self, index: int) -> float:
        return self.viewer.count_tokens(self.examples[self._item(index)])

    def pack(self, samples: Sequence[LabelledSample]) -> Packed:
        batch = self.viewer.pack([sample.views for sample in samples])
        self.task.add_targets(batch, np.concatenate([sample.truth for sample in samples]), self.weights)
        return batch

    def to_megatron(self, sample: LabelledSample) -> MegatronSample:
        tokens, types = sample.views[0].example.framed
        return {"text": tokens, "types": types, "label": sample.truth if self.task.by_residue else sample.truth[0]}
