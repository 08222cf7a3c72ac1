"""Classes for new sequences and texts."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from megalite.formats.examples import Example
from megalite.formats.readers import Text
from megalite.inference.predictor import Classifies
from megalite.messages import UserError
from megalite.model.bert.framing import Encoded
from megalite.model.bert.predictor import Encoder, as_examples
from megalite.model.finetune.network import ClassifierStage
from megalite.model.finetune.samples import pack_for_pooling

_TOKENS_A_BATCH = 8192


class Classifier(Encoder, Classifies):
    module: ClassifierStage

    @property
    def labels(self) -> list[str]:
        return self.module.task.labels or []

    def classify(self, texts: Sequence[Text]) -> np.ndarray:
        """The probabilities, `[texts, labels]`."""
        return np.array([row for _, row in self.classify_examples(as_examples(texts), "the texts")])

    def classify_examples(
        self, examples: Iterable[Example | UserError], origin: str
    ) -> Iterator[tuple[str, np.ndarray]]:
        task = self.module.task
        for batch in _in_batches(self._make_encoder(self._room, task.keep_ends).encode(examples, origin)):
            packed = pack_for_pooling([example.framed for example in batch], task.pooling)
            rows = self.module.classify(self._encode(packed), packed).softmax(-1).cpu().numpy()
            yield from zip((example.name for example in batch), rows, strict=True)


def _in_batches(examples: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    batch = []
    tokens = 0
    for example in examples:
        batch.append(example)
        tokens += len(example.framed.tokens)
        if tokens >= _TOKENS_A_BATCH:
            yield batch
            batch = []
            tokens = 0
    if batch:
        yield batch
