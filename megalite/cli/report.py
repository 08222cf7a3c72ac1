"""Draw the curves of one run or several, as a picture (.png, .svg, .pdf) or a self-contained page (.html)."""

import base64
import html
import os
from argparse import Namespace
from itertools import cycle
from pathlib import Path
from typing import Any

from megalite.config.flags import Parser
from megalite.files import write_file
from megalite.messages import UserError
from megalite.metrics import read_history
from megalite.plots import new_figure, render

Curve = dict[int, float]  # by iteration
Run = dict[tuple[str, str], Curve]  # by metric and split

_MARKERS = {"valid": "o", "test": "s", "epoch": "D"}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>megalite report</title>
<style>body {{font: 15px system-ui; margin: 2em}} img {{max-width: 100%}} table {{border-collapse: collapse}}
td, th {{padding: .3em 1em; border-bottom: 1px solid #ddd; text-align: right}}
th:first-child {{text-align: left}}</style>
<img alt="The curves of the runs" src="data:image/png;base64,{picture}">
<h2>Last values</h2>
<table>{rows}</table></html>
"""


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="--save folders")
    parser.add_argument("--output", required=True, metavar="FILE", help="its ending decides the format")
    parser.add_argument("--metrics", nargs="+", metavar="NAME", help="draw only these, such as 'lm loss'")


def run(args: Namespace) -> None:
    output = Path(args.output)
    kind = output.suffix.lower()[1:]
    if kind not in ("png", "svg", "pdf", "html"):
        raise UserError(f"--output {output}: the ending decides the format. Use .png, .svg, .pdf or .html.")
    paths = [os.path.abspath(path) for path in args.runs]
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    runs = {os.path.relpath(path, common): _read(given) for path, given in zip(paths, args.runs, strict=True)}
    known = list(dict.fromkeys(metric for curves in runs.values() for metric, _ in curves))
    for metric in set(args.metrics or []) - set(known):
        raise UserError(f"--metrics {metric}: no run has it. They have: {', '.join(known)}.")
    picture = render(_draw(runs, args.metrics or known), "png" if kind == "html" else kind)
    write_file(output, _page(runs, picture) if kind == "html" else picture)
    print(f"wrote {output}")


def _read(folder: str) -> Run:
    curves: Run = {}
    for line in read_history(folder):
        for metric, value in line.items():
            if metric not in ("iteration", "epoch") and isinstance(value, int | float):
                curves.setdefault((metric, line["split"]), {})[line["iteration"]] = value
    if not curves:
        raise UserError(f"{folder} has no metrics yet. Wait for its first --log-interval.")
    return curves


def _draw(runs: dict[str, Run], metrics: list[str]) -> Any:
    compared = len(runs) > 1 and "loss" in metrics[0]
    columns = min(3, panels := len(metrics) + compared)
    rows = -(-panels // columns)
    figure = new_figure(4.4 * columns, 3.2 * rows + 0.5)
    axes = [figure.add_subplot(rows, columns, place + 1, xlabel="iteration") for place in range(panels)]
    first, handles = next(iter(runs.values())).get((metrics[0], "train"), {}), []
    for number, (curves, dashes) in enumerate(zip(runs.values(), cycle(["-", "--", "-.", ":"]))):
        # Each run is thinner than the one before, so that runs which lie on one another all show.
        width = 1.2 + 0.9 * max(0, min(4, len(runs)) - 1 - number)
        style = {"color": f"C{number}", "linestyle": dashes, "linewidth": width}
        handles += axes[0].plot([], [], **style)
        for panel, metric in zip(axes, metrics, strict=False):
            panel.set_title(metric)
            if curve := curves.get((metric, "train")):
                panel.plot(list(curve), list(curve.values()), marker="." * (len(curve) == 1), **style)
            for split, marker in _MARKERS.items():
                curve = curves.get((metric, split), {})
                panel.plot(list(curve), list(curve.values()), marker, color=f"C{number}", ms=3 + 2 * width, mfc="none")
        if compared and number:
            mine = curves.get((metrics[0], "train"), {})
            steps = sorted(mine.keys() & first.keys())
            axes[-1].plot(steps, [mine[step] - first[step] for step in steps], **style | {"linewidth": 1})
            axes[-1].set_title(f"{metrics[0]} minus the first run's")
    labels = list(runs)
    for split, marker in _MARKERS.items():
        if any((metric, split) in curves for curves in runs.values() for metric in metrics):
            handles += axes[0].plot([], [], marker, color="gray", fillstyle="none")
            labels.append(split)
    for panel in axes:
        panel.grid(alpha=0.25)
    figure.legend(handles, labels, loc="outside lower center", ncols=min(len(labels), 2 * columns), frameon=False)
    return figure


def _page(runs: dict[str, Run], picture: bytes) -> str:
    keys = sorted({key for curves in runs.values() for key in curves}, key=lambda key: key[::-1])
    rows = ["<tr><th></th>" + "".join(f"<th>{html.escape(name)}</th>" for name in runs) + "</tr>"]
    for key in keys:
        cells = (f"{curves[key][max(curves[key])]:.6g}" if key in curves else "" for curves in runs.values())
        rows.append(f"<tr><th>{html.escape(' '.join(key[::-1]))}</th>{''.join(f'<td>{c}</td>' for c in cells)}</tr>")
    return _PAGE.format(picture=base64.b64encode(picture).decode(), rows="\n".join(rows))
