"""The callback that shows a run: live and in colour on a terminal, and as plain lines anywhere else."""

import math
import sys
from collections.abc import Mapping
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from megalite.data.loader import count_items
from megalite.messages import count, print_rank_0
from megalite.metrics import Line, format_metric, metrics_in
from megalite.mpu.grid import get_grid
from megalite.training.callbacks import Callback, Run
from megalite.training.meter import Meter
from megalite.training.timers import get_timers
from megalite.training.trainer import Step

_FIGURES_A_ROW = 3


class Display(Callback):
    """It must come before the `Meter` among the callbacks, so that it knows a step before that step's line comes."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.console = Console(highlight=False)
        self.on_terminal = sys.stdout.isatty() and not self.console.is_dumb_terminal
        self.live: Live | None = None

    def on_start(self, run: Run) -> None:
        self.run = run
        optimizer = run.trainer.optimizer
        world = get_grid().world
        own_weights = sum(one.tensor.numel() for one in optimizer.tensors(weights_only=True) if one.primary)
        weights = sum(world.gather_objects(own_weights))
        state_bytes = max(world.gather_objects(optimizer.state_bytes))
        settings = run.settings
        layout = ", ".join(f"{name} {size}" for name, size in settings.describe_layout().items())
        train, valid, test = map(count_items, run.datasets)
        print_rank_0(
            f"model: {count(weights, 'parameter')}; optimizer state {state_bytes / 2**20:,.1f} MiB a rank\n"
            f"layout: {layout}, global batch {settings.length.global_batch_size}; {settings.layout.device}, "
            f"{str(optimizer.dtype).removeprefix('torch.')}, {'compiled' if settings.speed.compile else 'eager'}\n"
            f"data: {train:,} training, {valid:,} validation and {test:,} test items"
        )

    def on_step(self, run: Run, step: Step) -> None:
        self.step = step
        if run.is_main and self.on_terminal and self.live is None:
            self.live = Live(console=self.console, get_renderable=self._render, redirect_stderr=sys.stderr.isatty())
            self.live.start()

    def on_line(self, run: Run, line: Line) -> None:
        if line["split"] != "train":
            self.on_text(run, "", _join(f"{line['split']} at iteration {line['iteration']}", metrics_in(line)))
        elif not self.on_terminal:
            print_rank_0(f"{_join(self._describe_place(), self._current_metrics())} | {self._describe_time_left()}")

    def on_text(self, run: Run, tag: str, text: str) -> None:
        if run.is_main and self.on_terminal:
            self.console.print(Text(text, "green"))
        else:
            print_rank_0(text)

    def on_end(self, run: Run) -> None:
        if get_timers():
            print_rank_0(f"timers: {get_timers()}")

    def close(self) -> None:
        if self.live:
            self.live.stop()

    def _current_metrics(self) -> dict[str, float]:
        first_mean = list(self.meter.epoch_means.items())[:1]
        return self.meter.metrics | {f"epoch's mean {name}": value for name, value in first_mean}

    def _describe_place(self) -> str:
        length = self.run.settings.length
        place = f"iteration {self.step.iteration}/{length.train_iters}"
        if self.run.epoch_size:
            epoch, done = divmod(self.step.samples.start, self.run.epoch_size)
            batches = math.ceil(self.run.epoch_size / length.global_batch_size)
            place += f", epoch {epoch + 1}, batch {done // length.global_batch_size + 1}/{batches}"
        return place

    def _describe_time_left(self) -> str:
        steps = self.run.settings.length.train_iters - self.step.iteration
        return f"{timedelta(seconds=round(steps * self.meter.step_seconds))} left"

    def _render(self) -> Group:
        progress = ProgressBar(self.run.settings.length.train_iters, self.step.iteration, width=25)
        bar = Table.grid(padding=(0, 1))
        bar.add_row(Text(self._describe_place(), "bold"), progress, Text(self._describe_time_left(), "yellow"))
        cells = [
            Text.assemble((name, "dim"), " ", (format_metric(name, value), "bold cyan"))
            for name, value in self._current_metrics().items()
        ]
        figures = Table.grid(padding=(0, 3))
        for start in range(0, len(cells), _FIGURES_A_ROW):
            figures.add_row(*cells[start : start + _FIGURES_A_ROW])
        return Group(bar, figures)


def _join(head: str, metrics: Mapping[str, float | None]) -> str:
    return " | ".join([head, *(f"{name} {format_metric(name, value)}" for name, value in metrics.items())])
