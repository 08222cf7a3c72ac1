"""Held-out documents that the training set has too."""

from collections.abc import Sequence

import numpy as np

from megalite.data.indexed import Corpus
from megalite.data.sources import Share, Shares
from megalite.messages import count, notice

MOST_COMPARED = 1_000_000  # documents of each source and split
_PROBES = 8


def note_leaks(shares: Shares) -> None:
    for split in ("valid", "test"):
        for held_out in shares[split]:
            leaked = _find_leaked(held_out, shares["train"])
            if leaked:
                corpus = held_out.corpus
                example = "" if corpus.content == "records" else f", such as {corpus.name(leaked[0])}"
                notice(describe_leak(split, len(leaked), len(_list_documents(held_out)), example))


def describe_leak(split: str, leaked: int, total: int, example: str) -> str:
    return (
        f"the training set also has {leaked:,} of the {split} set's {count(total, 'record')}{example}. "
        f"The {split} figures will look better than they are."
    )


def _list_documents(share: Share) -> Sequence[int]:
    return share.documents if share.members is None else share.members.documents.tolist()


def _find_leaked(held_out: Share, training: Sequence[Share]) -> list[int]:
    """Only the documents whose signatures agree are read whole."""
    if not training:
        return []
    documents = np.array(_list_documents(held_out)[:MOST_COMPARED])
    signatures = _sign(held_out.corpus, documents)
    trained_on: set[int] = set()
    for share in training:
        theirs = np.array(_list_documents(share)[:MOST_COMPARED])
        matching = theirs[np.isin(_sign(share.corpus, theirs), signatures)]
        trained_on.update(_hash_document(share.corpus, document) for document in matching.tolist())
    candidates = documents.tolist() if trained_on else []
    return [document for document in candidates if _hash_document(held_out.corpus, document) in trained_on]


def _sign(corpus: Corpus, documents: np.ndarray) -> np.ndarray:
    """For each document, a number made from its length and from a few tokens spread over it."""
    bounds = corpus.bounds[np.stack([documents, documents + 1])]
    offsets = corpus.offsets[bounds.clip(max=len(corpus) - 1)] // corpus.tokens.itemsize
    starts, stops = np.where(bounds == len(corpus), len(corpus.tokens), offsets)
    lengths = stops - starts
    signatures = lengths.astype(np.uint64)
    for probe in range(_PROBES):
        places = (starts + lengths * probe // _PROBES).clip(max=len(corpus.tokens) - 1)
        signatures = signatures * np.uint64(1_000_003) + corpus.tokens[places].astype(np.uint64)
    return signatures


def _hash_document(corpus: Corpus, document: int) -> int:
    return hash(corpus.span(*corpus.bounds[document : document + 2]).astype(np.int32).tobytes())
