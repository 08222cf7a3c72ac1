"""Contacts, variant scores and embeddings from an MSA Transformer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalite.checkpoint.regression import Regression
from megalite.config import Config
from megalite.config.flags import check_bounds, flag
from megalite.data.alignments import Alignment, find_alignments
from megalite.data.msa_dataset import pack_alignments, position_offset
from megalite.data.samples import Packed
from megalite.inference.mutants import Mutant, parse_mutant
from megalite.inference.predictor import Predictor
from megalite.messages import UserError, notice
from megalite.model.collector import Collector
from megalite.tokenizer.protein import CLS, MASK, TOKENS


def read_alignment(path: str | Path) -> Alignment:
    """A file's alignment, in any of the formats: its `name`, its `query`, and its `rows` as ids."""
    first, *more = islice(find_alignments([str(path)]), 2)
    if more:
        notice(f"{path} holds several alignments: the first is used.")
    return first


@dataclass(kw_only=True)
class Limits:
    """alignments that are larger than the model takes"""

    max_rows: int | None = flag(None, "rows to use (default: as many as the model takes)", least=1)
    row_choice: str = flag("first", "which rows, beside the query", choices=("first", "random", "diverse"))
    max_columns: int | None = flag(None, "width of the overlapping windows (default: what the model takes)", least=2)
    ensemble: int = flag(1, "average over this many subsets of --max-rows rows, all but the first random", least=1)
    seed: int = flag(0, "for rows at random", least=0)


def choose_rows(rows: np.ndarray, count: int, how: str, seed: int = 0) -> np.ndarray:
    """The query and `count - 1` others, in the file's order. `diverse` takes the furthest on average, one by one."""
    if count >= len(rows) or how == "first":
        return rows[:count]
    if how == "random":
        return rows[[0, *sorted(1 + np.random.default_rng(seed).permutation(len(rows) - 1)[: count - 1])]]
    chosen, distances = [0], np.zeros(len(rows))
    while len(chosen) < count:
        distances += (rows != rows[chosen[-1]]).sum(1)
        distances[chosen[-1]] = -np.inf
        chosen.append(int(distances.argmax()))
    return rows[sorted(chosen)]


