"""The training loop: when to step, log, evaluate, save and stop."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from megalite.checkpoint.folder import checkpoint_path
from megalite.checkpoint.lock import FolderLock
from megalite.checkpoint.saver import Saver
from megalite.config import Config
from megalite.data.loader import Batch, batch_ranges, num_items
from megalite.messages import UserError, notice, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.training.failures import Watch
from megalite.training.monitor import Monitor
from megalite.training.signals import Stop
from megalite.training.start import Progress, recipe, saved_state
from megalite.training.timers import get_timers
from megalite.training.trainer import Trainer


class Loop:
    """Every rank runs this and takes each decision alike, since each rests on sums over all of them."""

    def __init__(
        self, config: Config, trainer: Trainer, datasets: Sequence[Any], progress: Progress, lock: FolderLock | None
    ) -> None:
        self.config, self.trainer, self.progress = config, trainer, progress
        self.train_data, self.valid_data, self.test_data = datasets
        self.stop, self.stopping = Stop(config.exit_duration_in_mins), False
        self.check_lock = lock.check if lock else lambda: None
        self.saver = None
        if config.save and not (config.skip_train or config.attention_save):
            self.saver = Saver(Path(config.save), config.keep_checkpoints, get_grid().background, self.check_lock)
        exists = bool(config.save) and checkpoint_path(Path(config.save or ""), config.iteration).exists()
        self.saved = config.iteration if get_grid().world.gather_objects(exists)[0] else None
        self.monitor = Monitor(config, trainer, datasets, recipe(config, self.train_data))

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
                    self._evaluate(dataset)
            else:
                if not config.skip_train:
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
        self._validate_if_due()  # a stop may have come in its way
        epoch = num_items(self.train_data) if config.epochs else None
        ranges = batch_ranges(self.progress.samples, config.global_batch_size, epoch)
        batches = self.trainer.batches(self.train_data, ranges)
        while not self.stopping:
            started = time.perf_counter()
            self._step(next(batches), started)
            if config.iteration == config.train_iters:
                return
            improved = self._validate_if_due()
            self.stopping |= bool(config.exit_interval and config.iteration % config.exit_interval == 0)
            if config.iteration % config.save_interval == 0 or (improved and config.keep_checkpoints):
                self._save()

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
        self.monitor.step(step, progress.window, time.perf_counter() - started, due)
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
        iteration = self.config.iteration
        due = iteration > 0 and iteration % self.config.eval_interval == 0 and self.progress.validated != iteration
        return due and self._validate()

    def _validate(self) -> bool:
        """True if the loss is the best so far."""
        if (scores := self._evaluate(self.valid_data)) is None:
            return False
        self.monitor.scores("valid", scores)
        progress, losses = self.progress, [value for name, value in scores.items() if "loss" in name]
        loss = sum(losses) if losses and math.isfinite(sum(losses)) else None
        progress.validated, progress.valid_loss = self.config.iteration, loss
        if loss is None or (progress.best_valid_loss is not None and loss >= progress.best_valid_loss):
            return False
        progress.best_valid_loss = loss
        return True

    def _evaluate(self, dataset: Any) -> dict[str, float] | None:
        if self.stopping or not num_items(dataset) or (self.config.eval_iters == 0 and not self.config.attention_save):
            return None
        scores = self.trainer.evaluate(dataset, lambda: bool(self.stop.reason))
        self.stopping = scores is None
        return scores

    def _save(self) -> None:
        if self.saver and self.saved != self.config.iteration:
            state = saved_state(self.config, self.trainer, self.train_data, self.progress)
            self.monitor.sync()
            self.saver.save(self.trainer.optimizer.tensors(), state)
            self.saved = self.config.iteration

    def _finish(self) -> None:
        if (scores := self._evaluate(self.test_data)) is not None:
            self.monitor.scores("test", scores)
        self._validate()
        self._save()
        if self.saver:
            self.saver.wait()
            print_rank_0(f"saved {checkpoint_path(self.saver.run, self.config.iteration)}")
        if self.stopping:
            reason = next(filter(None, get_grid().world.gather_objects(self.stop.reason)), "--exit-interval")
            hint = " The same command resumes the run." if self.saver else ""
            print_rank_0(f"stopped at iteration {self.config.iteration} by {reason}.{hint}")
