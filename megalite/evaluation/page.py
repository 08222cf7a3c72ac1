"""`report.html`, which needs no other file."""

import base64
import html
from collections.abc import Sequence

from megalite.evaluation.judging import Verdict
from megalite.evaluation.summary import TITLES, YARDSTICKS, Table, list_counted
from megalite.plots import new_figure, render

MOST_PICTURES = 24  # of each kind
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>
<style>
body {{font: 15px/1.45 system-ui, sans-serif; max-width: 76em; margin: 2em auto; padding: 0 1em; color: #222}}
h1 {{font-size: 1.5em; overflow-wrap: anywhere}} h2 {{font-size: 1.15em; margin-top: 1.8em}} p {{color: #555}}
div {{overflow-x: auto}} table {{border-collapse: collapse; font-variant-numeric: tabular-nums}}
td, th {{padding: .3em .7em; border-bottom: 1px solid #ddd; text-align: left}} td.number {{text-align: right}}
img {{max-width: 100%}} .contacts img {{width: 37em}} .assay img {{width: 18em}}
</style>
<h1>{title}</h1>
<p>{about}</p>
"""


def make_page(
    title: str, about: str, tables: dict[str, Table], problems: Sequence[str], verdicts: Sequence[Verdict]
) -> str:
    """The first of `tables` has the means."""
    means, *others = (f"<h2>{heading}</h2>\n{_make_table(table)}" for heading, table in tables.items())
    parts = [_HEAD.format(title=html.escape(title), about=html.escape(about)), means, _draw_comparison(verdicts)]
    if problems:
        items = "".join(f"<li>{html.escape(problem)}</li>" for problem in problems)
        parts.append(f"<h2>Not matched, or not judged</h2>\n<ul>{items}</ul>")
    parts += others
    for kind, heading in (("contacts", "Contacts"), ("assay", "Predicted against measured")):
        images = [
            _make_image(f"{verdict.name}: {caption}", png)
            for verdict in verdicts
            for caption, png in verdict.pictures.items()
            if caption.startswith(kind)
        ]
        if images:
            which = f", the first {MOST_PICTURES}" if len(images) >= MOST_PICTURES else ""
            parts.append(f'<h2>{heading}{which}</h2>\n<div class="{kind}">{"".join(images[:MOST_PICTURES])}</div>')
    return "\n".join(parts) + "\n</html>\n"


def _make_table(table: Table) -> str:
    """Without the columns that are empty."""
    header, *rows = zip(
        *(column for column in zip(*table, strict=True) if any(cell != "" for cell in column[1:])), strict=True
    )
    lines = ["".join(f"<th>{html.escape(str(cell))}</th>" for cell in header)]
    lines += ["".join(map(_make_cell, row)) for row in rows]
    return "<div><table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def _make_cell(cell: object) -> str:
    if isinstance(cell, int | float):
        return f'<td class="number">{cell:{"," if isinstance(cell, int) else ".3f"}}</td>'
    return f"<td>{html.escape(str(cell))}</td>"


def _make_image(caption: str, png: str) -> str:
    return f'<img alt="{html.escape(caption)}" src="data:image/png;base64,{html.escape(png)}">'


def _draw_comparison(verdicts: Sequence[Verdict]) -> str:
    paired = {name: list_counted(verdicts, name, other) for name, (other, _) in YARDSTICKS.items()}
    paired = {name: own for name, own in paired.items() if len(own) > 1}
    if not paired:
        return ""
    figure = new_figure(4.2 * len(paired), 4.2)
    for (name, own), panel in zip(paired.items(), figure.subplots(1, len(paired), squeeze=False)[0], strict=True):
        other, method = YARDSTICKS[name]
        theirs = [one.figures[other] for one in own]
        ours = [one.figures[name] for one in own]
        ends = [min(0.0, *theirs, *ours), max(*theirs, *ours)]
        panel.plot(ends, ends, color="gray", linewidth=1)
        panel.plot(theirs, ours, "o", alpha=0.7)
        panel.set(title=TITLES[name], xlabel=method, ylabel="model", aspect="equal")
        panel.grid(alpha=0.25)
    image = _make_image("The model against its yardsticks", base64.b64encode(render(figure)).decode())
    return f"<p>Each point is an input. Above the line, the model is ahead.</p>\n{image}"
