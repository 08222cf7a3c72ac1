"""Judging a contact map, the yardstick beside it, and fitting the regression."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from megalite.formats.proteins import AMINO_ACIDS
from megalite.messages import UserError

_ANY_DISTANCE = 1 << 30
RANGES = {"short": (6, 12), "medium": (12, 24), "long": (24, _ANY_DISTANCE)}  # of the distance in the sequence
TOPS = {"L": 1, "L/2": 2, "L/5": 5}
_MOST_NEGATIVES = 20_000  # from one window, for the regression; they stand for the others by their weight
_MOST_ROWS = 4096  # for mutual information
_COLUMNS_AT_ONCE = 32


def symmetrize_with_apc(maps: Tensor) -> Tensor:
    """`[..., L, L]`, symmetrised, less the average product."""
    maps = maps + maps.mT
    return maps - maps.sum(-1, keepdim=True) * maps.sum(-2, keepdim=True) / maps.sum((-2, -1), keepdim=True)


def rank_pairs(scores: np.ndarray, nearest: int = 6, beyond: int = _ANY_DISTANCE) -> tuple[np.ndarray, np.ndarray]:
    """The pairs `i < j` that have a score, the best first."""
    i, j = np.nonzero(np.triu(~np.isnan(scores), nearest))
    in_range = np.flatnonzero(j - i < beyond)
    order = in_range[np.argsort(-scores[i[in_range], j[in_range]], kind="stable")]
    return i[order], j[order]


def precision(scores: np.ndarray, truth: np.ndarray, reach: str = "long", divisor: int = 1) -> float:
    """The share of contacts among the best `L / divisor` pairs whose distance is known. Unscored pairs come last."""
    known = np.where(np.isnan(truth), np.nan, np.nan_to_num(scores, nan=-np.inf))
    i, j = rank_pairs(known, *RANGES[reach])
    top = max(1, len(scores) // divisor)
    return float(truth[i[:top], j[:top]].mean()) if len(i) else np.nan


def mutual_information(rows: np.ndarray) -> np.ndarray:
    """Between columns, less the average product.

    Rows that are 80% identical share one vote. Only pairs of amino acids add to the sum, since gaps come in runs.
    """
    rows = rows[:: math.ceil(len(rows) / _MOST_ROWS)]
    neighbours = [np.sum((rows == row).sum(1, np.int32) >= 0.8 * len(row)) for row in rows]
    votes = 1 / torch.tensor(neighbours).float()
    one_hot = torch.from_numpy(rows[..., None] == np.array(AMINO_ACIDS)).float()
    weighted = one_hot * (votes / votes.sum())[:, None, None]
    single = weighted.sum(0).clamp(min=1e-9)
    information = []
    for start in range(0, rows.shape[1], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        joint = torch.einsum("ria,rjb->ijab", one_hot[:, columns], weighted)
        independent = single[columns, None, :, None] * single[:, None]
        information.append(torch.xlogy(joint, joint / independent).sum((2, 3)))
    return symmetrize_with_apc(torch.cat(information).fill_diagonal_(0) / 2).nan_to_num().numpy()


def fit_regression(examples: Iterable[tuple[Tensor, np.ndarray]]) -> tuple[list[float], float]:
    """Logistic regression, with a small L2 penalty, from `[L, L, heads]` features to contacts 6 or more apart."""
    from sklearn.linear_model import LogisticRegression  # it takes a second to import

    generator = np.random.default_rng(0)
    inputs = []
    labels: list[int] = []
    weights: list[float] = []
    for features, truth in examples:
        i, j = rank_pairs(truth)  # contacts first
        contacts = int(truth[i, j].sum())
        others = contacts + generator.permutation(len(i) - contacts)[:_MOST_NEGATIVES]
        chosen = np.concatenate([np.arange(contacts), others])
        inputs.append(features[i[chosen], j[chosen]].cpu().double().numpy())
        labels += [1] * contacts + [0] * len(others)
        weights += [1.0] * contacts + [(len(i) - contacts) / max(1, len(others))] * len(others)
    if not 0 < sum(labels) < len(labels):
        raise UserError("these proteins give no contacts 6 or more residues apart, or nothing else. Add proteins.")
    x = np.concatenate(inputs)
    spread = x.std(0).clip(min=1e-12)
    model = LogisticRegression(C=0.5, tol=1e-8, max_iter=2000).fit(x / spread, labels, weights)
    return (model.coef_[0] / spread).tolist(), float(model.intercept_[0])
