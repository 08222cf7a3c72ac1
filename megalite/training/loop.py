"""The training loop: when to step, log, evaluate, save and stop."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

from megalite.checkpoint.folder import checkpoint_path
from megalite.checkpoint.lock import FolderLock
from megalite.checkpoint.saver import Saver
from megalite.checkpoint.tensors import TensorReader
from megalite.data.loader import Batch, batch_ranges, num_items
from megalite.data.samples import Samples
from megalite.files import write_file
from megalite.messages import UserError, notice, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.training.failures import Watch
from megalite.training.hooks import Hooks
from megalite.training.monitor import Monitor
from megalite.training.profile import make_profiler
from megalite.training.signals import Stop
from megalite.training.start import Progress, recipe, saved_state
from megalite.training.timers import get_timers
from megalite.training.trainer import Trainer


class Loop:
    """Every rank runs this and takes each decision alike, since each rests on sums over all of them."""

    def __init__(
        self, trainer: Trainer, datasets: Sequence[Any], progress: Progress, lock: FolderLock | None, hooks: Hooks
    ) -> None:
        self.config, self.trainer, self.progress, self.hooks = (config := trainer.config), trainer, progress, hooks
        self.train_data, self.valid_data, self.test_data = datasets
        self.stop, self.stopping = Stop(config.exit_duration_in_mins), False
        self.check_lock = lock.check if lock else lambda: None
        self.saver = None
        if config.save and config.trains:
            self.saver = Saver(Path(config.save), config.keep_checkpoints, get_grid().background, self.check_lock)
        self.saved = config.iteration if self._is_saved(config.iteration) else None
        self.monitor = Monitor(config, trainer, datasets, recipe(config, self.train_data))
        hooks.start(trainer, self.monitor, self.valid_data)

    def _is_saved(self, iteration: int) -> bool:
        run = self.config.save
        return get_grid().world.gather_objects(bool(run and checkpoint_path(Path(run), iteration).exists()))[0]

    def run(self, watch: Watch) -> bool:
        """True if the run is complete, False if it stopped early."""
        config = self.config
        with self.stop.catching_signals(), closing(self.monitor), ExitStack() as stack:
            if self.saver and config.world_size == 1:
                stack.callback(self.saver.wait)  # whatever goes wrong, a save that is under way can still finish
            watch.beat()
            watch.timeout = 60 * config.distributed_timeout_minutes
            if config.attention_save:
                for dataset in (self.train_data, self.valid_data, self.test_data):
                    self._evaluate("attention", dataset)
            else:
                if config.trains:
                    self._train()
                self._finish()
        if get_timers():
            print_rank_0(f"timers: {get_timers()}")
        return not self.stopping

    def _train(self) -> None:
        config = self.config
        if not config.save:
            notice("no --save folder, so nothing of this run is kept.")
        if config.iteration >= config.train_iters:
            notice(f"the run is at iteration {config.iteration} of {config.train_iters}: nothing is left to train.")
            return
        self._mark_finished(False)
        self._validate_if_due()  # a stop may have come in its way
        epoch = num_items(self.train_data) if config.epochs else None
        ranges = batch_ranges(self.progress.samples, config.global_batch_size, epoch)
        batches = self.trainer.batches(self.train_data, ranges)
        with make_profiler(config) if config.profile else nullcontext() as profiler:
            while not self.stopping:
                started = time.perf_counter()
                with self.trainer.timed("data"):
                    batch = next(batches)
                self._step(batch, started)
                self.hooks.after_step()
                if profiler:
                    profiler.step()
                if config.iteration == config.train_iters:
                    return
                worth_keeping = self._validate_if_due() and (config.keep_checkpoints or self.hooks.keeps_best)
                self.stopping |= bool(config.exit_interval and config.iteration % config.exit_interval == 0)
                if self._is_due(config.save_interval) or worth_keeping:
                    self._save()

    def _mark_finished(self, finished: bool) -> None:
        """For a scheduler's script, which must not requeue a run that is complete."""
        if self.saver and get_grid().world.rank == 0:
            mark = self.saver.run / "finished.txt"
            write_file(mark, f"{self.config.iteration}\n") if finished else mark.unlink(missing_ok=True)

    def _is_due(self, interval: int) -> bool:
        """At each multiple of `interval`, and under --epochs at the end of each."""
        return any(every and self.config.iteration % every == 0 for every in (interval, self.monitor.epoch_length))

    def _step(self, batch: Batch, started: float) -> None:
        config, progress = self.config, self.progress
        step = self.trainer.step(self.train_data, batch, stop=bool(self.stop.reason))
        config.iteration, progress.samples = config.iteration + 1, batch.samples.stop
        self.stopping = bool(step.totals["stop"])
        progress.faults = progress.faults + 1 if step.fault else progress.faults * step.skipped
        if self.saver:
            self.saver.check()
        due = config.iteration % config.log_interval == 0 or config.iteration == config.train_iters
        if due:
            self.check_lock()
        self.monitor.step(step, progress, time.perf_counter() - started, due)
        if progress.faults >= config.max_skipped_steps:
            if self.saver:
                self.saver.wait()
            get_grid().world.gather_objects(None)  # no rank ends the job while another is still saving
            kept = f" The checkpoint of iteration {self.saved} is intact." if self.saved is not None else ""
            raise UserError(
                f"{progress.faults} steps in a row were not finite, the last at iteration {config.iteration}: "
                f"{step.fault}.{kept} Check those samples, or lower --lr."
            )

    def _validate_if_due(self) -> bool:
        """True if that gave the best result so far."""
        config = self.config
        if config.iteration in (0, self.progress.validated) or not self._is_due(config.eval_interval):
            return False
        if (scores := self._validate()) is not None:
            self.monitor.scores("valid", scores)
            if math.isfinite(loss := self._loss(scores)):
                self.trainer.optimizer.schedule.observe(config, loss)
        return self.progress.best == config.iteration

    def _loss(self, scores: dict[str, float]) -> float:
        packed = isinstance(self.valid_data, Samples) and self.valid_data.packed
        names = self.valid_data.losses if packed else [name for name in scores if "loss" in name]
        return sum(scores[name] for name in names) if names else math.nan

    def _validate(self) -> dict[str, float] | None:
        if (scores := self._evaluate("valid", self.valid_data)) is None:
            return None
        progress, criterion = self.progress, self.hooks.criterion(scores, self._loss(scores))
        progress.validated, progress.criterion = self.config.iteration, criterion if math.isfinite(criterion) else None
        if math.isfinite(criterion) and (progress.best_criterion is None or criterion < progress.best_criterion):
            progress.best, progress.best_criterion = self.config.iteration, criterion
        return scores

    def _evaluate(self, split: str, dataset: Any) -> dict[str, float] | None:
        if self.stopping or not num_items(dataset) or self.config.eval_iters == 0:
            return None
        evaluation = self.trainer.evaluate(dataset, lambda: bool(self.stop.reason))
        self.stopping = evaluation is None
        return evaluation.scores | self.hooks.judge(split, dataset, evaluation) if evaluation else None

    def _save(self) -> None:
        if self.saver and self.saved != self.config.iteration:
            state = saved_state(self.config, self.trainer, self.train_data, self.progress)
            self.monitor.sync()
            self.saver.save(self.trainer.optimizer.tensors(), state)
            self.saved = self.config.iteration

    def _finish(self) -> None:
        valid, best = self._validate(), self.config.iteration
        self._save()
        if self.saver:
            self.saver.wait()
            print_rank_0(f"saved {checkpoint_path(self.saver.run, self.config.iteration)}")
            if self.hooks.keeps_best and not self.stopping and self._is_saved(wanted := self.progress.best or best):
                best, weights = wanted, list(self.trainer.optimizer.tensors(weights_only=True))
                TensorReader(checkpoint_path(self.saver.run, best)).read_into(weights)
                self.trainer.optimizer.publish()
        if (scores := self._evaluate("test", self.test_data)) is not None:
            self.monitor.scores("test", scores)
        if valid is not None:
            self.monitor.scores("valid", valid)
        if not self.stopping:
            self.hooks.at_end(best)
            self._mark_finished(True)
        else:
            reason = next(filter(None, get_grid().world.gather_objects(self.stop.reason)), "--exit-interval")
            hint = " The same command resumes the run." if self.saver else ""
            print_rank_0(f"stopped at iteration {self.config.iteration} by {reason}.{hint}")
