"""Text to ids, behind one interface."""

from megalite.tokenizer.base import Description, Tokenizer
from megalite.tokenizer.building import build_tokenizer, find_tokenizer_type, learn_tokenizer, restore_tokenizer
from megalite.tokenizer.protein import ProteinTokenizer

__all__ = [
    "Description",
    "ProteinTokenizer",
    "Tokenizer",
    "build_tokenizer",
    "find_tokenizer_type",
    "learn_tokenizer",
    "restore_tokenizer",
]
