"""A model's scores against an assay's measurements."""

import math

import numpy as np
from scipy.stats import spearmanr


def correlate(scores: np.ndarray, measurements: np.ndarray) -> float:
    """Spearman's, over the mutants that were measured. It needs two different values of each."""
    known = ~np.isnan(measurements)
    if min(len(set(scores[known])), len(set(measurements[known]))) < 2:
        return math.nan
    return float(spearmanr(scores[known], measurements[known]).statistic)
