"""A live, coloured display on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Mapping
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from megalite.config import Config

_FORMATS = {
    "learning rate": ".2e",
    "tokens per second": ",.0f",
    "MFU": ".1%",
    "loss scale": "g",
    "skipped steps": "g",
    "epoch": "g",
}


def _show(name: str, value: float) -> str:
    return format(value, _FORMATS.get(name, ".4f"))


def _line(head: str, values: Mapping[str, float]) -> str:
    return " | ".join([head, *(f"{name} {_show(name, value)}" for name, value in values.items())])


class Display:
    def __init__(self, config: Config) -> None:
        self.config, self.console = config, Console(highlight=False)
        self.latest: tuple[Mapping[str, float], str, str] = {}, "", ""
        self.live: Live | None = None
        self.on_terminal = sys.stdout.isatty() and not self.console.is_dumb_terminal

    def step(self, values: Mapping[str, float], place: str, seconds_left: float, line_is_due: bool) -> None:
        head = f"iteration {self.config.iteration}/{self.config.train_iters}{place}"
        self.latest = values, f"{timedelta(seconds=round(seconds_left))} left", head
        if not self.on_terminal:
            if line_is_due:
                print(f"{_line(head, values)} | {self.latest[1]}", flush=True)
        elif self.live is None:
            self.live = Live(console=self.console, get_renderable=self._render, redirect_stderr=sys.stderr.isatty())
            self.live.start()

    def scores(self, split: str, values: Mapping[str, float]) -> None:
        self.say(_line(f"{split} at iteration {self.config.iteration}", values))

    def say(self, text: str) -> None:
        if self.on_terminal:
            self.console.print(Text(text, "green"))
        else:
            print(text, flush=True)

    def _render(self) -> Group:
        (values, left, head), done, total = self.latest, self.config.iteration, self.config.train_iters
        bar = Table.grid(padding=(0, 1))
        bar.add_row(Text(head, "bold"), ProgressBar(total, done, 25), Text(left, "yellow"))
        cells = [Text.assemble((name, "dim"), " ", (_show(name, value), "bold cyan")) for name, value in values.items()]
        figures = Table.grid(padding=(0, 3))
        for start in range(0, len(cells), 3):
            figures.add_row(*cells[start : start + 3])
        return Group(bar, figures)

    def close(self) -> None:
        if self.live:
            self.live.stop()
