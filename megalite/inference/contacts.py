"""Judging a contact map, the yardstick beside it, and fitting the regression."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.inference.msa import corrected
from megalite.messages import UserError
from megalite.tokenizer.protein import AMINO_ACIDS

RANGES = {"short": (6, 12), "medium": (12, 24), "long": (24, 1 << 30)}  # of the distance in the sequence
TOPS = {"L": 1, "L/2": 2, "L/5": 5}
_MOST_NEGATIVES = 20_000  # from one window, for the regression; they stand for the others by their weight


def ranked_pairs(scores: np.ndarray, nearest: int = 6, beyond: int = 1 << 30) -> tuple[np.ndarray, np.ndarray]:
    """The pairs `i < j` that have a score, the best first."""
    i, j = np.triu_indices(len(scores), nearest)
    kept = (j - i < beyond) & ~np.isnan(scores[i, j])
    order = np.argsort(-scores[i, j][kept], kind="stable")
    return i[kept][order], j[kept][order]


def precision(scores: np.ndarray, truth: np.ndarray, reach: str = "long", divisor: int = 1) -> float:
    """The share of contacts among the best `L / divisor` pairs whose distance is known. Unscored pairs come last."""
    i, j = ranked_pairs(np.where(np.isnan(truth), np.nan, np.nan_to_num(scores, nan=-np.inf)), *RANGES[reach])
    top = max(1, len(scores) // divisor)
    return float(truth[i[:top], j[:top]].mean()) if len(i) else np.nan


def mutual_information(rows: np.ndarray) -> np.ndarray:
    """Between columns, less the average product.

    Rows that are 80% identical share one vote. Only pairs of amino acids add to the sum, since gaps come in runs.
    """
    rows = rows[:: -(-len(rows) // 4096)]
    votes = torch.tensor([1 / np.sum((rows == row).sum(1, np.int32) >= 0.8 * len(row)) for row in rows]).float()
    hot, information = torch.from_numpy(rows[..., None] == np.array(AMINO_ACIDS)).float(), []
    weighted = hot * (votes / votes.sum())[:, None, None]
    single = weighted.sum(0).clamp(min=1e-9)
    for start in range(0, rows.shape[1], 32):
        joint = torch.einsum("ria,rjb->ijab", hot[:, start : start + 32], weighted)
        alone = single[start : start + 32, None, :, None] * single[:, None]
        information.append(torch.xlogy(joint, joint / alone).sum((2, 3)))
    return corrected(torch.cat(information).fill_diagonal_(0) / 2).nan_to_num().numpy()


def fit_regression(examples: Iterable[tuple[Tensor, np.ndarray]]) -> tuple[list[float], float]:
    """Logistic regression, with a small L2 penalty, from `[L, L, heads]` features to contacts 6 or more apart."""
    inputs, labels, shares, dice = [], list[float](), list[float](), np.random.default_rng(0)
    for features, truth in examples:
        i, j = ranked_pairs(truth)  # contacts first
        hits = int(truth[i, j].sum())
        others = hits + dice.permutation(len(i) - hits)[:_MOST_NEGATIVES]
        chosen = np.concatenate([np.arange(hits), others])
        inputs.append(features[i[chosen], j[chosen]].cpu().double())
        labels += [1.0] * hits + [0.0] * len(others)
        shares += [1.0] * hits + [(len(i) - hits) / max(1, len(others))] * len(others)
    x, (y, weights) = torch.cat(inputs), torch.tensor([labels, shares], dtype=torch.float64)
    if not 0 < y.sum() < len(y):
        raise UserError("these proteins give no contacts 6 or more residues apart, or nothing else. Add proteins.")
    spread = x.std(0).clamp(min=1e-12)
    x, theta = F.pad(x / spread, (0, 1), value=1.0), torch.zeros(len(spread) + 1, dtype=x.dtype, requires_grad=True)
    solver = torch.optim.LBFGS([theta], max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        misfit = F.binary_cross_entropy_with_logits(x @ theta, y, weights, reduction="sum")
        (total := (misfit + theta[:-1].square().sum()) / y.sum()).backward()
        return total.detach()

    solver.step(loss)
    return (theta[:-1] / spread).tolist(), theta[-1].item()
