"""Classes, numbers and labels for new sequences, texts and alignments."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megalite.formats.alignments import Alignment, find_alignments, looks_like_alignment
from megalite.formats.examples import Example, ExampleReader, Examples
from megalite.formats.inputs import find_input
from megalite.formats.readers import Text
from megalite.inference.predictor import Predictor, Predicts
from megalite.messages import UserError
from megalite.model.bert.predictor import Encoder, as_examples
from megalite.model.finetune.alignments import Alignments, as_example
from megalite.model.finetune.network import ClassifierStage, FineTunedStage, MSAClassifierStage
from megalite.model.finetune.tasks.regression import Regression
from megalite.model.finetune.views import View, Viewer

_TOKENS_A_BATCH = 8192


class FineTuned(Predictor[Any], Predicts):
    module: FineTunedStage

    @property
    def labels(self) -> list[str]:
        """The classes, the labels or the targets."""
        return self.module.task.labels

    @abstractmethod
    def _read(self, path: str, reader: ExampleReader, alignments: str | None) -> Examples: ...

    def predict_table(self, path: str, reader: ExampleReader, alignments: str | None) -> Iterator[list[object]]:
        task = self.module.task
        yield ["id", *task.columns]
        for name, outputs in self._run_examples(self._read(path, reader, alignments), path):
            yield [name, *task.to_cells(outputs)]

    def _predict_examples(self, examples: Iterable[Example | UserError]) -> Any:
        task = self.module.task
        predictions = [task.to_prediction(outputs) for _, outputs in self._run_examples(examples, "the inputs")]
        return np.array(predictions) if isinstance(task, Regression) else predictions

    def _classify(self, examples: Iterable[Example | UserError]) -> Any:
        task = self.module.task
        if isinstance(task, Regression):
            raise UserError(f"{self.checkpoint.path} is a regression model, which has no classes. Call predict.")
        outputs = [outputs for _, outputs in self._run_examples(examples, "the inputs")]
        return outputs if task.by_residue else np.array([row for (row,) in outputs])

    def _run_examples(self, examples: Iterable[Example | UserError], origin: str) -> Iterator[tuple[str, np.ndarray]]:
        viewer = Viewer.of(self.settings)
        for samples in _in_batches(map(viewer.look, viewer.encode(examples, self.tokenizer, origin)), viewer):
            batch = viewer.pack(samples)
            outputs = self.module.task.to_outputs(self.module.classify(self._encode(batch), batch)).cpu()
            for views, rows in zip(samples, outputs.split(list(batch.rows)), strict=True):
                yield views[0].example.name, rows.numpy()


class Classifier(FineTuned, Encoder):
    module: ClassifierStage

    def predict(self, texts: Sequence[Text]) -> Any:
        """For each text its class, its list of labels, or its string of labels. For regression, an array."""
        return self._predict_examples(as_examples(texts))

    def classify(self, texts: Sequence[Text]) -> Any:
        """The probabilities, `[texts, labels]`. For a label a residue, a list of `[residues, labels]`."""
        return self._classify(as_examples(texts))

    def _read(self, path: str, reader: ExampleReader, alignments: str | None) -> Examples:
        if alignments:
            raise UserError(f"{self.checkpoint.path} was fine-tuned on single sequences. Drop --alignments.")
        return reader.read([path])


class MSAClassifier(FineTuned):
    """As `Classifier`. The inputs are alignments or, given one `alignment`, its mutants or their sequences."""

    module: MSAClassifierStage

    def predict(self, inputs: Sequence[Any], alignment: Alignment | None = None) -> Any:
        return self._predict_examples(_to_examples(inputs, alignment))

    def classify(self, inputs: Sequence[Any], alignment: Alignment | None = None) -> Any:
        return self._classify(_to_examples(inputs, alignment))

    def _read(self, path: str, reader: ExampleReader, alignments: str | None) -> Examples:
        if alignments:
            columns = dataclasses.replace(reader.columns, text_column=reader.columns.text_column or "mutant")
            examples = dataclasses.replace(reader, columns=columns, needs_text=False).read([path])
            return Alignments.read(alignments).attach(examples)
        if Path(path).is_file() and not looks_like_alignment(find_input(path)):
            raise UserError(f"{path} is no alignment, and this model reads alignments. Add --alignments.")
        return map(as_example, find_alignments([path]))


def _to_examples(inputs: Sequence[Any], alignment: Alignment | None) -> Examples:
    if alignment is not None:
        return Alignments([alignment], alignment.name).attach(as_examples(inputs))
    if not all(isinstance(one, Alignment) for one in inputs):
        raise UserError("this model reads alignments. Give a list of them, or mutants and their alignment=.")
    return map(as_example, inputs)


def _in_batches(samples: Iterable[list[View]], viewer: Viewer) -> Iterator[list[list[View]]]:
    batch = []
    tokens = 0
    for views in samples:
        batch.append(views)
        tokens += len(views) * viewer.count_tokens(views[0].example)
        if tokens >= _TOKENS_A_BATCH:
            yield batch
            batch = []
            tokens = 0
    if batch:
        yield batch
