"""Contact maps, heat maps of variants, confusion matrices and scatter plots, as PNG."""

import math
from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megalite.inference.contacts import BETWEEN, best_pairs, rank_pairs
from megalite.plots import make_colormap, new_figure, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STRIP = 100  # positions in a row of the heat map


def draw_contacts(name: str, scores: np.ndarray, truth: np.ndarray | None, chains: np.ndarray | None = None) -> bytes:
    """The scores and, beside them, the pairs that precision counts over the structure's contacts."""
    length = len(scores)
    chains = np.zeros(length, int) if chains is None else chains
    figure = new_figure(5.6 if truth is None else 10.6, 5.2)
    panels = figure.subplots(1, 1 if truth is None else 2, squeeze=False)[0]
    extent = (0.5, length + 0.5, length + 0.5, 0.5)
    i, j = rank_pairs(scores)
    low, high = np.quantile(scores[i, j] if len(i) else scores, [0.5, 0.998])
    image = panels[0].imshow(scores, make_colormap("Blues", "wheat"), vmin=low, vmax=high, extent=extent)
    label = "score (tan: in no window)" if np.isnan(scores).any() else "score"
    figure.colorbar(image, ax=panels[0], shrink=0.8, label=label)
    panels[0].set_title(name)
    if truth is not None:
        panels[1].imshow(np.nan_to_num(truth, nan=0.3), "Greys", vmin=0, vmax=3.5, extent=extent)
        _mark_best_pairs(panels[1], scores, truth, chains)
    ticks = choose_ticks(1, length)
    for panel in panels:
        for place in np.flatnonzero(np.diff(chains)) + 1.5:
            panel.axhline(place, color="black", linewidth=0.8)
            panel.axvline(place, color="black", linewidth=0.8)
        panel.set(xlabel="residue", ylabel="residue", xticks=ticks, yticks=ticks)
        panel.set(xlim=extent[:2], ylim=extent[2:])
    return render(figure)


def choose_ticks(first: int, last: int, most: int = 8) -> list[int]:
    """Round numbers, none beyond the ends."""
    step = next(unit * 10**power for power in count() for unit in (1, 2, 5) if (last - first) < most * unit * 10**power)
    return list(range(first + -first % step, last + 1, step))


def _mark_best_pairs(panel: "Axes", scores: np.ndarray, truth: np.ndarray, chains: np.ndarray) -> None:
    kinds = {"long": "long range", BETWEEN: "between chains"} if chains.any() else {"long": "long range"}
    pairs = {reach: best_pairs(scores, truth, reach, chains=chains) for reach in kinds}
    i, j = np.concatenate(list(pairs.values()), 1)
    is_hit = truth[i, j] == 1
    size = np.clip(260 / len(scores), 1.5, 5)
    for name, chosen, color, marker in (("hits", is_hit, "tab:blue", "o"), ("misses", ~is_hit, "tab:red", "x")):
        x = 1 + np.concatenate([i[chosen], j[chosen]])
        y = 1 + np.concatenate([j[chosen], i[chosen]])
        panel.plot(x, y, marker, color=color, ms=size, label=f"{name} ({chosen.sum()})")
    panel.plot([], [], "s", color="silver", label="structure")
    panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=3, frameon=False)
    hits = {kinds[reach]: truth[pair] for reach, pair in pairs.items() if len(pair[0])}
    lines = (
        f"{kind}: {own.sum():.0f} of the best {len(own)}, precision {own.mean():.2f}" for kind, own in hits.items()
    )
    panel.set_title("\n".join(lines))


def draw_variants(name: str, scores: np.ndarray, letters: str, query: str, first: int) -> bytes:
    """`scores` is `[letters, positions]`, with NaN where a position was not scored. A dot marks the wild type."""
    scored = np.flatnonzero(~np.isnan(scores).all(0))
    positions = range(scored[0], scored[-1] + 1)
    strips = [positions[start : start + _STRIP] for start in range(0, len(positions), _STRIP)]
    limit = max(1e-6, np.nanquantile(np.abs(scores), 0.99))
    figure = new_figure(13, 0.4 + 2.9 * len(strips))
    panels = figure.subplots(len(strips), squeeze=False)[:, 0]
    shades = make_colormap("RdBu", "0.85")
    for panel, strip in zip(panels, strips, strict=True):
        left = strip.start + first - 0.5
        extent = left, left + len(strip), len(letters) - 0.5, -0.5
        image = panel.imshow(scores[:, strip], shades, vmin=-limit, vmax=limit, extent=extent, aspect="auto")
        wild = [place for place in strip if query[place] in letters]
        panel.plot([place + first for place in wild], [letters.index(query[place]) for place in wild], "k.", ms=3)
        panel.set_xticks(
            choose_ticks(strip.start + first, strip.stop - 1 + first, 1 + 12 * len(strip) // len(strips[0]))
        )
        panel.set(xlim=(left, left + len(strips[0])), frame_on=False)
        panel.set_yticks(range(len(letters)), list(letters), fontsize=7)
    panels[0].set_title(name)
    panels[-1].set_xlabel("position")
    figure.colorbar(image, ax=panels, shrink=0.7, pad=0.01, label="log p(mutant) - log p(wild type)")
    return render(figure)


def draw_confusion(title: str, counts: np.ndarray, labels: Sequence[str]) -> bytes:
    """`counts` is `[true, predicted]`. It is shaded by the share of each true class."""
    side = 3.5 + 0.42 * len(labels)
    figure = new_figure(side + 0.5, side)
    panel = figure.subplots()
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    panel.imshow(shares, "Blues", vmin=0, vmax=1)
    for true, guess in zip(*counts.nonzero(), strict=True):
        color = "white" if shares[true, guess] > 0.55 else "black"
        panel.text(guess, true, counts[true, guess], ha="center", va="center", color=color, fontsize=9)
    names = [label[:30] for label in labels]
    panel.set_xticks(range(len(labels)), names, rotation=40, ha="right")
    panel.set_yticks(range(len(labels)), names)
    panel.set(xlabel="predicted", ylabel="true", title=title)
    return render(figure)


class Scatter(NamedTuple):
    title: str
    measured: np.ndarray
    predicted: np.ndarray


def draw_scatters(scatters: Sequence[Scatter], same_units: bool = True) -> bytes:
    """Predicted against measured. In the same units, a line shows where they are equal."""
    columns = min(3, len(scatters))
    rows = math.ceil(len(scatters) / columns)
    figure = new_figure(4.6 * columns, 4.4 * rows)
    for place, (title, measured, predicted) in enumerate(scatters, 1):
        panel = figure.add_subplot(rows, columns, place, title=title, xlabel="measured", ylabel="predicted")
        is_crowded = len(measured) > 500
        panel.plot(measured, predicted, "o", ms=2.5 if is_crowded else 5, alpha=0.3 if is_crowded else 0.7, mew=0)
        if same_units and len(measured):
            panel.plot(*[[measured.min(), measured.max()]] * 2, color="gray", linewidth=1)
        panel.grid(alpha=0.25)
    return render(figure)
