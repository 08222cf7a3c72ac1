"""Contact maps, heat maps of variants and confusion matrices, as PNG."""

from collections.abc import Sequence

import numpy as np

from megalite.inference.contacts import precision, ranked_pairs
from megalite.plots import colors, new_figure, render


def draw_contacts(name: str, scores: np.ndarray, truth: np.ndarray | None) -> bytes:
    """The scores and, beside them, the best L pairs over the structure's contacts."""
    length, (i, j) = len(scores), ranked_pairs(scores)
    figure = new_figure(5.6 if truth is None else 10.6, 5)
    panels = figure.subplots(1, 1 + (truth is not None), squeeze=False)[0]
    extent, values = (0.5, length + 0.5, length + 0.5, 0.5), scores[i, j] if len(i) else scores.ravel()
    low, high = np.quantile(values, [0.5, 0.998])
    image = panels[0].imshow(scores, colors("Blues", "wheat"), vmin=low, vmax=high, extent=extent)
    label = "score (tan: in no window)" if np.isnan(scores).any() else "score"
    figure.colorbar(image, ax=panels[0], shrink=0.8, label=label)
    panels[0].set_title(name)
    if truth is not None:
        panels[1].imshow(np.nan_to_num(truth, nan=0.3), "Greys", vmin=0, vmax=3.5, extent=extent)
        i, j = (index[:length] for index in ranked_pairs(np.where(np.isnan(truth), np.nan, scores)))
        for hit, color, marker in ((True, "tab:blue", "o"), (False, "tab:red", "x")):
            a, b = (1 + index[(truth[i, j] == 1) == hit] for index in (i, j))
            label = f"{'hits' if hit else 'misses'} ({len(a)})"
            panels[1].plot([*a, *b], [*b, *a], marker, color=color, ms=np.clip(260 / length, 1.5, 5), label=label)
        panels[1].plot([], [], "s", color="silver", label="structure")
        panels[1].legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=3, frameon=False)
        panels[1].set_title(f"best L pairs; long-range precision {precision(scores, truth):.2f}")
    for panel in panels:
        panel.set(xlabel="residue", ylabel="residue", xlim=extent[:2], ylim=extent[2:])
    return render(figure)


def draw_variants(name: str, scores: np.ndarray, letters: str, query: str, first: int) -> bytes:
    """`scores` is `[letters, positions]`, with NaN where a position was not scored. A dot marks the wild type."""
    columns = np.flatnonzero(~np.isnan(scores).all(0))
    strips = [range(start, min(start + 100, columns[-1] + 1)) for start in range(columns[0], columns[-1] + 1, 100)]
    figure, limit = new_figure(13, 0.4 + 2.9 * len(strips)), max(1e-6, np.nanquantile(np.abs(scores), 0.99))
    panels = figure.subplots(len(strips), squeeze=False)[:, 0]
    shades = colors("RdBu", "0.85")
    for panel, strip in zip(panels, strips, strict=True):
        left = strip.start + first - 0.5
        extent = left, left + len(strip), len(letters) - 0.5, -0.5
        image = panel.imshow(scores[:, strip], shades, vmin=-limit, vmax=limit, extent=extent, aspect="auto")
        wild = [place for place in strip if query[place] in letters]
        panel.plot([place + first for place in wild], [letters.index(query[place]) for place in wild], "k.", ms=3)
        panel.set(xlim=(left, left + len(strips[0])), frame_on=False)
        panel.set_yticks(range(len(letters)), list(letters), fontsize=7)
    panels[0].set_title(name), panels[-1].set_xlabel("position")
    figure.colorbar(image, ax=panels, shrink=0.7, pad=0.01, label="log p(mutant) - log p(wild type)")
    return render(figure)


def draw_confusion(title: str, counts: np.ndarray, labels: Sequence[str]) -> bytes:
    """Shaded by the share of each true class."""
    side = min(20.0, 3.5 + 0.42 * len(labels))
    figure, shares = new_figure(side + 0.5, side), counts / counts.sum(1, keepdims=True).clip(1)
    panel = figure.subplots()
    panel.imshow(shares, "Blues", vmin=0, vmax=1)
    for (true, guess), number in np.ndenumerate(counts) if len(labels) <= 40 else []:
        color = "white" if shares[true, guess] > 0.55 else "black"
        panel.text(guess, true, number or "", ha="center", va="center", color=color, fontsize=9)
    names = [label[:30] for label in labels]
    panel.set_xticks(range(len(labels)), names, rotation=40, ha="right"), panel.set_yticks(range(len(labels)), names)
    panel.set(xlabel="predicted", ylabel="true", title=title)
    return render(figure)
