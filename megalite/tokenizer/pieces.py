"""SentencePiece: a user's model, or one learned from the corpus."""

import base64
import io
import random
import re
from collections.abc import Iterable, Sequence

from megalite.formats.readers import Text
from megalite.messages import UserError, notice, require
from megalite.tokenizer.base import Description, Tokenizer

_LINES_LEARNED = 500_000
_LINE = re.compile(r"\S.{0,1000}(?!\S)|\S{1,1000}")


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, description: Description) -> None:
        self.model = base64.b64decode(description["model"])
        self.pieces = pieces = require("sentencepiece", "text").SentencePieceProcessor(model_proto=self.model)
        tokens = pieces.id_to_piece(list(range(len(pieces))))
        special = {"pad": pieces.pad_id(), "unk": pieces.unk_id(), "sos": pieces.bos_id(), "eos": pieces.eos_id()}
        for role in ("cls", "sep", "mask"):
            name = f"[{role.upper()}]"
            special[role] = tokens.index(name) if name in tokens else -1
        super().__init__(description, tokens, {role: index for role, index in special.items() if index >= 0})

    def tokenize(self, text: Text) -> list[int]:
        return self.pieces.encode(text)

    def tokenize_many(self, texts: Sequence[Text]) -> list[list[int]]:
        return self.pieces.encode(list(texts), num_threads=1)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.pieces.decode([int(index) for index in ids if index < len(self.pieces)])

    def continues_word(self, token: str) -> bool:
        return token[0].isalnum()


def describe_pieces(model: bytes) -> Description:
    return {"type": "SentencePieceTokenizer", "model": base64.b64encode(model).decode()}


def sample_lines(texts: Iterable[str]) -> list[str]:
    """A seeded sample of the whole corpus, of a bounded size."""
    kept: list[str] = []
    generator = random.Random(0)
    for seen, line in enumerate((line for text in texts for line in _LINE.findall(text)), 1):
        if seen <= _LINES_LEARNED:
            kept.append(line)
            continue
        place = int(generator.random() * seen)
        if place < _LINES_LEARNED:
            kept[place] = line
    return kept


def learn_pieces(lines: Sequence[str], size: int) -> Description:
    model = io.BytesIO()
    try:
        require("sentencepiece", "text").SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=0.9999,
            max_sentence_length=1 << 16,
            pad_id=0,
            pad_piece="[PAD]",
            unk_id=1,
            unk_piece="[UNK]",
            bos_id=2,
            bos_piece="[SOS]",
            eos_id=3,
            eos_piece="[EOS]",
            control_symbols=["[CLS]", "[SEP]", "[MASK]"],
            num_threads=4,  # fixed, since the result depends on it
            minloglevel=2,
        )
    except RuntimeError as error:
        cause = str(error).split("] ")[-1].split(". ")[0]
        raise UserError(
            f"SentencePiece cannot learn {size} pieces ({cause}). Raise --vocab-size, or add text."
        ) from None
    description = describe_pieces(model.getvalue())
    learned = SentencePieceTokenizer(description).vocab_size
    if learned < size:
        notice(f"the text is enough for {learned:,} pieces, not {size:,}.")
    return description
