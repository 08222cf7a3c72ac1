"""Reading and showing a run's metrics."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalite.messages import UserError

Line = dict[str, Any]  # `iteration`, `split`, and each metric's value, or None where it was not finite

_FORMATS = {
    "learning rate": ".2e",
    "tokens per second": ",.0f",
    "MFU": ".1%",
    "loss scale": "g",
    "skipped steps": "g",
    "epoch": "g",
    "examples": ",.0f",
}


def read_history(run: str | Path) -> list[Line]:
    """The lines of a run's `metrics.jsonl`, which `pandas.DataFrame` takes. A line that a kill cut is left out."""
    path = Path(run, "metrics.jsonl")
    try:
        texts = path.read_bytes().splitlines()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Name the --save folder of a run that has started.") from None
    lines = []
    for text in texts:
        with suppress(ValueError):
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and {"iteration", "split"} <= line.keys()]


def metrics_in(line: Line) -> dict[str, float | None]:
    return {name: value for name, value in line.items() if name not in ("iteration", "split")}


def is_lower_better(name: str) -> bool:
    return any(word in name.lower() for word in ("loss", "rmse", "error", "perplexity"))


def format_metric(name: str, value: float | None) -> str:
    return "undefined" if value is None else format(value, _FORMATS.get(name, ".4f"))
