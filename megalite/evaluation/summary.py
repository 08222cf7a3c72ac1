"""The verdicts as tables, and their means with intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import bootstrap

from megalite.evaluation.judging import Verdict

Table = list[list[object]]  # with a header

TITLES = {
    "loss": "loss",
    "perplexity": "perplexity",
    "precision": "long-range precision at L",
    "precision_between": "precision between chains",
    "spearman": "Spearman",
}
YARDSTICKS = {  # the column and the name of each
    "precision": ("precision_dca", "DCA"),
    "precision_between": ("precision_between_dca", "DCA"),
    "spearman": ("spearman_frequencies", "column frequencies"),
}
_COLUMNS = ("length", "rows", "loss", "perplexity", "precision", "precision_dca", "spearman", "spearman_frequencies")
_FOR_COMPLEXES = ("precision_between", "precision_between_dca")
_RESAMPLES = 10_000


class Mean(NamedTuple):
    name: str
    inputs: int
    mean: float
    low: float | None  # of the 95% interval, which one input does not give
    high: float | None

    def __str__(self) -> str:
        interval = "" if self.low is None else f" ({self.low:.3f} to {self.high:.3f})"
        return f"{self.mean:.3f}{interval}"


def list_counted(verdicts: Sequence[Verdict], *names: str) -> list[Verdict]:
    """Those that have the figures. No mean of precision includes a protein that the regression was fitted on."""
    is_precision = names[0].startswith("precision")
    return [one for one in verdicts if one.figures.keys() >= set(names) and not (is_precision and one.is_fitted_on)]


def compute_means(verdicts: Sequence[Verdict]) -> dict[str, Mean]:
    """Of each figure, and as `NAME_gain` of the model's lead over its yardstick, input by input."""
    values = {}
    for name in TITLES:
        values[name] = [one.figures[name] for one in list_counted(verdicts, name)]
        if name in YARDSTICKS:
            other, _ = YARDSTICKS[name]
            paired = list_counted(verdicts, name, other)
            values[other] = [one.figures[other] for one in paired]
            values[f"{name}_gain"] = [one.figures[name] - one.figures[other] for one in paired]
    return {name: _average(name, own) for name, own in values.items() if own}


def _average(name: str, values: list[float]) -> Mean:
    mean = float(np.mean(values))
    if len(values) < 2:
        return Mean(name, 1, mean, None, None)
    resampled = bootstrap([values], np.mean, n_resamples=_RESAMPLES, batch=100, method="percentile", random_state=0)
    return Mean(name, len(values), mean, *map(float, resampled.confidence_interval))


def tabulate_means(means: dict[str, Mean]) -> Table:
    table: Table = [["mean (95% interval)", "inputs", "model", "yardstick", "", "model minus yardstick"]]
    for name, title in TITLES.items():
        other, method = YARDSTICKS.get(name, ("", ""))
        if name in means:
            beside = [method, str(means[other]), str(means[f"{name}_gain"])] if other in means else ["", "", ""]
            table.append([title, means[name].inputs, str(means[name]), *beside])
    return table


def tabulate_inputs(verdicts: Sequence[Verdict]) -> Table:
    has_complexes = any(_FOR_COMPLEXES[0] in one.figures for one in verdicts)
    columns = (*_COLUMNS, *_FOR_COMPLEXES) if has_complexes else _COLUMNS
    table: Table = [["name", *columns, "note"]]
    for one in verdicts:
        notes = ["the contact regression was fitted on it."] if one.is_fitted_on else []
        table.append([one.name, *(one.figures.get(name, "") for name in columns), " ".join(notes + one.errors)])
    return table


def tabulate_assays(verdicts: Sequence[Verdict]) -> Table:
    columns = ("mutants", "spearman", "spearman_frequencies")
    table: Table = [["assay", "name", *columns]]
    for one in verdicts:
        table += [
            [assay, one.name, *(figures.get(name, "") for name in columns)] for assay, figures in one.assays.items()
        ]
    return table
