"""A tokenizer from flags, from a corpus, or from the description that a dataset or a checkpoint keeps."""

from collections.abc import Callable, Iterable
from pathlib import Path

from megalite.config.flags import flag_name
from megalite.config.groups import TOKENIZER_TYPES, TokenizerSettings
from megalite.files import read_bytes
from megalite.formats.proteins import SPECIAL_TOKENS, TOKENS
from megalite.formats.readers import Text
from megalite.messages import UserError
from megalite.tokenizer import fast
from megalite.tokenizer.base import Description, Tokenizer
from megalite.tokenizer.lists import ListTokenizer, NullTokenizer
from megalite.tokenizer.pieces import SentencePieceTokenizer, describe_pieces, learn_pieces, sample_lines
from megalite.tokenizer.protein import ProteinTokenizer

_CLASSES: dict[str, Callable[[Description], Tokenizer]] = {
    **dict.fromkeys(TOKENIZER_TYPES, fast.FastTokenizer),
    "MSA": ProteinTokenizer,
    "Protein": ProteinTokenizer,
    "Character": ListTokenizer,
    "Codes": ListTokenizer,
    "NullTokenizer": NullTokenizer,
    "SentencePieceTokenizer": SentencePieceTokenizer,
}
_NEEDED_FLAGS = {
    "BertWordPieceLowerCase": ("vocab_file",),
    "BertWordPieceCase": ("vocab_file",),
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "HuggingFaceTokenizer": ("tokenizer_model",),
    "NullTokenizer": ("vocab_size",),
}
_ALLOWED_FLAGS = _NEEDED_FLAGS | {"SentencePieceTokenizer": ("tokenizer_model", "vocab_size"), "MSA": ("vocab_file",)}
_DEFAULT_PIECES = 8000


def restore_tokenizer(description: Description) -> Tokenizer:
    if description["type"] not in _CLASSES:
        raise UserError(f"this megalite does not know the tokenizer {description['type']}. Upgrade megalite.")
    return _CLASSES[description["type"]](description)


def find_tokenizer_type(settings: TokenizerSettings) -> str | None:
    """What the flags name or imply."""
    if settings.tokenizer_type:
        return settings.tokenizer_type
    if settings.tokenizer_model:
        is_pieces = Path(settings.tokenizer_model).is_file() and not settings.tokenizer_model.endswith(".json")
        return "SentencePieceTokenizer" if is_pieces else "HuggingFaceTokenizer"
    if settings.merge_file:
        return "GPT2BPETokenizer"
    if settings.vocab_file:
        words = filter(str.isalpha, fast.read_vocabulary(Path(settings.vocab_file)))
        return "BertWordPieceCase" if any(word != word.lower() for word in words) else "BertWordPieceLowerCase"
    return None


def build_tokenizer(kind: str, settings: TokenizerSettings) -> Tokenizer | None:
    """None for one that must be learned from the corpus."""
    _check_flags(kind, settings)
    vocabulary = Path(settings.vocab_file or "")
    model = settings.tokenizer_model
    if kind in ("MSA", "Protein"):
        if settings.vocab_file and fast.read_vocabulary(vocabulary) != TOKENS:
            raise UserError(
                f"--vocab-file {vocabulary} is not the MSA vocabulary. Alignments need no such file: drop it."
            )
        return ProteinTokenizer({"type": kind, "tokens": TOKENS})
    if kind == "NullTokenizer":
        return NullTokenizer({"type": kind, "size": settings.vocab_size or 0})
    if kind == "GPT2BPETokenizer":
        return restore_tokenizer(fast.describe_bpe(vocabulary, Path(settings.merge_file or "")))
    if kind.startswith("BertWordPiece"):
        return restore_tokenizer(fast.describe_vocabulary(vocabulary, kind, {}))
    if not model:
        return None
    if kind == "HuggingFaceTokenizer":
        return restore_tokenizer(fast.describe_pretrained(model))
    if settings.vocab_size:
        raise UserError("--tokenizer-model and --vocab-size exclude each other: one gives a model, one trains it.")
    try:
        return restore_tokenizer(describe_pieces(read_bytes(Path(model))))
    except RuntimeError:
        raise UserError(f"--tokenizer-model {model} is no SentencePiece model. Give its .model file.") from None


def _check_flags(kind: str, settings: TokenizerSettings) -> None:
    for name in ("vocab_file", "merge_file", "tokenizer_model", "vocab_size"):
        is_given = bool(getattr(settings, name))
        if not is_given and name in _NEEDED_FLAGS.get(kind, ()):
            raise UserError(f"--tokenizer-type {kind} needs {flag_name(name)}. Add it.")
        if is_given and name not in _ALLOWED_FLAGS.get(kind, ()):
            raise UserError(f"--tokenizer-type {kind} has no use for {flag_name(name)}. Drop it, or choose another.")


def learn_tokenizer(kind: str, texts: Iterable[Text], size: int | None, origin: str) -> Tokenizer:
    if kind == "SentencePieceTokenizer":
        lines = sample_lines(text for text in texts if isinstance(text, str))
        if not lines:
            raise UserError(f"{origin} holds no text to learn a tokenizer from. Check the path.")
        return restore_tokenizer(learn_pieces(lines, size or _DEFAULT_PIECES))
    symbols: set[str] = set()
    for text in texts:
        symbols.update(map(str, text.split() if kind == "Codes" and isinstance(text, str) else text))
    return restore_tokenizer({"type": kind, "tokens": SPECIAL_TOKENS + sorted(symbols)})
