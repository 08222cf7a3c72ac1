"""Several runs in order of merit, with the settings in which they differ."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megalite.files import read_json
from megalite.messages import UserError, notice
from megalite.metrics import Line, format_metric, is_lower_better, metrics_in, read_history

_PLACES = {"save", "tensorboard_dir", "wandb_exp_name", "wandb_save_dir"}  # these always differ


class _Entry(NamedTuple):
    name: str
    iteration: int | None
    value: float | None
    settings: Mapping[str, object]


def rank_runs(folders: Mapping[str, Path], metric: str | None = None) -> list[list[str]]:
    """A table with a header. A run is judged by its last validation or, where that is its result, by its best."""
    abouts: dict[str, Any] = {
        name: read_json(path / "run.json") if (path / "run.json").exists() else {} for name, path in folders.items()
    }
    histories = {name: read_history(path) for name, path in folders.items()}
    split = "valid" if any(line["split"] == "valid" for lines in histories.values() for line in lines) else "train"
    lines = {name: [line for line in history if line["split"] == split] for name, history in histories.items()}
    known = list(dict.fromkeys(key for own in lines.values() for line in own for key in metrics_in(line)))
    if metric and metric not in known:
        raise UserError(f"--rank-by {metric}: no run has it for {split}. They have: {', '.join(known)}.")
    metric = metric or next(filter(None, (about.get("best_by") for about in abouts.values())), None)
    metric = metric if metric in known else known[0]

    entries = []
    for name, about in abouts.items():
        result = _find_result(lines[name], about.get("best_by"))
        settings = about.get("settings") or about.get("recipe") or {}  # 0.1.0 recorded only the recipe
        entries.append(_Entry(name, result.get("iteration"), result.get(metric), settings))
    entries.sort(key=lambda entry: _badness(metric, entry.value))
    if len({about["data_fingerprint"] for about in abouts.values() if about}) > 1:
        notice("these runs trained on different data, so their figures may not be comparable.")

    differing = _find_differing(entries)
    rows = [["rank", "run", f"{split} {metric}", "iteration", *(name.replace("_", "-") for name in differing)]]
    for place, (name, iteration, value, settings) in enumerate(entries, 1):
        cells = [_show(settings.get(setting)) for setting in differing]
        rows.append([str(place), name, format_metric(metric, value), _show(iteration), *cells])
    return rows


def _badness(metric: str, value: float | None) -> float:
    if value is None:
        return float("inf")
    return value if is_lower_better(metric) else -value


def _find_result(lines: list[Line], best_by: str | None) -> Line:
    if not lines:
        return {}
    return min(lines, key=lambda line: _badness(best_by, line.get(best_by))) if best_by else lines[-1]


def _find_differing(entries: list[_Entry]) -> list[str]:
    names = dict.fromkeys(name for entry in entries for name in entry.settings if name not in _PLACES)
    return [name for name in names if len({str(one.settings[name]) for one in entries if name in one.settings}) > 1]


def _show(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_show, value))
    if isinstance(value, float):
        return f"{value:.6g}"
    return "-" if value is None else str(value)
