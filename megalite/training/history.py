"""A run's records: `run.json`, `metrics.jsonl`, and from that `metrics.csv` and TensorBoard."""

import json
import os
import platform
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import megalite
from megalite.config import Config
from megalite.files import csv_text, write_file, writing
from megalite.metrics import Line, read_history
from megalite.training.board import Board


class History:
    """Opening it drops the lines after the checkpoint, which the run is about to write again."""

    def __init__(self, config: Config, recipe: dict[str, Any]) -> None:
        self.run = Path(config.save) if config.save else None
        self.columns = ["iteration", "split"]
        self.board: Board | None = None
        trains = config.trains
        lines = read_history(self.run) if self.run and (self.run / "metrics.jsonl").exists() else []
        lines = [line for line in lines if line["iteration"] <= config.iteration or not trains]
        self.written = {(line["iteration"], line["split"]) for line in lines if line["iteration"] == config.iteration}
        name = secrets.token_hex(4)
        if self.run:
            name = _describe_run(self.run / "run.json", name, config, recipe, replace=trains)
            write_file(self.run / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
            self._write_table(lines)
        if folder := config.tensorboard_dir or (self.run and self.run / "tensorboard"):
            self.board = Board(Path(folder), name, config.iteration if trains else sys.maxsize)
            for line in lines:
                self._plot(line)

    def append(self, line: Line) -> None:
        if (line["iteration"], line["split"]) in self.written:
            return
        if self.run:
            self._add(self.run / "metrics.jsonl", json.dumps(line) + "\n")
            if line.keys() <= set(self.columns):
                self._add(self.run / "metrics.csv", csv_text([[line.get(name) for name in self.columns]]))
            else:
                self._write_table(read_history(self.run))
        self._plot(line)

    def sync(self) -> None:
        """Before a checkpoint, so that no power cut leaves one without the lines that lead up to it."""
        if self.run:
            with writing(self.run), (self.run / "metrics.jsonl").open("ab") as file:
                os.fsync(file.fileno())

    def _add(self, path: Path, text: str) -> None:
        with writing(path), path.open("ab") as file:
            file.write(text.encode())

    def _write_table(self, lines: list[Line]) -> None:
        assert self.run
        self.columns = list(dict.fromkeys([*self.columns, *(name for line in lines for name in line)]))
        rows = ([line.get(name) for name in self.columns] for line in lines)
        write_file(self.run / "metrics.csv", csv_text([self.columns, *rows]))

    def _plot(self, line: Line) -> None:
        if self.board:
            values = {name: value for name, value in line.items() if name not in ("iteration", "split")}
            self.board.add_scalars(line["split"], values, line["iteration"])


def _describe_run(path: Path, name: str, config: Config, recipe: dict[str, Any], replace: bool) -> str:
    """Write `run.json`, and give the run's id, which it keeps when it resumes."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        name = json.loads(path.read_bytes())["id"]
        if not replace:
            return name
    versions = {"megalite": megalite.__version__, "torch": torch.__version__, "python": platform.python_version()}
    about = {"id": name, "command": sys.argv, "versions": versions, "layout": config.layout, "device": config.device}
    write_file(path, json.dumps(about | {"data_fingerprint": recipe["data"], "recipe": recipe}, indent=1))
    return name
