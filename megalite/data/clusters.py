"""`--clusters`: related proteins count as one in training, and stay on one side of every split."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megalite.data.indexed import Corpus
from megalite.data.samples import Order
from megalite.formats.entries import raise_at_bad
from megalite.formats.inputs import find_input
from megalite.formats.text import read_filled_lines
from megalite.keys import derive_key
from megalite.messages import UserError, count, notice


@dataclass(frozen=True)
class Members:
    """Some documents of a corpus, cluster by cluster."""

    documents: np.ndarray
    bounds: np.ndarray  # cluster c has documents[bounds[c] : bounds[c + 1]]

    @classmethod
    def of(cls, clusters: Sequence[str], wanted: set[str]) -> "Members":
        """`clusters` has that of each document."""
        groups = defaultdict(list)
        for document, cluster in enumerate(clusters):
            if cluster in wanted:
                groups[cluster].append(document)
        documents = np.array([document for group in groups.values() for document in group], np.int64)
        return cls(documents, np.cumsum([0, *map(len, groups.values())]))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.documents.tobytes() + self.bounds.tobytes()).hexdigest()[:8]


@dataclass(frozen=True)
class ClusterOrder(Order):
    """In training, an epoch has one member of each cluster. Evaluation takes every member."""

    members: Members

    @property
    def num_items(self) -> int:
        return len(self.members.bounds) - 1 if self.shuffled else len(self.members.documents)

    def item(self, index: int, num_items: int) -> int:
        place = super().item(index, self.num_items)
        if self.shuffled:
            start, stop = self.members.bounds[place : place + 2].tolist()
            place = start + derive_key(self.key, "member", index) % (stop - start)
        return int(self.members.documents[place])


class ClusterTable:
    """MMseqs2's: each line has a cluster's representative, and one member."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.cluster_of: dict[str, str] = {}
        for number, text in raise_at_bad(read_filled_lines(find_input(path), None)):
            cells = [cell.strip('" ') for cell in re.split("\t" if "\t" in text else r"[,;]|\s+", text.strip())]
            cells = [cell for cell in cells if cell]
            if len(cells) != 2:
                raise UserError(
                    f"{path}, line {number}: it has {count(len(cells), 'cell')}. Give a cluster and a member."
                )
            cluster, member = cells
            if self.cluster_of.setdefault(member, cluster) != cluster:
                raise UserError(f"{path}, line {number}: {member} is in a second cluster. Keep one.")

    def assign(self, corpus: Corpus, name: str) -> list[str]:
        """The cluster of each document. One that the table lacks is a cluster of its own."""
        if corpus.content not in ("alignments", "sequences"):
            raise UserError(f"--clusters is for proteins and alignments, and {name} holds {corpus.content}. Drop it.")
        names = [corpus.name(document) for document in range(corpus.num_documents)]
        found = list(map(self._find, names))
        missing = [name for name, cluster in zip(names, found, strict=True) if cluster is None]
        if len(missing) == len(names):
            raise UserError(f"{self.path} names no item of {name}, such as {names[0]}. Name them alike.")
        if missing:
            notice(f"{self.path} lacks {count(len(missing), 'item')}, such as {missing[0]}: each is its own cluster.")
        return [cluster or name for name, cluster in zip(names, found, strict=True)]

    def _find(self, name: str) -> str | None:
        """By the whole name, by a part of its path, or by the accession between its bars, as MMseqs2 shortens it."""
        parts = (name, *reversed(name.split("/")), *name.split("|")[1:2])
        return next((self.cluster_of[part] for part in parts if part in self.cluster_of), None)
