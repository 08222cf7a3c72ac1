"""The callback that logs to TensorBoard. The main rank has it."""

import textwrap
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.tensorboard import SummaryWriter

from megalite.files import writing
from megalite.metrics import Line, metrics_in
from megalite.plots import decode_png
from megalite.training.callbacks import Callback, Run
from megalite.training.records import Records

_FLUSH_SECONDS = 10


class TensorBoard(Callback):
    """Not every reader drops repeated steps, so a start replaces the file that the run wrote before."""

    def __init__(self, folder: Path, records: Records) -> None:
        self.folder = folder
        self.records = records
        self.writer: SummaryWriter | None = None

    def on_start(self, run: Run) -> None:
        suffix = f".{self.records.run_id}"
        with writing(self.folder):
            kept = []  # texts and pictures. The scalars come again from the records.
            for old in sorted(self.folder.glob(f"events.out.tfevents.*{suffix}")):
                for event in LegacyEventFileLoader(str(old)).Load():
                    is_scalar = all(value.HasField("simple_value") for value in event.summary.value)
                    if event.step <= run.state.iteration and not is_scalar:
                        kept.append(event)
                old.unlink()
            self.writer = SummaryWriter(str(self.folder), flush_secs=_FLUSH_SECONDS, filename_suffix=suffix)
            for event in kept:
                self.writer._get_file_writer().add_event(event, walltime=event.wall_time)
        for line in self.records.lines:
            self._add_scalars(line)

    def on_line(self, run: Run, line: Line) -> None:
        if self.records.is_new(line):
            self._add_scalars(line)

    def on_text(self, run: Run, tag: str, text: str) -> None:
        assert self.writer
        with writing(self.folder):
            # TensorBoard reads Markdown, in which indented lines are shown as they are.
            self.writer.add_text(tag, textwrap.indent(text, "    "), run.state.iteration)

    def on_picture(self, run: Run, tag: str, png: bytes) -> None:
        assert self.writer
        with writing(self.folder):
            self.writer.add_image(tag, decode_png(png), run.state.iteration, dataformats="HWC")

    def on_pause(self, run: Run) -> None:
        assert self.writer
        with writing(self.folder):
            self.writer.flush()

    def close(self) -> None:
        if self.writer:
            with writing(self.folder):
                self.writer.close()

    def _add_scalars(self, line: Line) -> None:
        assert self.writer
        with writing(self.folder):
            for name, value in metrics_in(line).items():
                if value is not None:
                    self.writer.add_scalar(f"{line['split']}/{name}", value, line["iteration"])
