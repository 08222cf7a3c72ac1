"""The callbacks that log to Weights & Biases and to MLflow. The main rank has them."""

import os
import queue
import re
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path

from megalite.config.writing import config_text, plain_values
from megalite.messages import notice, require
from megalite.metrics import Line, metrics_in
from megalite.training.callbacks import Callback, Run
from megalite.training.records import Records

PATIENCE_SECONDS = 60.0  # at the start and at the end. In between, training never waits.


class Tracker(Callback, ABC):
    """Its calls run in order on a thread, so a server that is slow or fails costs no step."""

    name: str

    def __init__(self, records: Records) -> None:
        self.records = records
        self.calls = queue.SimpleQueue[Callable[[], object]]()
        self.is_open = False
        self.has_failed = False
        self.has_ended = False
        self.outcome = "failed"

    @abstractmethod
    def open(self, run: Run) -> None:
        """Start the tracked run, or find the one that an earlier start of this run made."""

    @abstractmethod
    def send_metrics(self, iteration: int, metrics: dict[str, float]) -> None: ...

    @abstractmethod
    def send_picture(self, iteration: int, tag: str, path: Path) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """`outcome` is complete, stopped or failed."""

    def on_start(self, run: Run) -> None:
        threading.Thread(target=self._serve, args=(run,), name="megalite-tracker", daemon=True).start()
        self._wait(f"{self.name} has not answered yet. Training goes on, and its metrics are kept for it.")

    def on_line(self, run: Run, line: Line) -> None:
        if self.records.is_new(line):
            metrics = {
                f"{line['split']}/{name}": value for name, value in metrics_in(line).items() if value is not None
            }
            self._submit(partial(self.send_metrics, line["iteration"], metrics))

    def on_picture(self, run: Run, tag: str, png: bytes) -> None:
        self._submit(partial(self._send_png, run.state.iteration, tag, png))

    def on_end(self, run: Run) -> None:
        self.outcome = "stopped" if run.stopping else "complete"

    def close(self) -> None:
        self._submit(self.finish)
        self._wait(f"{self.name} did not finish in time, so it may lack the last metrics. metrics.jsonl has them all.")
        self.calls.put(partial(setattr, self, "has_ended", True))

    def _submit(self, call: Callable[[], None]) -> None:
        self.calls.put(lambda: call() if self.is_open else None)

    def _wait(self, complaint: str) -> None:
        done = threading.Event()
        self.calls.put(done.set)
        if not done.wait(PATIENCE_SECONDS):
            notice(complaint)

    def _serve(self, run: Run) -> None:
        self.is_open = self._attempt(partial(self.open, run))
        while not self.has_ended:
            self._attempt(self.calls.get())

    def _attempt(self, call: Callable[[], object]) -> bool:
        try:
            call()
        except Exception as error:  # each client, and each of its HTTP libraries, has kinds of its own
            if not self.has_failed:
                notice(f"{self.name} failed, and training goes on: {' '.join(str(error).split())[:500] or repr(error)}")
            self.has_failed = True
            return False
        return True

    def _send_png(self, iteration: int, tag: str, png: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{iteration:07d}.png")
            path.write_bytes(png)
            self.send_picture(iteration, tag, path)


def _name_of(run: Run) -> str | None:
    return run.folder.resolve().name if run.folder else None


class WeightsAndBiases(Tracker):
    name = "Weights & Biases"

    def open(self, run: Run) -> None:
        self.wandb = require("wandb", "wandb")
        flags = run.settings.trackers
        folder = flags.wandb_save_dir or run.folder
        if folder:
            os.makedirs(folder, exist_ok=True)
        self.tracked = self.wandb.init(
            entity=flags.wandb_entity,
            project=flags.wandb_project,
            name=flags.wandb_exp_name or _name_of(run),
            dir=folder,
            id=self.records.run_id,
            resume="allow",
            reinit="create_new",
            settings=self.wandb.Settings(console="off"),
        )
        self.tracked.config.update(plain_values(run.settings), allow_val_change=True)
        # Its own steps cannot go back, as ours do after a kill.
        self.tracked.define_metric("*", step_metric="iteration")

    def send_metrics(self, iteration: int, metrics: dict[str, float]) -> None:
        self.tracked.log({"iteration": iteration, **metrics})

    def send_picture(self, iteration: int, tag: str, path: Path) -> None:
        self.tracked.log({"iteration": iteration, tag: self.wandb.Image(str(path))})

    def finish(self) -> None:
        self.tracked.finish(exit_code=1 if self.outcome == "failed" else 0)


class MLflow(Tracker):
    name = "MLflow"

    def open(self, run: Run) -> None:
        self.entities = require("mlflow.entities", "mlflow")
        self.client = client = require("mlflow", "mlflow").MlflowClient()
        name = run.settings.trackers.mlflow_experiment
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        earlier = client.search_runs([experiment_id], f"tags.megalite_id = '{self.records.run_id}'")
        if earlier:
            tracked = earlier[0]
        else:
            tracked = client.create_run(
                experiment_id, tags={"megalite_id": self.records.run_id}, run_name=_name_of(run)
            )
        self.id = tracked.info.run_id
        client.update_run(self.id, "RUNNING")

        # A parameter cannot change there, so each start also leaves its whole settings as a file.
        values = {name: value for name, value in plain_values(run.settings).items() if name not in tracked.data.params}
        client.log_batch(self.id, params=[self.entities.Param(name, str(value)) for name, value in values.items()])
        client.log_text(self.id, config_text(run.chosen), "config.yaml")

    def send_metrics(self, iteration: int, metrics: dict[str, float]) -> None:
        now = int(1000 * time.time())
        batch = [self.entities.Metric(_as_key(name), value, now, iteration) for name, value in metrics.items()]
        self.client.log_batch(self.id, metrics=batch)

    def send_picture(self, iteration: int, tag: str, path: Path) -> None:
        self.client.log_artifact(self.id, str(path), _as_key(tag))

    def finish(self) -> None:
        self.client.set_terminated(self.id, {"complete": "FINISHED", "stopped": "KILLED"}.get(self.outcome, "FAILED"))


def _as_key(name: str) -> str:
    """With only the characters that MLflow takes."""
    return re.sub(r"[^\w ./-]", "_", name)


def make_trackers(run: Run, records: Records) -> list[Tracker]:
    flags = run.settings.trackers
    trackers: list[Tracker] = []
    if flags.wandb_project:
        trackers.append(WeightsAndBiases(records))
    elif flags.wandb_entity or flags.wandb_exp_name or flags.wandb_save_dir:
        notice("the flags for Weights & Biases have no effect without --wandb-project.")
    if flags.mlflow_experiment:
        trackers.append(MLflow(records))
    return trackers
