"""TensorBoard's event files, written on the calling thread, where a full disk can be reported like any other error."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from megalite.files import writing


class Board:
    """One run's file. Not every reader drops repeated steps, so the file that the run wrote before is replaced."""

    def __init__(self, folder: Path, run_id: str) -> None:
        self.path = folder / f"events.out.tfevents.{int(time.time())}.{run_id}"
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for old in folder.glob(f"events.out.tfevents.*.{run_id}"):
                old.unlink()
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add_scalars(self, split: str, values: Mapping[str, float | None], step: int) -> None:
        scalars = [Summary.Value(tag=f"{split}/{name}", simple_value=v) for name, v in values.items() if v is not None]
        self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))

    def _write(self, event: Event) -> None:
        with writing(self.path), self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
