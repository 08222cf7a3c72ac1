"""From an example to what the encoder reads: the sequence or the alignment, whole, cut, or in overlapping windows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from megalite.config import Settings
from megalite.data.samples import Packed
from megalite.formats.alignments import number_chains
from megalite.formats.examples import Example
from megalite.formats.proteins import CLS
from megalite.inference.alignments import choose_rows, make_windows
from megalite.messages import UserError, count, notice
from megalite.model.bert.framing import ANY_LENGTH, Encoded, ExampleEncoder, Framed, pack_framed
from megalite.model.bert.settings import EncoderSettings
from megalite.model.finetune.settings import ClassifierSettings
from megalite.model.finetune.tasks.base import LabelledBatch
from megalite.model.msa.samples import pack_alignments, position_offset
from megalite.model.msa.settings import MSASettings
from megalite.tokenizer import Tokenizer


class View(NamedTuple):
    """One sequence or alignment of a micro-batch."""

    example: Encoded
    residues: np.ndarray  # those that it shows
    owned: slice  # for a label on each residue, those that this view answers for
    key: int  # for choosing rows


class Viewer(ABC):
    def __init__(self, settings: Settings, room: int) -> None:
        self.settings = settings
        self.task = settings[ClassifierSettings]
        self.room = room  # residues in a view
        self.by_residue = self.task.task == "token"

    @staticmethod
    def of(settings: Settings) -> "Viewer":
        if settings[ClassifierSettings].alignments:
            return AlignmentViewer(settings, settings.network.seq_length - 1)
        return SequenceViewer(settings, settings.network.seq_length - 2)

    def encode(self, examples: Iterable[Example | UserError], tokenizer: Tokenizer, origin: str) -> Iterator[Encoded]:
        """It says how many are longer than a view."""
        is_cut_here = isinstance(self, SequenceViewer) and not self.by_residue  # a record keeps its latest visits
        segments = self.settings[EncoderSettings].num_tokentypes or 0
        room = self.room if is_cut_here else ANY_LENGTH
        encoder = ExampleEncoder(tokenizer, room, segments, self.task.keep_ends, self.settings.input.skip_bad)
        long = 0
        for example in encoder.encode(examples, origin):
            if example.length > self.room:
                long += 1
            yield example
        if long:
            fate = f"cut to {'both ends' if self.task.keep_ends else 'the start'}"
            if self.by_residue:
                fate = "predicted through overlapping windows. Training draws one window of each at a time"
            notice(f"{origin}: {count(long, 'example')} over {self.room:,} tokens, {fate}.")

    def look(self, example: Encoded, key: int | None = None) -> list[View]:
        """`key` is that of a training sample. Without one, the views are always the same."""
        residues = np.arange(example.length)
        if not self.by_residue:
            from_end = self.room // 2 if self.task.keep_ends else 0
            kept = residues[(residues < self.room - from_end) | (residues >= example.length - from_end)]
            return [View(example, kept, slice(None), key or 0)]
        if key is not None:
            start = key % (max(0, example.length - self.room) + 1)
            window = slice(start, min(example.length, start + self.room))
            return [View(example, residues[window], window, key)]

        # Each residue belongs to the window whose middle is nearest.
        windows = make_windows(example.length, self.room)
        cuts = [0, *((left.stop + right.start) // 2 for left, right in pairwise(windows)), example.length]
        owned = (slice(*ends) for ends in pairwise(cuts))
        return [View(example, residues[window], own, 0) for window, own in zip(windows, owned, strict=True)]

    def pack(self, samples: Sequence[Sequence[View]]) -> LabelledBatch:
        """`scored` has the tokens that the head reads."""
        views = [view for sample in samples for view in sample]
        packed = self._pack(views)
        starts = accumulate(map(math.prod, packed.shapes), initial=0)
        read = [
            start + self._find_read(view, shape[-1])
            for view, shape, start in zip(views, packed.shapes, starts, strict=False)
        ]
        scored = np.concatenate(read)
        if len(scored) < packed.num_tokens:
            packed.tensors["scored"] = torch.from_numpy(scored)
        rows = [sample[-1].owned.stop - sample[0].owned.start if self.by_residue else 1 for sample in samples]
        return LabelledBatch(packed.tensors, packed.shapes, {}, rows)

    def _find_read(self, view: View, width: int) -> np.ndarray:
        """Places in the view's first row, which starts with `[CLS]`."""
        if self.by_residue:
            return 1 + np.arange(view.owned.start, view.owned.stop) - view.residues[0]
        return np.arange(width if self.task.pooling == "mean" else 1)

    @abstractmethod
    def count_tokens(self, example: Encoded) -> int:
        """In one of its views."""

    @abstractmethod
    def _pack(self, views: Sequence[View]) -> Packed: ...


class SequenceViewer(Viewer):
    def count_tokens(self, example: Encoded) -> int:
        return min(example.length, self.room) + 2

    def _pack(self, views: Sequence[View]) -> Packed:
        sequences = []
        for view in views:
            places = np.concatenate([[0], 1 + view.residues, [-1]])
            sequences.append(Framed(view.example.framed.tokens[places], view.example.framed.types[places]))
        return pack_framed(sequences)


class AlignmentViewer(Viewer):
    """The example's own sequence is the query."""

    def _count_rows(self, example: Encoded) -> int:
        assert example.source.alignment is not None
        msa = self.settings[MSASettings]
        fitting = msa.max_tokens // (min(example.length, self.room) + 1)
        return max(1, min(len(example.source.alignment), fitting, msa.max_aligns, msa.max_row_embeddings))

    def count_tokens(self, example: Encoded) -> int:
        return self._count_rows(example) * (min(example.length, self.room) + 1)

    def _pack(self, views: Sequence[View]) -> Packed:
        msa = self.settings[MSASettings]
        alignments = []
        offsets = []
        chains = []
        for example, residues, _, key in views:
            assert example.source.alignment is not None
            rows = choose_rows(example.source.alignment, self._count_rows(example), msa.chosen_rows, key)[:, residues]
            rows[0] = example.framed.tokens[1 + residues]
            alignments.append(np.pad(rows, ((0, 0), (1, 0)), constant_values=CLS))
            offsets.append(position_offset(int(residues[0]), len(residues) + 1, self.settings))
            chains.append(number_chains(example.source.chain_lengths, example.length)[residues])
        return pack_alignments(alignments, offsets, msa.position_shift, chains=chains)
