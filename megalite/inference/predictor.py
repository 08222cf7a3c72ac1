"""What `load_model` gives. A command asks for one of the abilities here, and so names no model."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from megalite.checkpoint.folder import Checkpoint
from megalite.data.samples import Packed
from megalite.data.tokenizing import choose_tokenizer
from megalite.formats.examples import Example, ExampleReader
from megalite.messages import UserError
from megalite.nn.stage import Stage
from megalite.tokenizer import Tokenizer

Module = TypeVar("Module", bound=Stage)


class Predictor(Generic[Module]):
    def __init__(self, module: Module, checkpoint: Checkpoint) -> None:
        self.module = module
        self.checkpoint = checkpoint
        self.settings = module.settings
        self.device = next(module.parameters()).device

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return choose_tokenizer(self.settings)

    def _encode(self, batch: Packed) -> Tensor:
        return self.module.encode(batch.to(self.device), None)  # type: ignore[operator]


class Embedding(NamedTuple):
    name: str
    tokens: np.ndarray  # `[tokens, hidden]`
    whole: np.ndarray  # `[hidden]`: their mean, or what an imported model's own pooling gives


class EncodesText(ABC):
    @abstractmethod
    def fill_mask(self, text: str, top: int = 5) -> list[list[tuple[str, float]]]:
        """For each `[MASK]` in the text, the likeliest tokens and their probabilities."""

    @abstractmethod
    def embed_examples(self, examples: Iterable[Example | UserError], origin: str) -> Iterator[Embedding]: ...


class Predicts(ABC):
    @abstractmethod
    def predict_table(self, path: str, reader: ExampleReader, alignments: str | None) -> Iterator[list[object]]:
        """A header, and then a row for each input of the file."""


class Generates(ABC):
    @abstractmethod
    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """The reply or the continuation, piece by piece. The keywords are the fields of `Sampling`."""
