"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NotRequired, TypedDict

from megalite.formats.readers import Text
from megalite.messages import UserError


class Description(TypedDict):
    """All that is needed to build a tokenizer again, as JSON. Datasets and checkpoints keep this."""

    type: str
    tokens: NotRequired[list[str]]  # by id
    special: NotRequired[dict[str, int]]  # by role
    as_x: NotRequired[str]  # the residues that are read as X
    size: NotRequired[int]  # NullTokenizer's
    json: NotRequired[str]  # the `tokenizers` library's own form
    model: NotRequired[str]  # a SentencePiece model, in base64


class Tokenizer(ABC):
    """Text to ids and back, with Megatron's names.

    Each has the roles `pad`, `mask`, `cls` and `sep`. Those that its source lacks are added after its own ids, so a
    special token never takes a user's id. `sos` and `eos` (or `eod`) are its own, or else `cls` and `sep`.
    """

    def __init__(self, description: Description, tokens: Sequence[str], special: dict[str, int]) -> None:
        self.description = description
        self.kind = description["type"]
        self.tokens = list(tokens)  # by id
        self.special = dict(special)  # by role
        for role in ("sep", "pad", "mask", "cls"):
            if role not in self.special:
                self.special[role] = len(self.tokens)
                self.tokens.append(f"[{role.upper()}]")
        self.pad = self.special["pad"]
        self.mask = self.special["mask"]
        self.cls = self.special["cls"]
        self.sep = self.special["sep"]
        self.unk = self.special.get("unk")
        self.sos = self.special.get("sos", self.cls)
        self.eos = self.eod = self.special.get("eos", self.sep)

    @abstractmethod
    def tokenize(self, text: Text) -> list[int]:
        """A special token's name in the text is text like any other."""

    @abstractmethod
    def detokenize(self, ids: Iterable[int]) -> str: ...

    def tokenize_many(self, texts: Sequence[Text]) -> Sequence[Sequence[int]]:
        return list(map(self.tokenize, texts))

    def continues_word(self, token: str) -> bool:
        return False

    def describe(self) -> Description:
        return self.description

    def check_same(self, other: "Tokenizer", ours: str, theirs: str) -> None:
        if self.tokens != other.tokens:
            raise UserError(
                f"{ours} has the vocabulary {self}, and {theirs} another: {other}. Preprocess all the data with one "
                "tokenizer: --tokenizer-from takes that of a dataset or a run."
            )

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    @cached_property
    def ordinary(self) -> list[int]:
        """The ids that may stand in for a masked token."""
        return sorted(set(range(self.vocab_size)) - set(self.special.values()))

    @cached_property
    def vocab(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @cached_property
    def inv_vocab(self) -> dict[int, str]:
        return dict(enumerate(self.tokens))

    def __str__(self) -> str:
        return f"{self.kind} with {self.vocab_size:,} tokens"