def windows(length: int, width: int) -> list[slice]:
    """Each overlaps half of the one before."""
    starts = [*range(0, length - width, max(1, width // 2)), max(0, length - width)]
    return [slice(start, min(length, start + width)) for start in starts]


def pack_window(rows: np.ndarray, window: slice, config: Config, scored: Sequence[int] = ()) -> Packed:
    """The last layer finishes only the query's `scored` columns, counted in the window."""
    text = np.pad(rows[:, window], ((0, 0), (1, 0)), constant_values=CLS)
    packed = pack_alignments([text], [position_offset(window.start, text.shape[1], config)], config)
    packed.tensors["scored"] = 1 + torch.tensor(scored, dtype=torch.int64)
    return packed


def corrected(maps: Tensor) -> Tensor:
    """`[..., L, L]`, symmetrised, less the average product."""
    maps = maps + maps.mT
    return maps - maps.sum(-1, keepdim=True) * maps.sum(-2, keepdim=True) / maps.sum((-2, -1), keepdim=True)


class MSAPredictor(Predictor):
    """Each method takes the fields of `Limits` as keywords. An alignment that fits the model is used whole."""

    def _cut(self, alignment: Alignment, options: dict[str, Any]) -> tuple[list[np.ndarray], list[slice]]:
        """The subsets of rows, and the windows of columns."""
        check_bounds(limits := Limits(**options))
        depth, length = alignment.rows.shape
        rows = min(limits.max_rows or depth, self.config.max_row_embeddings)
        width = min(limits.max_columns or length, self.config.max_position_embeddings - 1)
        if rows < depth and not limits.max_rows:
            notice(f"the model takes {rows:,} rows, so deeper alignments are cut (--row-choice {limits.row_choice}).")
        if width < length and not limits.max_columns:
            notice(f"the model takes {width:,} columns, so wider alignments are run in overlapping windows.")
        if rows >= depth and limits.ensemble > 1:
            notice("where every row is used, --ensemble has no subsets to draw. Lower --max-rows.")
        choices = [limits.row_choice, *["random"] * (limits.ensemble - 1) * (rows < depth)]
        subsets = [choose_rows(alignment.rows, rows, how, limits.seed + n) for n, how in enumerate(choices)]
        return subsets, windows(length, width)

    def _attention(self, rows: np.ndarray, window: slice) -> Tensor:
        with Collector.recording() as maps:
            self._encode(pack_window(rows, window, self.config))
        return torch.stack(maps).float()

    def row_attention(self, alignment: Alignment, **limits: Any) -> Iterator[tuple[slice, Tensor]]:
        """Each window of columns, and its `[layers, heads, C, C]` maps, where C counts `[CLS]`."""
        (first, *more), parts = self._cut(alignment, limits)
        for window in parts:
            maps = (self._attention(rows, window) for rows in more)
            yield window, sum(maps, self._attention(first, window)) / (1 + len(more))

    def contact_features(self, alignment: Alignment, **limits: Any) -> Iterator[tuple[slice, Tensor]]:
        """Each window, and its `[L, L, layers * heads]` corrected maps."""
        for window, maps in self.row_attention(alignment, **limits):
            yield window, corrected(maps.flatten(0, 1)[:, 1:, 1:]).permute(1, 2, 0)

    def contacts(self, alignment: Alignment, **limits: Any) -> np.ndarray:
        """`[L, L]`, with NaN for the pairs that share no window."""
        regression, length = Regression.of(self.checkpoint), alignment.rows.shape[1]
        if regression.fitted_on is None:
            notice("no regression is fitted, so the heads' mean is used, which ranks pairs but is no probability.")
        weights, (total, times) = torch.tensor(regression.weights, device=self.device), torch.zeros(2, length, length)
        for window, features in self.contact_features(alignment, **limits):
            total[window, window] += (features @ weights + regression.bias).sigmoid().cpu()
            times[window, window] += 1
        return (total / times).numpy()

    def embed(self, alignment: Alignment, **limits: Any) -> np.ndarray:
        """The final states of the query's residues, `[L, hidden]`, averaged where windows overlap."""
        length = alignment.rows.shape[1]
        total, times = torch.zeros(length, self.config.hidden_size), torch.zeros(length, 1)
        for rows, window in product(*self._cut(alignment, limits)):
            batch = pack_window(rows, window, self.config, range(window.stop - window.start))
            total[window] += self._encode(batch).cpu()
            times[window] += 1
        return (total / times).numpy()

    def masked_marginals(self, alignment: Alignment, positions: Iterable[int], **limits: Any) -> dict[int, np.ndarray]:
        """For each position, from 0, log p of each token with that one masked in the query."""
        (subsets, parts), result = self._cut(alignment, limits), {}
        for position in positions:
            window, logs = min(parts, key=lambda part: abs(part.start + part.stop - 1 - 2 * position)), []
            for rows in subsets:
                batch = pack_window(rows, window, self.config, [position - window.start])
                batch["tokens"][batch["scored"]] = MASK
                logs.append(self.module.logits(self._encode(batch))[0].float().log_softmax(0))
            result[position] = torch.stack(logs).mean(0).cpu().numpy()
        return result

    def score(self, alignment: Alignment, mutants: Sequence[str], offset: int = 0, **options: Any) -> list[float]:
        """For each mutant, such as `A24G:T50S`, log p(mutant) - log p(wild type), summed over its changes."""
        try:
            parsed = [parse_mutant(text, alignment.query, offset) for text in mutants]
        except ValueError as error:
            raise UserError(f"{alignment.name}: {error}.") from None
        logs = self.masked_marginals(alignment, sorted({change.place for one in parsed for change in one}), **options)
        return [mutant_score(one, logs) for one in parsed]


def mutant_score(mutant: Mutant, logs: dict[int, np.ndarray]) -> float:
    return float(sum(logs[place][TOKENS.index(new)] - logs[place][TOKENS.index(old)] for old, place, new in mutant))
