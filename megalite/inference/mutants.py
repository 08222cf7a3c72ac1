"""Mutants as ProteinGym writes them, and the rank correlation with their measurements."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CHANGE = re.compile(r"([A-IK-Z])(-?\d{1,9})([A-IK-Z])")


class Change(NamedTuple):
    old: str
    place: int  # in the query, from 0
    new: str


Mutant = list[Change]


class Mismatch(ValueError):
    """The mutant is well formed, but does not fit the query."""


def parse_mutant(text: str, query: str, offset: int) -> Mutant:
    """`A24G` or `A24G:T50S`, where the query's first residue has the number `1 + offset`. `WT` changes nothing."""
    changes = []
    for part in [] if text.strip().upper() == "WT" else re.split(r"[:,;/+\s]+", text.strip().upper()):
        if not (match := _CHANGE.fullmatch(part)):
            raise ValueError(f"{text!r} is no list of substitutions. Write it as A24G or A24G:T50S, or remove it")
        old, place, new = match[1], int(match[2]) - 1 - offset, match[3]
        if not 0 <= place < len(query):
            raise Mismatch(f"{part} is outside the query, which runs from {1 + offset} to {len(query) + offset}")
        if query[place] != old:
            raise Mismatch(f"{part} has the wild type {old}, but the query has {query[place]} at {match[2]}")
        changes.append(Change(old, place, new))
    if len({change.place for change in changes}) < len(changes):
        raise ValueError(f"{text!r} changes one position twice. Mend it, or remove it")
    return changes


def likely_offset(texts: Sequence[str], query: str) -> tuple[int, float]:
    """The offset under which most of the named wild types match the query, and the share that do."""
    sites = {(old, int(number)) for text in texts for old, number, _ in _CHANGE.findall(text.upper())}
    votes = Counter(number - 1 - place for old, number in sites for place, letter in enumerate(query) if letter == old)
    offset = max(votes, key=lambda offset: (votes[offset], -abs(offset)), default=0)
    return offset, votes[offset] / max(1, len(sites))


def ranks(values: np.ndarray) -> np.ndarray:
    """From 1, with ties sharing their mean."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def spearman(one: np.ndarray, other: np.ndarray) -> float:
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.corrcoef(ranks(one), ranks(other))[0, 1])
