"""The callback that turns steps into lines of metrics: one for each --log-interval, and one for each epoch."""

from collections import defaultdict

from megalite.kernels.device import peak_flops
from megalite.mpu.grid import get_grid
from megalite.training.callbacks import Callback, Run
from megalite.training.scores import means
from megalite.training.trainer import Step


class Meter(Callback):
    """It keeps its totals in the `TrainState`, so that a resumed run's lines are the unbroken run's."""

    def __init__(self) -> None:
        # Steps, seconds, tokens and FLOPs since the last line, in this process.
        self.speed = defaultdict[str, float](float)
        self.metrics: dict[str, float] = {}  # of the steps since the last line, up to the newest
        self.epoch_means: dict[str, float] = {}
        self.step_seconds = 0.0

    def on_start(self, run: Run) -> None:
        own_peak = peak_flops(get_grid().device, run.trainer.optimizer.dtype) if run.has_steps_left else 0.0
        self.peak = sum(get_grid().world.gather_objects(own_peak))

    def on_step(self, run: Run, step: Step) -> None:
        state = run.state
        _add_step(state.window, step)
        if run.epoch_size:
            _add_step(state.epoch, step)
        self.speed["steps"] += 1
        self.speed["seconds"] += step.seconds
        self.speed["tokens"] += step.totals["tokens"]
        self.speed["flops"] += step.totals["flops"]
        self.step_seconds = self.speed["seconds"] / self.speed["steps"]
        self.metrics = self._summarize(state.window, step)
        self.epoch_means = means(state.epoch)

        if step.iteration % run.settings.output.log_interval == 0 or step.iteration == run.settings.length.train_iters:
            run.log(step.iteration, "train", self.metrics)
            state.window.clear()
            self.speed.clear()
        if run.epoch_size and step.samples.stop % run.epoch_size == 0:
            run.log(step.iteration, "epoch", {"epoch": step.samples.stop // run.epoch_size, **self.epoch_means})
            state.epoch.clear()

    def _summarize(self, window: dict[str, float], step: Step) -> dict[str, float]:
        metrics = means(window) | {"learning rate": step.update.lr}
        if step.update.loss_scale is not None:
            metrics["loss scale"] = step.update.loss_scale
        if "skipped steps" in window:
            metrics["skipped steps"] = window["skipped steps"]
        if self.speed["tokens"]:
            metrics["tokens per second"] = self.speed["tokens"] / self.speed["seconds"]
        if self.speed["flops"]:
            metrics["MFU"] = self.speed["flops"] / self.speed["seconds"] / self.peak
        return metrics


def _add_step(totals: dict[str, float], step: Step) -> None:
    added = {} if step.fault else {key: total for key, total in step.totals.items() if "/" in key}
    if step.update.skipped:
        added["skipped steps"] = 1
    else:
        added |= {"sum/grad norm": step.update.grad_norm, "count/grad norm": 1}
    for key, value in added.items():
        totals[key] = totals.get(key, 0) + value
