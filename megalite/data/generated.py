"""Data for a run that names none. It has structure to learn, and is the same for every seed."""

import numpy as np

from megalite.data.alignments import to_item
from megalite.data.indexed import Corpus
from megalite.messages import notice
from megalite.tokenizer.protein import AMINO_ACIDS, GAP


def generate_alignments(families: int = 128) -> Corpus:
    notice("no --data-path: training on GENERATED alignments. The model will know nothing of real proteins.")
    random = np.random.default_rng(0)
    return Corpus.in_memory("the generated alignments", ([to_item(_family(random))] for _ in range(families)))


def _family(random: np.random.Generator) -> np.ndarray:
    """Rows that descend from the query. Some columns are conserved, and some pairs of columns change together."""
    rows, columns = random.integers(32, 192), random.integers(40, 280)
    query = random.integers(20, size=columns)
    rates = random.choice([0.03, 0.3, 0.6], size=columns)
    letters = np.where(random.random((rows, columns)) < rates, random.integers(20, size=(rows, columns)), query)
    letters[0] = query
    for leader, follower in random.permutation(columns)[: columns // 8 * 2].reshape(-1, 2):
        letters[:, follower] = (letters[:, leader] + query[follower] - query[leader]) % 20
    tokens = np.array(AMINO_ACIDS, np.uint8)[letters]
    for row in range(1, rows):  # homologues often cover only a part of the query
        tokens[row, : max(0, random.integers(-columns // 4, columns // 8))] = GAP
    return tokens
