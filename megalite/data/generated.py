"""Data for a run that names none. It has structure to learn, and is the same for every seed."""

import functools
import random
import zlib

import numpy as np

from megalite.data.alignments import to_item
from megalite.data.indexed import Corpus
from megalite.messages import notice
from megalite.tokenizer import Tokenizer
from megalite.tokenizer.protein import AMINO_ACIDS, GAP


def generate_alignments(families: int = 128) -> Corpus:
    notice("no --data-path: training on GENERATED alignments. The model will know nothing of real proteins.")
    dice = np.random.default_rng(0)
    items = ([to_item(_family(dice))] for _ in range(families))
    return Corpus.in_memory("the generated alignments", items, content="alignments")


def _family(dice: np.random.Generator) -> np.ndarray:
    """Rows that descend from the query. Some columns are conserved, and some pairs of columns change together."""
    rows, columns = dice.integers(32, 192), dice.integers(40, 280)
    query = dice.integers(20, size=columns)
    rates = dice.choice([0.03, 0.3, 0.6], size=columns)
    letters = np.where(dice.random((rows, columns)) < rates, dice.integers(20, size=(rows, columns)), query)
    letters[0] = query
    for leader, follower in dice.permutation(columns)[: columns // 8 * 2].reshape(-1, 2):
        letters[:, follower] = (letters[:, leader] + query[follower] - query[leader]) % 20
    tokens = np.array(AMINO_ACIDS, np.uint8)[letters]
    for row in range(1, rows):  # homologues often cover only a part of the query
        tokens[row, : max(0, dice.integers(-columns // 4, columns // 8))] = GAP
    return tokens


_TOPICS = [
    ("sailor captain pilot", "steers paints loads", "boat mast harbour", "wet salty"),
    ("baker cook waiter", "slices warms serves", "bread soup cake", "sweet fresh"),
    ("farmer shepherd gardener", "waters digs fences", "field orchard meadow", "green muddy"),
    ("painter singer poet", "signs sells studies", "portrait song poem", "sad famous"),
    ("doctor nurse chemist", "mixes weighs labels", "powder syrup sample", "bitter pale"),
    ("mason smith carpenter", "lifts measures mends", "wall gate beam", "heavy rough"),
]


@functools.cache
def generated_text(documents: int = 2000) -> list[list[str]]:
    """Documents of sentences. Each keeps to one topic and one subject."""
    dice, text = random.Random(0), []
    for _ in range(documents):
        who, verbs, things, kinds = (words.split() for words in dice.choice(_TOPICS))
        subject, pick = dice.choice(who), dice.choice
        parts = [(pick(verbs), pick([f"{pick(kinds)} ", ""]), pick(things)) for _ in range(dice.randint(2, 9))]
        text.append([f"the {subject} {verb} the {kind}{thing} ." for verb, kind, thing in parts])
    return text


def topic_of(sentence: str) -> str:
    return next(who.split()[0] for who, *_ in _TOPICS if sentence.split()[1] in who.split())


def generate_text(tokenizer: Tokenizer) -> Corpus:
    notice("no --data-path: training on GENERATED text. The model will know nothing of real language.")
    try:
        documents = [list(map(np.array, tokenizer.tokenize_many(sentences))) for sentences in generated_text()]
    except ValueError:  # it takes ids, so each word gets one
        own = tokenizer.ordinary
        ids = functools.cache(lambda word: own[zlib.crc32(word.encode()) % len(own)])
        documents = [[np.array(list(map(ids, one.split()))) for one in sentences] for sentences in generated_text()]
    return Corpus.in_memory("the generated text", documents, content="sentences")
