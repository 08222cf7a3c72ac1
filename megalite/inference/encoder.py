"""Masked tokens, embeddings and classes from a BERT or an ESM-2."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from megalite.data.bert_dataset import frame
from megalite.data.classifier_dataset import Encoded, encode_examples, pack_examples
from megalite.data.examples import Example
from megalite.data.readers import Record
from megalite.data.samples import pack_tokens
from megalite.inference.predictor import Predictor
from megalite.messages import UserError

_TOKENS_A_BATCH = 8192


def _examples(texts: Sequence[Any]) -> list[Example]:
    if isinstance(texts, str):
        raise UserError("a list of texts is needed here, not one text. Put it in a list.")
    return [Example(Record(f"text {number}", str(number), [text]), None) for number, text in enumerate(texts, 1)]


def _batches(examples: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    batch, size = [], 0
    for example in examples:
        batch.append(example)
        if (size := size + len(example.tokens)) >= _TOKENS_A_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Encoder(Predictor):
    def fill_mask(self, text: str, top: int = 5) -> list[list[tuple[str, float]]]:
        """For each `[MASK]` in the text, the likeliest tokens and their probabilities."""
        tokenizer = self.tokenizer
        if getattr(self.module, "head", None) is None:
            raise UserError(f"{self.checkpoint.path} has no masked-token head. Use a pretraining run.")
        first, *rest = re.split(rf"\[MASK\]|{re.escape(tokenizer.tokens[tokenizer.mask])}", text)
        if not rest:
            raise UserError("the text has no [MASK]. Put one where the model should guess.")
        try:
            ids = tokenizer.tokenize(first) + [i for part in rest for i in (tokenizer.mask, *tokenizer.tokenize(part))]
        except ValueError as error:
            raise UserError(f"in the text, {error}.") from None
        tokens, _ = frame([np.array(ids)], None, tokenizer)
        states = self._encode(pack_tokens({"tokens": [tokens]}, [np.where(tokens == tokenizer.mask, 0, -1)]))
        probabilities = self.module.logits(states).float().softmax(-1)[:, : tokenizer.vocab_size]
        best = probabilities.topk(min(top, tokenizer.vocab_size))
        return [
            [(tokenizer.tokens[index], share) for index, share in zip(indices, shares, strict=True)]
            for indices, shares in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def embed(self, texts: Sequence[Any]) -> list[np.ndarray]:
        """For each text, the final states of its tokens, `[tokens, hidden]`, without `[CLS]` and `[SEP]`."""
        return [states for _, states in self.embed_examples(_examples(texts), "the texts")]

    def embed_examples(self, examples: Iterable[Example | UserError], origin: str) -> Iterator[tuple[str, np.ndarray]]:
        """One that is longer than the model takes is run in equal pieces."""
        room = self.config.seq_length - 2
        for one in encode_examples(examples, self.config, 1 << 31, origin):
            pieces = -(-(len(one.tokens) - 2) // room)
            runs, segments = (np.array_split(part[1:-1], pieces) for part in (one.tokens, one.types))
            states = []
            for tokens, types in (frame([run], own, self.tokenizer) for run, own in zip(runs, segments, strict=True)):
                states.append(self._encode(pack_tokens({"tokens": [tokens], "types": [types]}))[1:-1])
            yield one.name, torch.cat(states).float().cpu().numpy()


class Classifier(Encoder):
    @property
    def labels(self) -> list[str]:
        return self.config.labels

    def classify(self, texts: Sequence[Any]) -> np.ndarray:
        """The probabilities, `[texts, labels]`."""
        return np.array([row for _, row in self.classify_examples(_examples(texts), "the texts")])

    def classify_examples(
        self, examples: Iterable[Example | UserError], origin: str
    ) -> Iterator[tuple[str, np.ndarray]]:
        for batch in _batches(encode_examples(examples, self.config, self.config.seq_length - 2, origin)):
            packed = pack_examples(batch, self.config.pooling)
            rows = self.module.classify(self._encode(packed), packed).softmax(-1).cpu().numpy()
            yield from zip((one.name for one in batch), rows, strict=True)
