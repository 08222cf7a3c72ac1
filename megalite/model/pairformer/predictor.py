"""Contacts, variant scores and embeddings from a Pairformer."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.checkpoint.regression import Regression
from megalite.formats.alignments import Alignment
from megalite.inference.contacts import symmetrize_with_apc
from megalite.inference.proteins import Piece
from megalite.model.msa.predictor import AlignmentPredictor
from megalite.model.msa.samples import pack_window
from megalite.model.pairformer.network import PairformerStage
from megalite.nn.recording import recording_attention

_MOST_ROWS = 512
_MOST_COLUMNS = 1000  # at the published size, a transition of so many pairs takes 16 GB in fp32


class PairformerPredictor(AlignmentPredictor):
    module: PairformerStage

    @property
    def capacity(self) -> tuple[int, int]:
        return _MOST_ROWS, _MOST_COLUMNS

    def contact_features(self, alignment: Alignment, **limits: Any) -> Iterator[tuple[slice, Tensor]]:
        """The regression reads a pair in both orders, so it is fitted on both."""
        for window, features in super().contact_features(alignment, **limits):
            yield window, features
            yield window, features.transpose(0, 1)

    def _find_features(self, pieces: Sequence[Piece]) -> Tensor:
        """The pair states, with a LayerNorm whose scale and shift are left to the regression."""
        total = torch.zeros((), device=self.device)
        for piece in pieces:
            z = self.module.encode_pairs(pack_window(piece, self.settings).to(self.device)).float()
            total = total + F.layer_norm(z, z.shape[1:])
        width = pieces[0].window.stop - pieces[0].window.start
        return total.unflatten(0, (width, width)) / len(pieces)

    def _score_pairs(self, pieces: Sequence[Piece], regression: Regression) -> Tensor:
        if regression.fitted_on is not None:
            probabilities = super()._score_pairs(pieces, regression)
            return (probabilities + probabilities.T) / 2
        with recording_attention() as maps:
            for piece in pieces:
                self._encode(pack_window(piece, self.settings))
        return symmetrize_with_apc(torch.cat(maps).float()).mean(0).sigmoid()
