"""Tokenizers, built from flags or from the description that a dataset or a checkpoint keeps."""

from pathlib import Path
from typing import Any

from megalite.config.schema import TokenizerConfig
from megalite.messages import UserError
from megalite.tokenizer.base import Tokenizer
from megalite.tokenizer.protein import TOKENS, ProteinTokenizer

__all__ = ["ProteinTokenizer", "Tokenizer", "build_tokenizer", "restore_tokenizer"]


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """Protein-MSA's scripts name a WordPiece tokenizer and a file of protein letters: that is the MSA tokenizer."""
    if config.vocab_file:
        try:
            tokens = Path(config.vocab_file).read_text(encoding="utf-8-sig", errors="replace").split()
        except OSError as error:
            raise UserError(f"--vocab-file {config.vocab_file}: {error.strerror}. Check the path.") from None
        if tokens != TOKENS:
            raise UserError(
                f"--vocab-file {config.vocab_file} has {len(tokens)} tokens that are not the {len(TOKENS)} of the MSA "
                "vocabulary, in its order. Alignments need no vocabulary file: drop the flag."
            )
    return ProteinTokenizer()


def restore_tokenizer(description: dict[str, Any]) -> Tokenizer:
    if description["type"] != "MSA":
        raise UserError(f"this megalite does not know the tokenizer {description['type']}. Upgrade megalite.")
    return ProteinTokenizer()
