"""A run's folder of checkpoints: finding the newest sound one, and removing old ones."""

import json
import re
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from megalite.checkpoint.manifest import MANIFEST, STATE, find_damage
from megalite.files import partial_name, write_file, writing
from megalite.messages import UserError, notice
from megalite.mpu.grid import Axis

FORMAT_VERSION = 1
LATEST, BEST = "latest_checkpointed_iteration.txt", "best_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Checkpoint:
    """One that has passed its checks."""

    path: Path
    state: dict[str, Any]


def checkpoint_path(run: Path, iteration: int) -> Path:
    return run / f"iter_{iteration:07d}"


def list_checkpoints(run: Path) -> dict[int, Path]:
    """By iteration, oldest first."""
    found = (path for path in run.glob("iter_*") if re.fullmatch(r"iter_\d+", path.name))
    return dict(sorted((int(path.name[5:]), path) for path in found))


def find_checkpoint(run: Path, ranks: Axis, ours: bool = False) -> Checkpoint | None:
    """The newest sound checkpoint in `run`, which may also be a checkpoint itself. Every one of `ranks` calls this.

    Where the folder is `ours` to write to, newer ones that are damaged are renamed, to make way for their successors.
    """
    single = not ours and ((run / MANIFEST).exists() or (run / STATE).exists())
    candidates = ranks.gather_objects([run] if single else list(list_checkpoints(run).values()))[0]
    damaged: dict[Path, str] = {}
    for path in reversed(candidates):
        if damage := find_damage(path, ranks):
            damaged[path] = damage
            continue
        state = json.loads((path / STATE).read_bytes())
        if state["version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format {state['version']}; this megalite reads {FORMAT_VERSION}. Upgrade.")
        for bad, damage in damaged.items():
            fate = f"set aside as {_set_aside(bad).name}" if ours and ranks.rank == 0 else "passed over"
            notice(f"{damage}, so {bad.name} is {fate}.")
        if ours and ranks.rank == 0:
            write_file(run / LATEST, f"{state['iteration']}\n")
        return Checkpoint(path, state)
    if damaged:
        raise UserError(
            f"{run} has no sound checkpoint: {'; '.join(damaged.values())}. Nothing was changed. Restore the files "
            "from a copy, or start anew in another folder."
        )
    return None


def require_checkpoint(run: Path, ranks: Axis, as_result: bool = False) -> Checkpoint:
    """The newest sound one. A classifier's result is the one that validation picked."""
    if checkpoint := find_checkpoint(run, ranks):
        if as_result and checkpoint.state["model"]["kind"] == "classifier" and checkpoint.path != run:
            best = checkpoint_path(run, checkpoint.state["progress"]["best"] or checkpoint.state["iteration"])
            return checkpoint if best == checkpoint.path else find_checkpoint(best, ranks) or checkpoint
        return checkpoint
    cause = "holds no checkpoint" if run.exists() else "does not exist"
    raise UserError(f"{run} {cause}. Name a run's --save folder, or an iter_ folder in one.")


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"damaged_{path.name}" + f".{n}" * (n > 1)) for n in count(1))
    with writing(path):
        return path.rename(next(name for name in names if not name.exists()))


def remove_unfinished(run: Path) -> None:
    """What a killed job left half written, or half removed."""
    for path in run.glob("iter_*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def prune(run: Path, keep: int | None) -> None:
    """After a save: note the best checkpoint by validation, and remove all but it and the newest `keep`."""
    checkpoints, losses = list_checkpoints(run), {}
    for iteration, path in list(checkpoints.items()):
        try:
            losses[iteration] = json.loads((path / STATE).read_bytes())["criterion"]
        except (OSError, ValueError, KeyError):
            del checkpoints[iteration]  # damaged, and so never deleted
    best = min((i for i in losses if losses[i] is not None), key=losses.__getitem__, default=None)
    if best is not None:
        write_file(run / BEST, f"{best}\n")
    for iteration in list(checkpoints)[:-keep] if keep else []:
        if iteration != best:
            path = checkpoints[iteration]
            shutil.rmtree(path.rename(partial_name(path)), ignore_errors=True)
