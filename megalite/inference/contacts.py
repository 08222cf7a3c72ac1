"""Judging a contact map, and fitting the regression."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from megalite.messages import UserError

_ANY_DISTANCE = 1 << 30
RANGES = {"short": (6, 12), "medium": (12, 24), "long": (24, _ANY_DISTANCE)}  # of the distance in the sequence
BETWEEN = "between"
TOPS = {"L": 1, "L/2": 2, "L/5": 5}
_MOST_NEGATIVES = 20_000  # from one window, for the regression; they stand for the others by their weight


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


def best_pairs(
    scores: np.ndarray, truth: np.ndarray, reach: str = "long", divisor: int = 1, chains: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The best `L / divisor` of the pairs whose distance is known. Unscored pairs come last.

    `reach` is a range within one chain, or BETWEEN two. There L is the length of the shortest chain.
    """
    chains = np.zeros(len(scores), int) if chains is None else chains
    is_wanted = (chains[:, None] != chains) == (reach == BETWEEN)
    known = np.where(is_wanted & ~np.isnan(truth), np.nan_to_num(scores, nan=-np.inf), np.nan)
    i, j = rank_pairs(known, *RANGES.get(reach, (1, _ANY_DISTANCE)))
    top = max(1, (np.bincount(chains).min() if reach == BETWEEN else len(scores)) // divisor)
    return i[:top], j[:top]


def precision(
    scores: np.ndarray, truth: np.ndarray, reach: str = "long", divisor: int = 1, chains: np.ndarray | None = None
) -> float:
    """The share of contacts among the `best_pairs`."""
    i, j = best_pairs(scores, truth, reach, divisor, chains)
    return float(truth[i, j].mean()) if len(i) else np.nan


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
