"""A run's folder of checkpoints: finding the newest that passes its checksums, and removing old ones."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megalite.checkpoint.manifest import MANIFEST, STATE, find_damage
from megalite.checkpoint.state import SavedState
from megalite.config.settings import default_values
from megalite.files import partial_name, write_file, writing
from megalite.messages import UserError, notice
from megalite.mpu.grid import Axis
from megalite.specs import ModelSpec, find_spec

FORMAT_VERSION = 2
LATEST = "latest_checkpointed_iteration.txt"
BEST = "best_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Checkpoint:
    """One that has passed its checks."""

    path: Path
    state: SavedState

    @property
    def kind(self) -> str | None:
        return self.state["model"]["kind"]

    @property
    def spec(self) -> ModelSpec | None:
        return find_spec(self.kind)


def checkpoint_path(run: Path, iteration: int) -> Path:
    return run / f"iter_{iteration:07d}"


def list_checkpoints(run: Path) -> dict[int, Path]:
    """By iteration, oldest first."""
    found = (path for path in run.glob("iter_*") if re.fullmatch(r"iter_\d+", path.name))
    return dict(sorted((int(path.name.removeprefix("iter_")), path) for path in found))


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path / STATE).exists()


def find_checkpoint(run: Path, ranks: Axis, ours: bool = False) -> Checkpoint | None:
    """The newest valid checkpoint in `run`, which may also be a checkpoint itself. Every one of `ranks` calls this.

    Where the folder is `ours` to write to, newer ones that are damaged are renamed, to make way for their successors.
    """
    candidates = [run] if is_checkpoint(run) and not ours else list(list_checkpoints(run).values())
    writes = ours and ranks.rank == 0
    damaged: dict[Path, str] = {}
    for path in reversed(ranks.broadcast_object(candidates)):
        damage = find_damage(path, ranks)
        if damage:
            damaged[path] = damage
            continue
        checkpoint = _open(path)
        for bad_path, damage in damaged.items():
            fate = f"set aside as {_set_aside(bad_path).name}" if writes else "passed over"
            notice(f"{damage}, so {bad_path.name} is {fate}.")
        if writes:
            write_file(run / LATEST, f"{checkpoint.state['iteration']}\n")
        return checkpoint
    if damaged:
        raise UserError(
            f"{run} has no valid checkpoint: {'; '.join(damaged.values())}. Nothing was changed. Restore the files "
            "from a copy, or start anew in another folder."
        )
    return None


def require_checkpoint(run: Path, ranks: Axis) -> Checkpoint:
    checkpoint = find_checkpoint(run, ranks)
    if checkpoint is None:
        cause = "holds no checkpoint" if run.exists() else "does not exist"
        raise UserError(f"{run} {cause}. Name a run's --save folder, or an iter_ folder in one.")
    return checkpoint


def require_result(run: Path, ranks: Axis) -> Checkpoint:
    """The checkpoint that stands for a run: the newest or, for some kinds of model, the one that validation picked."""
    newest = require_checkpoint(run, ranks)
    if newest.path == run or not (newest.spec and newest.spec.best_by):
        return newest
    best = newest.state.get("progress", {}).get("best") or 0
    with suppress(OSError, ValueError):  # a checkpoint that was passed over may have been better still
        best = max(best, int((run / BEST).read_text()))
    best = ranks.broadcast_object(best)
    return newest if best in (0, newest.state["iteration"]) else require_best(run, best, ranks)


def require_best(run: Path, iteration: int, ranks: Axis) -> Checkpoint:
    """No other checkpoint may stand in for it, since its figures would be taken for the best one's."""
    path = checkpoint_path(run, iteration)
    damage = find_damage(path, ranks)
    if damage:
        raise UserError(
            f"the model of {run} is {path.name}, the best by validation, but {damage}. Restore it from a copy, or "
            "name another iter_ folder to use that one."
        )
    return _open(path)


def _open(path: Path) -> Checkpoint:
    state = json.loads((path / STATE).read_bytes())
    if state["version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {state['version']}; this megalite reads {FORMAT_VERSION}. Upgrade.")
    spec = find_spec(state["model"]["kind"])
    if state["version"] == 1 and spec:
        model = state["model"]
        defaults = default_values()  # a block that is newer than the file is off
        model["flags"] = {name: defaults[name] for name in spec.stage.shape_flags if name in defaults} | model["flags"]
        model["task"] = {**spec.task_of_format_1, **model["task"]}
    return Checkpoint(path, state)


def _set_aside(path: Path) -> Path:
    target = path.with_name(f"damaged_{path.name}")
    number = 1
    while target.exists():
        number += 1
        target = path.with_name(f"damaged_{path.name}.{number}")
    with writing(path):
        return path.rename(target)


def remove_unfinished(run: Path) -> None:
    """What a killed job left half written, or half removed."""
    for path in run.glob("iter_*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def prune(run: Path, keep: int | None, spared: int | None = None) -> None:
    """After a save: note the best checkpoint by validation, and remove all but it, `spared` and the newest `keep`."""
    criteria: dict[int, float | None] = {}
    for iteration, path in list_checkpoints(run).items():
        with suppress(OSError, ValueError, KeyError):  # damaged, and so never deleted
            criteria[iteration] = json.loads((path / STATE).read_bytes())["criterion"]
    judged = [(criterion, iteration) for iteration, criterion in criteria.items() if criterion is not None]
    best = min(judged)[1] if judged else None
    if best is not None:
        write_file(run / BEST, f"{best}\n")
    if keep is None:
        return
    for iteration in list(criteria)[:-keep]:
        if iteration not in (best, spared):
            path = checkpoint_path(run, iteration)
            shutil.rmtree(path.rename(partial_name(path)), ignore_errors=True)
