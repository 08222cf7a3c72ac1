"""Held-out documents that the training set has too."""

from collections.abc import Sequence

import numpy as np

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
                notice(describe_leak(split, len(leaked), len(held_out.documents), example))


def describe_leak(split: str, leaked: int, total: int, example: str) -> str:
    return (
        f"the training set also has {leaked:,} of the {split} set's {count(total, 'record')}{example}. "
        f"The {split} figures will look better than they are."
    )


def _find_leaked(held_out: Share, training: Sequence[Share]) -> list[int]:
    """Only the documents whose signatures agree are read whole."""
    if not training:
        return []
    signatures = _sign(held_out)
    trained_on: set[int] = set()
    for share in training:
        matching = np.flatnonzero(np.isin(_sign(share), signatures)).tolist()
        trained_on.update(_hash_document(share, place) for place in matching)
    places = range(len(signatures)) if trained_on else ()
    return [held_out.documents[place] for place in places if _hash_document(held_out, place) in trained_on]


def _sign(share: Share) -> np.ndarray:
    """For each document, a number made from its length and from a few tokens spread over it."""
    corpus = share.corpus
    documents = share.documents[:MOST_COMPARED]
    bounds = corpus.bounds[documents.start : documents.stop + 1]
    starts = corpus.offsets[bounds.clip(max=len(corpus) - 1)] // corpus.tokens.itemsize
    starts[bounds == len(corpus)] = len(corpus.tokens)
    lengths = np.diff(starts)
    signatures = lengths.astype(np.uint64)
    for probe in range(_PROBES):
        places = (starts[:-1] + lengths * probe // _PROBES).clip(max=len(corpus.tokens) - 1)
        signatures = signatures * np.uint64(1_000_003) + corpus.tokens[places].astype(np.uint64)
    return signatures


def _hash_document(share: Share, place: int) -> int:
    document = share.documents[place]
    return hash(share.corpus.span(*share.corpus.bounds[document : document + 2]).astype(np.int32).tobytes())
