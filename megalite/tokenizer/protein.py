"""Protein letters."""

from functools import cached_property

from megalite.formats.proteins import AMINO_ACID_LETTERS, TOKENS
from megalite.formats.readers import Text
from megalite.tokenizer.base import Description
from megalite.tokenizer.lists import ListTokenizer


class ProteinTokenizer(ListTokenizer):
    """Case, spaces and a final `*` make no difference. An imported model brings its own `tokens`."""

    def __init__(self, description: Description | None = None) -> None:
        super().__init__(description or {"type": "MSA", "tokens": TOKENS})
        self.ids |= dict.fromkeys(self.description.get("as_x", "J"), self.ids["X"])
        if "-" in self.ids:
            self.ids.setdefault(".", self.ids["-"])

    def tokenize(self, text: Text) -> list[int]:
        return super().tokenize("".join(str(text).split()).upper().removesuffix("*"))

    @cached_property
    def ordinary(self) -> list[int]:
        return sorted(self.ids[letter] for letter in AMINO_ACID_LETTERS)
