"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from megalite.messages import UserError


class Tokenizer(ABC):
    """Text to ids and back, with Megatron's names."""

    def __init__(self, kind: str, tokens: list[str], special: dict[str, int]) -> None:
        self.kind = kind  # its --tokenizer-type
        self.tokens = tokens  # by id
        self.special = special  # ids by role: pad, mask, cls, sep, unk

    @abstractmethod
    def tokenize(self, text: str) -> list[int]: ...

    @abstractmethod
    def detokenize(self, ids: Iterable[int]) -> str: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """All that is needed to build it again, as JSON. Datasets and checkpoints keep this."""

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    @cached_property
    def vocab(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @cached_property
    def inv_vocab(self) -> dict[int, str]:
        return dict(enumerate(self.tokens))

    def _special(self, role: str) -> int:
        if role not in self.special:
            raise UserError(f"this needs a {role} token, and {self} has none. Use another --tokenizer-type.")
        return self.special[role]

    pad = property(lambda self: self._special("pad"))
    mask = property(lambda self: self._special("mask"))
    cls = property(lambda self: self._special("cls"))
    sep = property(lambda self: self._special("sep"))

    def __str__(self) -> str:
        return f"{self.kind} with {self.vocab_size:,} tokens"
