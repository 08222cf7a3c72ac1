"""Tokenizers, built from flags or from the description that a dataset or a checkpoint keeps."""

from pathlib import Path
from typing import Any

from megalite.config.flags import flag_name
from megalite.config.schema import TOKENIZER_TYPES, TokenizerConfig
from megalite.files import read_bytes
from megalite.messages import UserError
from megalite.tokenizer import fast
from megalite.tokenizer.base import Tokenizer
from megalite.tokenizer.lists import ListTokenizer, NullTokenizer
from megalite.tokenizer.pieces import SentencePieceTokenizer, describe_pieces
from megalite.tokenizer.protein import TOKENS, ProteinTokenizer

__all__ = ["ProteinTokenizer", "Tokenizer", "build_tokenizer", "restore_tokenizer", "tokenizer_type"]

_CLASSES: dict[str, Any] = {
    **dict.fromkeys(TOKENIZER_TYPES, fast.FastTokenizer),
    **dict.fromkeys(("MSA", "Protein"), ProteinTokenizer),
    **dict.fromkeys(("Character", "Codes"), ListTokenizer),
    **{"NullTokenizer": NullTokenizer, "SentencePieceTokenizer": SentencePieceTokenizer},
}
_NEEDS = {
    **dict.fromkeys(("BertWordPieceLowerCase", "BertWordPieceCase"), ("vocab_file",)),
    **{"GPT2BPETokenizer": ("vocab_file", "merge_file"), "HuggingFaceTokenizer": ("tokenizer_model",)},
    "NullTokenizer": ("vocab_size",),
}
_TAKES = _NEEDS | {"SentencePieceTokenizer": ("tokenizer_model", "vocab_size"), "MSA": ("vocab_file",)}


def restore_tokenizer(description: dict[str, Any]) -> Tokenizer:
    if description["type"] not in _CLASSES:
        raise UserError(f"this megalite does not know the tokenizer {description['type']}. Upgrade megalite.")
    return _CLASSES[description["type"]](description)


def tokenizer_type(config: TokenizerConfig) -> str | None:
    """What the flags name or imply."""
    if config.tokenizer_type:
        return config.tokenizer_type
    if config.tokenizer_model:
        is_pieces = Path(config.tokenizer_model).is_file() and not config.tokenizer_model.endswith(".json")
        return "SentencePieceTokenizer" if is_pieces else "HuggingFaceTokenizer"
    if config.vocab_file and not config.merge_file:
        cased = any(
            token != token.lower() for token in fast.read_vocabulary(Path(config.vocab_file)) if token.isalpha()
        )
        return "BertWordPieceCase" if cased else "BertWordPieceLowerCase"
    return "GPT2BPETokenizer" if config.merge_file else None


def build_tokenizer(kind: str, config: TokenizerConfig) -> Tokenizer | None:
    """None for one that must be learned from the corpus."""
    for name in ("vocab_file", "merge_file", "tokenizer_model", "vocab_size"):
        if not getattr(config, name) and name in _NEEDS.get(kind, ()):
            raise UserError(f"--tokenizer-type {kind} needs {flag_name(name)}. Add it.")
        if getattr(config, name) and name not in _TAKES.get(kind, ()):
            raise UserError(f"--tokenizer-type {kind} has no use for {flag_name(name)}. Drop it, or choose another.")
    vocab, model = Path(config.vocab_file or ""), config.tokenizer_model
    if kind in ("MSA", "Protein"):
        if config.vocab_file and fast.read_vocabulary(vocab) != TOKENS:
            raise UserError(f"--vocab-file {vocab} is not the MSA vocabulary. Alignments need no such file: drop it.")
        return ProteinTokenizer({"type": kind, "tokens": TOKENS})
    if kind == "NullTokenizer":
        return NullTokenizer({"type": kind, "size": config.vocab_size})
    if kind == "GPT2BPETokenizer":
        return restore_tokenizer(fast.describe_bpe(vocab, Path(config.merge_file or "")))
    if kind.startswith("BertWordPiece"):
        return restore_tokenizer(fast.describe_vocabulary(vocab, kind, {}))
    if model and kind == "HuggingFaceTokenizer":
        return restore_tokenizer(fast.describe_pretrained(model))
    if model and config.vocab_size:
        raise UserError("--tokenizer-model and --vocab-size exclude each other: one gives a model, one trains it.")
    try:
        return restore_tokenizer(describe_pieces(read_bytes(Path(model)))) if model else None
    except RuntimeError:
        raise UserError(f"--tokenizer-model {model} is no SentencePiece model. Give its .model file.") from None
