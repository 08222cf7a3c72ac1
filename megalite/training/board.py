"""TensorBoard's event files, written on the calling thread, where a full disk can be reported like any other error."""

import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

from megalite.files import writing


def _texts_and_pictures(path: Path) -> Iterator[Event]:
    """These carry over to a resumed run's file. The scalars come again from metrics.jsonl."""
    data, at = path.read_bytes(), 0
    while at + 12 <= len(data) and (end := at + 12 + int.from_bytes(data[at : at + 8], "little")) + 4 <= len(data):
        with suppress(DecodeError):
            event = Event.FromString(data[at + 12 : end])
            if any(not value.HasField("simple_value") for value in event.summary.value):
                yield event
        at = end + 4


class Board:
    """One run's file. Not every reader drops repeated steps, so the file that the run wrote before is replaced."""

    def __init__(self, folder: Path, run_id: str, iteration: int) -> None:
        self.path = folder / f"events.out.tfevents.{int(time.time())}.{run_id}"
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            kept = []
            for old in sorted(folder.glob(f"events.out.tfevents.*.{run_id}")):
                kept += [event for event in _texts_and_pictures(old) if event.step <= iteration]
                old.unlink()
        for event in (Event(wall_time=time.time(), file_version="brain.Event:2"), *kept):
            self._write(event)

    def add_scalars(self, split: str, values: Mapping[str, float | None], step: int) -> None:
        scalars = [Summary.Value(tag=f"{split}/{name}", simple_value=v) for name, v in values.items() if v is not None]
        self._add(scalars, step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        """TensorBoard reads Markdown, in which indented lines are shown as they are."""
        block = "".join(f"    {line}\n" for line in text.splitlines())
        tensor = TensorProto(dtype="DT_STRING", string_val=[block.encode()])
        about = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        self._add([Summary.Value(tag=tag, metadata=about, tensor=tensor)], step)

    def add_image(self, tag: str, png: bytes, step: int) -> None:
        width, height = struct.unpack(">II", png[16:24])
        image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png)
        self._add([Summary.Value(tag=tag, image=image)], step)

    def _add(self, values: list[Summary.Value], step: int) -> None:
        self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def _write(self, event: Event) -> None:
        with writing(self.path), self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
