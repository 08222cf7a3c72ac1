"""The protein alphabet. Its ids are Protein-MSA's, and csrc/helpers.h has the same table."""

import re

import numpy as np

SPECIAL_TOKENS = ["[PAD]", "[MASK]", "[CLS]", "[SEP]", "[UNK]"]
TOKENS = [*SPECIAL_TOKENS, *"ABCDEFGHIKLMNOPQRSTUVWXYZ-|"]
PAD, MASK, CLS, SEP, UNK = range(len(SPECIAL_TOKENS))
GAP = TOKENS.index("-")
END_OF_QUERY = TOKENS.index("|")
AMINO_ACID_LETTERS = "ACDEFGHIKLMNPQRSTVWY"
AMINO_ACIDS = [TOKENS.index(letter) for letter in AMINO_ACID_LETTERS]

SPACED_RESIDUES = r"[A-Z]( [A-Z]){9,}"  # as ProtBert takes them
_PROTEIN = re.compile(rf"([A-Z]{{15,}}|[a-z]{{20,}}|{SPACED_RESIDUES})\*?")


def to_letters(ids: np.ndarray) -> str:
    return "".join(TOKENS[index] for index in ids)


def looks_like_protein(text: str) -> bool:
    return _PROTEIN.fullmatch(text.strip()) is not None
