"""Contacts, variant scores and embeddings from an MSA Transformer."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megalite.formats.alignments import Alignment
from megalite.formats.proteins import MASK
from megalite.inference.contacts import symmetrize_with_apc
from megalite.inference.predictor import Predictor
from megalite.inference.proteins import Piece, ReadsAlignments
from megalite.model.msa.network import MSAStage
from megalite.model.msa.samples import pack_window
from megalite.model.msa.settings import MSASettings
from megalite.nn.recording import recording_attention


class AlignmentPredictor(Predictor[Any], ReadsAlignments):
    """For any model that takes packed alignments, and has `encode` and `logits`."""

    def _embed(self, piece: Piece) -> Tensor:
        width = piece.window.stop - piece.window.start
        return self._encode(pack_window(piece, self.settings, range(width)))

    def _predict_masked(self, piece: Piece, groups: Sequence[Sequence[int]]) -> Tensor:
        states = []
        for places in groups:
            batch = pack_window(piece, self.settings, places)
            batch["tokens"][batch["scored"]] = MASK
            states.append(self._encode(batch))
        return self.module.logits(torch.cat(states)).float().log_softmax(1)


class MSAPredictor(AlignmentPredictor):
    module: MSAStage

    @property
    def capacity(self) -> tuple[int, int]:
        return self.settings[MSASettings].max_row_embeddings, self.settings.network.max_position_embeddings - 1

    def row_attention(self, alignment: Alignment, **limits: Any) -> Iterator[tuple[slice, Tensor]]:
        """Each window of columns, and its `[layers, heads, C, C]` maps, where C counts `[CLS]`."""
        cut = self.cut(alignment, **limits)
        for window in cut.windows:
            yield window, self._attend(self._list_pieces(alignment, cut, window))

    def _attend(self, pieces: Sequence[Piece]) -> Tensor:
        total = torch.zeros((), device=self.device)
        for piece in pieces:
            with recording_attention() as maps:
                self._encode(pack_window(piece, self.settings))
            total = total + torch.stack(maps).float()
        return total / len(pieces)

    def _find_features(self, pieces: Sequence[Piece]) -> Tensor:
        return symmetrize_with_apc(self._attend(pieces).flatten(0, 1)[:, 1:, 1:]).permute(1, 2, 0)
