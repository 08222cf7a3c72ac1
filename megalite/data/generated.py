"""Data for a run that names none. It has structure to learn, and is the same for every seed."""

import functools
import random
import zlib

import numpy as np

from megalite.data.alignments import to_item
from megalite.data.indexed import Corpus
from megalite.formats.proteins import AMINO_ACIDS, GAP
from megalite.messages import notice
from megalite.tokenizer import Tokenizer


def generate_alignments(families: int = 128) -> Corpus:
    notice("no --data-path: training on GENERATED alignments. The model will know nothing of real proteins.")
    generator = np.random.default_rng(0)
    items = ([to_item(_make_family(generator))] for _ in range(families))
    return Corpus.in_memory("the generated alignments", items, content="alignments")


def _make_family(generator: np.random.Generator) -> np.ndarray:
    """Rows that descend from the query. Some columns are conserved, and some pairs of columns change together."""
    rows = generator.integers(32, 192)
    columns = generator.integers(40, 280)
    query = generator.integers(20, size=columns)
    rates = generator.choice([0.03, 0.3, 0.6], size=columns)
    letters = np.where(generator.random((rows, columns)) < rates, generator.integers(20, size=(rows, columns)), query)
    letters[0] = query
    for leader, follower in generator.permutation(columns)[: columns // 8 * 2].reshape(-1, 2):
        letters[:, follower] = (letters[:, leader] + query[follower] - query[leader]) % 20
    tokens = np.array(AMINO_ACIDS, np.uint8)[letters]
    for row in range(1, rows):  # homologues often cover only a part of the query
        tokens[row, : max(0, generator.integers(-columns // 4, columns // 8))] = GAP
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
    generator = random.Random(0)
    text = []
    for _ in range(documents):
        who, verbs, things, kinds = (words.split() for words in generator.choice(_TOPICS))
        subject = generator.choice(who)
        sentences = []
        for _ in range(generator.randint(2, 9)):
            verb = generator.choice(verbs)
            kind = generator.choice([f"{generator.choice(kinds)} ", ""])
            sentences.append(f"the {subject} {verb} the {kind}{generator.choice(things)} .")
        text.append(sentences)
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
