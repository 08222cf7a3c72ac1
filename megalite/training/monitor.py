"""From steps to lines of metrics. Every rank keeps the totals; rank 0 shows and writes them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from megalite.config import Config
from megalite.data.loader import num_items
from megalite.kernels.device import peak_flops
from megalite.messages import count, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.training.display import Display
from megalite.training.history import History
from megalite.training.scores import means
from megalite.training.start import Progress
from megalite.training.trainer import Step, Trainer


class Monitor:
    def __init__(self, config: Config, trainer: Trainer, datasets: Sequence[Any], recipe: dict[str, Any]) -> None:
        grid, optimizer = get_grid(), trainer.optimizer
        self.config, self.loss_scale = config, optimizer.loss_scale
        weights = sum(one.tensor.numel() for one in optimizer.tensors(weights_only=True) if one.primary)
        state_bytes = max(grid.world.gather_objects(optimizer.state_bytes))  # and all ranks now measure at once
        sums = trainer.sum({"weights": weights, "peak": peak_flops(grid.device, trainer.dtype)})
        self.epoch_length = -(-num_items(datasets[0]) // config.global_batch_size) if config.epochs else 0  # in steps
        self.peak = sums["peak"]
        self.speed = dict.fromkeys(("steps", "seconds", "tokens", "flops"), 0.0)  # since the last line, in this process
        print_rank_0(
            f"model: {count(int(sums['weights']), 'parameter')}; "
            f"optimizer state {state_bytes / 2**20:,.1f} MiB a rank\n"
            f"layout: {', '.join(f'{name} {size}' for name, size in config.layout.items())}, global batch "
            f"{config.global_batch_size}; {config.device}, {str(trainer.dtype).removeprefix('torch.')}, "
            f"{'compiled' if config.compile else 'eager'}\n"
            "data: {:,} training, {:,} validation and {:,} test items".format(*map(num_items, datasets))
        )
        self.history = History(config, recipe) if grid.world.rank == 0 else None
        self.display = Display(config) if grid.world.rank == 0 else None

    def step(self, step: Step, progress: Progress, seconds: float, line_is_due: bool) -> None:
        """Add a step to the totals that checkpoints keep, so that a resumed run's lines are the unbroken run's."""
        window, epoch = progress.window, progress.epoch
        added = {} if step.fault else {key: total for key, total in step.totals.items() if "/" in key}
        added |= {"skipped steps": 1} if step.skipped else {"sum/grad norm": step.grad_norm, "count/grad norm": 1}
        for key, value in added.items():
            for totals in (window, epoch) if self.epoch_length else (window,):
                totals[key] = totals.get(key, 0) + value
        for key, value in (step.totals | {"steps": 1, "seconds": seconds}).items():
            if key in self.speed:
                self.speed[key] += value

        line = means(window) | {"learning rate": step.lr}
        line |= {"loss scale": self.loss_scale.value} if self.loss_scale.window else {}
        line |= {"skipped steps": window["skipped steps"]} if "skipped steps" in window else {}
        steps, seconds, tokens, flops = self.speed.values()
        line |= {"tokens per second": tokens / seconds} if tokens else {}
        line |= {"MFU": flops / seconds / self.peak} if flops else {}
        if step.fault:
            print_rank_0(f"iteration {self.config.iteration} skipped: {step.fault}")
        number, batch = divmod(self.config.iteration - 1, self.epoch_length or 1)
        if self.display:
            place = f", epoch {number + 1}, batch {batch + 1}/{self.epoch_length}" if self.epoch_length else ""
            mean = {f"epoch's mean {name}": value for name, value in list(means(epoch).items())[:1]}
            left = (self.config.train_iters - self.config.iteration) * seconds / steps
            self.display.step(line | mean, place, left, line_is_due)
        if line_is_due:
            self._write("train", line)
            window.clear()
            self.speed = dict.fromkeys(self.speed, 0.0)
        if batch + 1 == self.epoch_length:
            self.scores("epoch", {"epoch": number + 1} | means(epoch))
            epoch.clear()

    def text(self, tag: str, text: str) -> None:
        if self.display:
            self.display.say(text)
        if self.history and self.history.board:
            self.history.board.add_text(tag, text, self.config.iteration)

    def picture(self, tag: str, draw: Callable[[], bytes]) -> None:
        if self.history and self.history.board:
            self.history.board.add_image(tag, draw(), self.config.iteration)

    def scores(self, split: str, scores: dict[str, float]) -> None:
        if self.display:
            self.display.scores(split, scores)
        self._write(split, scores)

    def _write(self, split: str, values: dict[str, float]) -> None:
        if self.history:
            finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
            self.history.append({"iteration": self.config.iteration, "split": split, **finite})

    def sync(self) -> None:
        if self.history:
            self.history.sync()

    def close(self) -> None:
        if self.display:
            self.display.close()
