"""The classical methods that a model is held against. Each gets the rows that the model got."""

import math

import numpy as np
import torch

from megalite.formats.proteins import AMINO_ACIDS, TOKENS
from megalite.inference.contacts import symmetrize_with_apc
from megalite.messages import notice

MOST_DCA_COLUMNS = 1000  # its matrix has 21 rows for each, and takes 1.8 GB then
_NEIGHBOUR_IDENTITY = 0.8
_MOST_ROWS = 4096  # for mutual information
_COLUMNS_AT_ONCE = 32
_STATES = np.full(len(TOKENS), len(AMINO_ACIDS))  # by id: the 20 residues, and then a gap or anything else
_STATES[AMINO_ACIDS] = range(len(AMINO_ACIDS))


def weigh_rows(rows: np.ndarray) -> np.ndarray:
    """1 over each row's neighbours at 80% identity, itself among them."""
    most_differing = rows.shape[1] - math.ceil(_NEIGHBOUR_IDENTITY * rows.shape[1] - 1e-9)
    return 1 / np.array([np.sum((rows != row).sum(1, np.int32) <= most_differing) for row in rows])


def _to_one_hot(rows: np.ndarray) -> torch.Tensor:
    return torch.eye(len(AMINO_ACIDS) + 1)[torch.from_numpy(_STATES[rows])]


def mean_field_dca(rows: np.ndarray) -> np.ndarray | None:
    """Morcos et al. 2011, with a shrunken covariance. None where there is one row, or there are too many columns."""
    length = rows.shape[1]
    if length > MOST_DCA_COLUMNS:
        notice(f"DCA is left out for alignments of over {MOST_DCA_COLUMNS:,} columns, for the memory that it takes.")
    if length > MOST_DCA_COLUMNS or len(rows) < 2:
        return None
    weights = torch.from_numpy(weigh_rows(rows)).float()
    total = weights.sum()
    x = _to_one_hot(rows).flatten(1)
    x = x.sub_(weights @ x / total).mul_((weights / total).sqrt()[:, None])
    ridge = 4.5 / total.sqrt().item()
    if len(x) < x.shape[1]:  # Woodbury's identity inverts the smaller matrix, and differs only on the diagonal
        lower = torch.linalg.cholesky(x @ x.T + ridge * torch.eye(len(x)))
        whitened = torch.linalg.solve_triangular(lower, x, upper=False)
        couplings = (whitened.T @ whitened).div_(ridge)
    else:
        couplings = torch.cholesky_inverse(torch.linalg.cholesky(x.T @ x + ridge * torch.eye(x.shape[1])))
    by_pair = couplings.square_().view(length, -1, length, len(AMINO_ACIDS) + 1)[:, :-1, :, :-1]
    norms = by_pair.sum((1, 3)).sqrt().fill_diagonal_(0)
    return symmetrize_with_apc(norms / 2).nan_to_num().numpy()


def column_frequencies(rows: np.ndarray) -> np.ndarray:
    """The log of each token's count in each column, plus 1: `[columns, tokens]`."""
    return np.log(1 + np.stack([np.bincount(column, minlength=len(TOKENS)) for column in rows.T]))


def mutual_information(rows: np.ndarray) -> np.ndarray:
    """Between columns, less the average product. Only pairs of amino acids add to it, since gaps come in runs."""
    rows = rows[:: math.ceil(len(rows) / _MOST_ROWS)]
    votes = torch.from_numpy(weigh_rows(rows)).float()
    one_hot = _to_one_hot(rows)[..., :-1]
    weighted = one_hot * (votes / votes.sum())[:, None, None]
    single = weighted.sum(0).clamp(min=1e-9)
    information = []
    for start in range(0, rows.shape[1], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        joint = torch.einsum("ria,rjb->ijab", one_hot[:, columns], weighted)
        independent = single[columns, None, :, None] * single[:, None]
        information.append(torch.xlogy(joint, joint / independent).sum((2, 3)))
    return symmetrize_with_apc(torch.cat(information).fill_diagonal_(0) / 2).nan_to_num().numpy()
