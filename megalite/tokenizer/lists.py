"""Tokenizers that look each character, residue, code or number up in a list."""

from collections.abc import Iterable

from megalite.formats.proteins import SPECIAL_TOKENS
from megalite.formats.readers import Text
from megalite.tokenizer.base import Description, Tokenizer

SPECIAL = {token[1:-1].lower(): index for index, token in enumerate(SPECIAL_TOKENS)}


class ListTokenizer(Tokenizer):
    """`Character` takes each character. `Codes` takes each entry of a list, or each word of a string."""

    def __init__(self, description: Description) -> None:
        super().__init__(description, description["tokens"], description.get("special", SPECIAL))
        self.separator = " " if self.kind == "Codes" else ""
        special = set(self.special.values())
        self.ids = {token: index for index, token in enumerate(self.tokens) if index not in special}

    def tokenize(self, text: Text) -> list[int]:
        unknown = self.special["unk"]
        symbols = text.split() if self.separator and isinstance(text, str) else text
        return [self.ids.get(str(symbol), unknown) for symbol in symbols]

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.separator.join(self.tokens[index] for index in ids)


class NullTokenizer(Tokenizer):
    """Ids that the user made: a list, or numbers with spaces between them."""

    def __init__(self, description: Description) -> None:
        self.size = description["size"]
        super().__init__(description, list(map(str, range(self.size))), {})

    def tokenize(self, text: Text) -> list[int]:
        ids = [int(word) if word.isdecimal() else -1 for word in text.split()] if isinstance(text, str) else text
        for place, index in enumerate(ids, 1):
            if type(index) is not int or not 0 <= index < self.size:
                raise ValueError(
                    f"token {place} is outside the vocabulary: it is no whole number from 0 to {self.size - 1}. Mend "
                    "it, or raise --vocab-size"
                )
        return list(map(int, ids))

    def detokenize(self, ids: Iterable[int]) -> str:
        return " ".join(self.tokens[index] for index in ids)
