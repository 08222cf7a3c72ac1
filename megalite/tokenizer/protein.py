"""Protein letters, with Protein-MSA's ids. csrc/helpers.h has the same table."""

from collections.abc import Iterable
from typing import Any

from megalite.tokenizer.base import Tokenizer

TOKENS = ["[PAD]", "[MASK]", "[CLS]", "[SEP]", "[UNK]", *"ABCDEFGHIKLMNOPQRSTUVWXYZ-|"]
PAD, MASK, CLS, SEP, UNK = range(5)
GAP, END_OF_QUERY = TOKENS.index("-"), TOKENS.index("|")
AMINO_ACIDS = [TOKENS.index(letter) for letter in "ACDEFGHIKLMNPQRSTVWY"]


class ProteinTokenizer(Tokenizer):
    def __init__(self, kind: str = "MSA") -> None:
        super().__init__(kind, TOKENS, {"pad": PAD, "mask": MASK, "cls": CLS, "sep": SEP, "unk": UNK})

    def tokenize(self, text: str) -> list[int]:
        letters = "".join(text.split()).upper().replace("J", "X").replace(".", "-")
        return [self.vocab.get(letter, UNK) for letter in letters]

    def detokenize(self, ids: Iterable[int]) -> str:
        return "".join(TOKENS[index] for index in ids)

    def describe(self) -> dict[str, Any]:
        return {"type": self.kind, "tokens": TOKENS}
