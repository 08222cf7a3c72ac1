"""Protein letters. Our own ids are Protein-MSA's, and csrc/helpers.h has the same table."""

from functools import cached_property
from typing import Any

from megalite.tokenizer.lists import SPECIAL_TOKENS, ListTokenizer

TOKENS = [*SPECIAL_TOKENS, *"ABCDEFGHIKLMNOPQRSTUVWXYZ-|"]
PAD, MASK, CLS, SEP, UNK = range(5)
GAP, END_OF_QUERY = TOKENS.index("-"), TOKENS.index("|")
AMINO_ACIDS = [TOKENS.index(letter) for letter in "ACDEFGHIKLMNPQRSTVWY"]


class ProteinTokenizer(ListTokenizer):
    """Case, spaces and a final `*` make no difference. An imported model brings its own `tokens`."""

    def __init__(self, description: dict[str, Any] | None = None) -> None:
        super().__init__(description or {"type": "MSA", "tokens": TOKENS})
        self.ids |= dict.fromkeys(self.description.get("as_x", "J"), self.ids["X"])
        if "-" in self.ids:
            self.ids.setdefault(".", self.ids["-"])

    def tokenize(self, text: Any) -> list[int]:
        return super().tokenize("".join(text.split()).upper().removesuffix("*"))

    @cached_property
    def ordinary(self) -> list[int]:
        return sorted(self.ids[TOKENS[index]] for index in AMINO_ACIDS)
