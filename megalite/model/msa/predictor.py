"""Contacts, variant scores and embeddings from an MSA Transformer."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalite.checkpoint.regression import Regression
from megalite.formats.alignments import Alignment
from megalite.formats.proteins import MASK
from megalite.inference.alignments import Cut, Limits, LogProbabilities, ReadsAlignments, cut_alignment
from megalite.inference.contacts import symmetrize_with_apc
from megalite.inference.predictor import Predictor
from megalite.messages import notice
from megalite.model.msa.network import MSAStage, recording_row_attention
from megalite.model.msa.samples import pack_window
from megalite.model.msa.settings import MSASettings


class MSAPredictor(Predictor[MSAStage], ReadsAlignments):
    def _cut(self, alignment: Alignment, limits: Limits) -> Cut:
        most_rows = self.settings[MSASettings].max_row_embeddings
        return cut_alignment(alignment, limits, most_rows, self.settings.network.max_position_embeddings - 1)

    def _attend(self, rows: np.ndarray, window: slice) -> Tensor:
        with recording_row_attention() as maps:
            self._encode(pack_window(rows, window, self.settings))
        return torch.stack(maps).float()

    def row_attention(self, alignment: Alignment, **limits: Any) -> Iterator[tuple[slice, Tensor]]:
        """Each window of columns, and its `[layers, heads, C, C]` maps, where C counts `[CLS]`."""
        subsets, windows = self._cut(alignment, Limits(**limits))
        for window in windows:
            total = self._attend(subsets[0], window)
            for rows in subsets[1:]:
                total += self._attend(rows, window)
            yield window, total / len(subsets)

    def contact_features(self, alignment: Alignment, **limits: Any) -> Iterator[tuple[slice, Tensor]]:
        for window, maps in self.row_attention(alignment, **limits):
            yield window, symmetrize_with_apc(maps.flatten(0, 1)[:, 1:, 1:]).permute(1, 2, 0)

    def contacts(self, alignment: Alignment, **limits: Any) -> np.ndarray:
        regression = Regression.of(self.checkpoint)
        if regression.fitted_on is None:
            notice("no regression is fitted, so the heads' mean is used, which ranks pairs but is no probability.")
        weights = torch.tensor(regression.weights, device=self.device)
        length = alignment.rows.shape[1]
        total = torch.zeros(length, length)
        times = torch.zeros(length, length, dtype=torch.uint8)
        for window, features in self.contact_features(alignment, **limits):
            total[window, window] += (features @ weights + regression.bias).sigmoid().cpu()
            times[window, window] += 1
        return total.div_(times).numpy()

    def embed(self, alignment: Alignment, **limits: Any) -> np.ndarray:
        length = alignment.rows.shape[1]
        total = torch.zeros(length, self.settings.network.hidden_size)
        times = torch.zeros(length, 1)
        for rows, window in product(*self._cut(alignment, Limits(**limits))):
            batch = pack_window(rows, window, self.settings, range(window.stop - window.start))
            total[window] += self._encode(batch).cpu()
            times[window] += 1
        return (total / times).numpy()

    def masked_marginals(self, alignment: Alignment, positions: Iterable[int], **limits: Any) -> LogProbabilities:
        cut = self._cut(alignment, Limits(**limits))
        return {position: self._predict_masked(cut, position) for position in positions}

    def _predict_masked(self, cut: Cut, position: int) -> np.ndarray:
        """In the window whose middle is nearest."""
        window = min(cut.windows, key=lambda one: abs((one.start + one.stop - 1) / 2 - position))
        logs = []
        for rows in cut.subsets:
            batch = pack_window(rows, window, self.settings, [position - window.start])
            batch["tokens"][batch["scored"]] = MASK
            logs.append(self.module.logits(self._encode(batch))[0].float().log_softmax(0))
        return torch.stack(logs).mean(0).cpu().numpy()
