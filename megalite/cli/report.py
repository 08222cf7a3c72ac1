"""Rank runs, and draw their curves as a picture (.png, .svg, .pdf) or a self-contained page (.html)."""

import base64
import html
import math
import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megalite.cli.ranking import rank_runs
from megalite.config.flags import Parser
from megalite.files import write_file
from megalite.messages import UserError, align
from megalite.metrics import read_history
from megalite.plots import new_figure, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Curve = dict[int, float]  # by iteration
Run = dict[tuple[str, str], Curve]  # by metric and split

_DASHES = ("-", "--", "-.", ":")
_MARKERS = {"valid": "o", "test": "s", "epoch": "D"}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>megalite report</title>
<style>body {{font: 15px system-ui; margin: 2em}} img {{max-width: 100%}} table {{border-collapse: collapse}}
td, th {{padding: .3em 1em; border-bottom: 1px solid #ddd; text-align: right}}
th:first-child {{text-align: left}}</style>
<img alt="The curves of the runs" src="data:image/png;base64,{picture}">
<h2>Ranking</h2>
<table>{ranking}</table>
<h2>Last values</h2>
<table>{rows}</table></html>
"""


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="--save folders")
    parser.add_argument("--output", type=Path, metavar="FILE", help="for the curves; its ending decides the format")
    parser.add_argument("--rank-by", metavar="NAME", help="a validation metric (default: the first loss)")
    parser.add_argument("--metrics", nargs="+", metavar="NAME", help="draw only these, such as 'lm loss'")


def run(args: Namespace) -> None:
    kind = args.output.suffix.lower()[1:] if args.output else None
    if kind not in (None, "png", "svg", "pdf", "html"):
        raise UserError(f"--output {args.output}: the ending decides the format. Use .png, .svg, .pdf or .html.")
    paths = [os.path.abspath(path) for path in args.runs]
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    folders = {os.path.relpath(path, common): Path(given) for path, given in zip(paths, args.runs, strict=True)}
    runs = {name: _read(folder) for name, folder in folders.items()}
    known = list(dict.fromkeys(metric for curves in runs.values() for metric, _ in curves))
    unknown = set(args.metrics or []) - set(known)
    if unknown:
        raise UserError(f"--metrics {min(unknown)}: no run has it. They have: {', '.join(known)}.")

    ranking = rank_runs(folders, args.rank_by)
    print(align(ranking))
    if kind:
        picture = render(_draw(runs, args.metrics or known), "png" if kind == "html" else kind)
        write_file(args.output, _page(runs, ranking, picture) if kind == "html" else picture)
        print(f"wrote {args.output}")
    elif args.metrics:
        raise UserError("--metrics chooses the curves of --output, which is missing. Add it, or use --rank-by.")


def _read(folder: Path) -> Run:
    curves: Run = {}
    for line in read_history(folder):
        for metric, value in line.items():
            if metric not in ("iteration", "epoch") and isinstance(value, int | float):
                curves.setdefault((metric, line["split"]), {})[line["iteration"]] = value
    if not curves:
        raise UserError(f"{folder} has no metrics yet. Wait for its first --log-interval.")
    return curves


def _draw(runs: dict[str, Run], metrics: list[str]) -> "Figure":
    is_compared = len(runs) > 1 and "loss" in metrics[0]
    count = len(metrics) + 1 if is_compared else len(metrics)
    columns = min(3, count)
    rows = math.ceil(count / columns)
    figure = new_figure(4.4 * columns, 3.2 * rows + 0.5)
    panels = [figure.add_subplot(rows, columns, place + 1, xlabel="iteration") for place in range(count)]
    for panel, metric in zip(panels, metrics, strict=False):
        _draw_metric(panel, metric, runs)
    if is_compared:
        _draw_differences(panels[-1], metrics[0], runs)
    for panel in panels:
        panel.grid(alpha=0.25)

    labels = list(runs)
    handles = [panels[0].plot([], [], **_style(number, len(runs)))[0] for number in range(len(runs))]
    for split, marker in _MARKERS.items():
        if any((metric, split) in curves for curves in runs.values() for metric in metrics):
            handles += panels[0].plot([], [], marker, color="gray", fillstyle="none")
            labels.append(split)
    figure.legend(handles, labels, loc="outside lower center", ncols=min(len(labels), 2 * columns), frameon=False)
    return figure


def _style(number: int, runs: int) -> dict[str, Any]:
    """Each run is thinner than the one before, so that runs which lie on one another all show."""
    width = 1.2 + 0.9 * max(0, min(4, runs) - 1 - number)
    return {"color": f"C{number}", "linestyle": _DASHES[number % len(_DASHES)], "linewidth": width}


def _draw_metric(panel: "Axes", metric: str, runs: dict[str, Run]) -> None:
    panel.set_title(metric)
    if metric == "MFU":
        panel.yaxis.set_major_formatter("{x:.0%}")
    for number, curves in enumerate(runs.values()):
        style = _style(number, len(runs))
        curve = curves.get((metric, "train"), {})
        panel.plot(list(curve), list(curve.values()), marker="." if len(curve) == 1 else "", **style)
        for split, marker in _MARKERS.items():
            curve = curves.get((metric, split), {})
            size = 3 + 2 * style["linewidth"]
            panel.plot(list(curve), list(curve.values()), marker, color=style["color"], ms=size, mfc="none")


def _draw_differences(panel: "Axes", metric: str, runs: dict[str, Run]) -> None:
    panel.set_title(f"{metric} minus the first run's")
    first, *others = (curves.get((metric, "train"), {}) for curves in runs.values())
    for number, curve in enumerate(others, 1):
        steps = sorted(curve.keys() & first.keys())
        panel.plot(steps, [curve[step] - first[step] for step in steps], **_style(number, runs=1))


def _page(runs: dict[str, Run], ranking: list[list[str]], picture: bytes) -> str:
    rows = ["<tr><th></th>" + "".join(f"<th>{html.escape(name)}</th>" for name in runs) + "</tr>"]
    for split, metric in sorted({(split, metric) for curves in runs.values() for metric, split in curves}):
        cells = "".join(f"<td>{_last_value(metric, curves.get((metric, split)))}</td>" for curves in runs.values())
        rows.append(f"<tr><th>{html.escape(f'{split} {metric}')}</th>{cells}</tr>")
    ranked = "\n".join(_table_row(cells, "td" if place else "th") for place, cells in enumerate(ranking))
    return _PAGE.format(picture=base64.b64encode(picture).decode(), ranking=ranked, rows="\n".join(rows))


def _table_row(cells: list[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _last_value(metric: str, curve: Curve | None) -> str:
    if not curve:
        return ""
    value = curve[max(curve)]
    return f"{value:.1%}" if metric == "MFU" else f"{value:.6g}"
