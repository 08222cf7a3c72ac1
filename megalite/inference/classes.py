"""How well a classifier did."""

import numpy as np

from megalite.inference.mutants import ranks


def confusion(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Counts, `[true, predicted]`."""
    size = probabilities.shape[1]
    return np.bincount(truth * size + probabilities.argmax(1), minlength=size**2).reshape(size, size)


def by_class(counts: np.ndarray) -> dict[str, np.ndarray]:
    hits, true, guessed = counts.diagonal(), counts.sum(1), counts.sum(0)
    shares = {
        "precision": hits / guessed.clip(1),
        "recall": hits / true.clip(1),
        "F1": 2 * hits / (true + guessed).clip(1),
    }
    return {"examples": true, **shares}


def figures(truth: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Macro F1 and MCC and, for two classes, AUROC and AUPRC with the second as the positive one."""
    counts = confusion(truth, probabilities).astype(float)
    total, true, guessed = counts.sum(), counts.sum(1), counts.sum(0)
    spread = np.sqrt((total**2 - true @ true) * (total**2 - guessed @ guessed))
    result = {
        "macro F1": by_class(counts)["F1"][true + guessed > 0].mean(),
        "MCC": (counts.trace() * total - true @ guessed) / spread if spread else 0.0,
    }
    if len(counts) == 2 and true.all():
        scores, positive = probabilities[:, 1], truth == 1
        result["AUROC"] = (ranks(scores)[positive].mean() - (true[1] + 1) / 2) / true[0]
        above, hits = (
            len(part) - np.searchsorted(np.sort(part), scores[positive]) for part in (scores, scores[positive])
        )
        result["AUPRC"] = (hits / above).mean()
    return {name: float(value) for name, value in result.items()}
