"""The callback that keeps a run's records: `run.json`, `config.yaml` and the metrics. The main rank has it."""

import json
import platform
import secrets
import sys
from contextlib import suppress
from pathlib import Path

import torch

import megalite
from megalite.checkpoint.lock import FolderLock
from megalite.config.writing import config_text, plain_values
from megalite.files import csv_text, sync_path, write_file, writing
from megalite.metrics import Line, read_history
from megalite.specs import find_spec
from megalite.training.callbacks import Callback, Run
from megalite.training.start import describe_recipe


class Records(Callback):
    """A start drops the lines after its checkpoint, which it is about to write again."""

    def __init__(self, lock: FolderLock | None) -> None:
        self.lock = lock
        self.run_id = secrets.token_hex(4)  # a run keeps it when it resumes
        self.lines: list[Line] = []  # of the whole run
        self.columns = ["iteration", "split"]

    def on_start(self, run: Run) -> None:
        if run.folder is None:
            return
        if (run.folder / "metrics.jsonl").exists():
            self.lines = [line for line in read_history(run.folder) if line["iteration"] <= run.state.iteration]
        self.earlier = {(line["iteration"], line["split"]) for line in self.lines}
        self._describe_run(run, run.folder / "run.json")
        write_file(run.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in self.lines))
        self._write_table(run.folder)

    def is_new(self, line: Line) -> bool:
        """A finished run that is started again evaluates again, and must not log that twice."""
        return bool(self.lines) and self.lines[-1] is line

    def on_line(self, run: Run, line: Line) -> None:
        if run.folder and (line["iteration"], line["split"]) in self.earlier:
            return
        self.lines.append(line)
        if run.folder is None:
            return
        if self.lock:
            self.lock.check()
        _append(run.folder / "metrics.jsonl", json.dumps(line) + "\n")
        if line.keys() <= set(self.columns):
            _append(run.folder / "metrics.csv", csv_text([[line.get(name) for name in self.columns]]))
        else:
            self._write_table(run.folder)

    def on_pause(self, run: Run) -> None:
        """A checkpoint may follow, and no power cut must leave it without the lines that lead up to it."""
        if run.folder:
            with writing(run.folder):
                sync_path(run.folder / "metrics.jsonl")

    def _write_table(self, folder: Path) -> None:
        self.columns = list(dict.fromkeys([*self.columns, *(name for line in self.lines for name in line)]))
        rows = ([line.get(name) for name in self.columns] for line in self.lines)
        write_file(folder / "metrics.csv", csv_text([self.columns, *rows]))

    def _describe_run(self, run: Run, path: Path) -> None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            self.run_id = json.loads(path.read_bytes())["id"]
            if not run.has_steps_left:
                return  # it describes the start that did the work
        settings = run.settings
        recipe = describe_recipe(settings, run.datasets.train)
        spec = find_spec(settings.model_type)
        about = {
            "id": self.run_id,
            "command": sys.argv,
            "versions": {
                "megalite": megalite.__version__,
                "torch": torch.__version__,
                "python": platform.python_version(),
            },
            "layout": settings.describe_layout(),
            "device": settings.layout.device,
            "data_fingerprint": recipe["data"],
            "recipe": recipe,
            "settings": plain_values(settings),
            "best_by": spec.best_by(settings) if spec and spec.best_by else None,
        }
        write_file(path.with_name("config.yaml"), config_text(run.chosen))
        write_file(path, json.dumps(about, indent=1))


def _append(path: Path, text: str) -> None:
    with writing(path), path.open("ab") as file:
        file.write(text.encode())
