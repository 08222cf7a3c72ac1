"""Reading a run's metrics."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalite.messages import UserError

Line = dict[str, Any]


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
