"""The training loop: when to step, validate, pause and stop. All else comes in through callbacks."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from megalite.data.loader import Batch, Dataset, batch_ranges, count_items
from megalite.messages import notice, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.training.callbacks import Run
from megalite.training.signals import Stop
from megalite.training.trainer import Evaluation, PendingStep


class Loop:
    """Every rank runs this and takes each decision alike, since each rests on sums over all of them."""

    def __init__(self, run: Run, note_iteration: Callable[[int], None]) -> None:
        self.run = run
        self.note_iteration = note_iteration
        self.stop = Stop(run.settings.length.exit_duration_in_mins)

    def run_to_the_end(self) -> None:
        run = self.run
        with self.stop.catching_signals(), ExitStack() as stack:
            for callback in run.callbacks:
                stack.callback(callback.close)
                callback.on_start(run)
            if run.settings.output.visit_all:
                for split, dataset in run.datasets._asdict().items():
                    self._evaluate(split, dataset, report=False)
            else:
                if run.has_steps_left:
                    self._train()
                elif not run.settings.output.skip_train:
                    length = run.settings.length.train_iters
                    notice(f"the run is at iteration {run.state.iteration} of {length}: nothing is left to train.")
                self._finish()
            for callback in run.callbacks:
                callback.on_end(run)
        if run.stopping:
            self._say_why_it_stopped()

    def _train(self) -> None:
        run = self.run
        assert run.datasets.train is not None
        self._validate_if_due()  # a stop may have come in its way
        ranges = batch_ranges(run.settings.length, run.state.samples, run.epoch_size)
        batches = run.trainer.batches(run.datasets.train, ranges)
        while not run.stopping:
            self._step_until_a_pause(run.datasets.train, batches)
            if not run.has_steps_left:
                run.stopping = False
                return
            self._validate_if_due()
            if self._is_time_to_exit():
                run.stopping = True
            if not run.stopping:
                self._pause()

    def _step_until_a_pause(self, dataset: Dataset, batches: Iterator[Batch]) -> None:
        """Each step is started before the figures of the one before are read."""
        pending = self._start_step(dataset, batches)
        while not self._must_pause():
            following = self._start_step(dataset, batches)
            self._finish_step(pending)
            pending = following
        self._finish_step(pending)

    def _start_step(self, dataset: Dataset, batches: Iterator[Batch]) -> PendingStep:
        state = self.run.state
        pending = self.run.trainer.start_step(state.iteration + 1, dataset, batches, stop=self._wants_to_stop())
        state.iteration += 1
        state.samples = pending.batch.samples.stop
        self.note_iteration(state.iteration)
        return pending

    def _wants_to_stop(self) -> bool:
        return bool(self.stop.reason) or self.run.is_asked_to_stop

    def _finish_step(self, pending: PendingStep) -> None:
        run = self.run
        step = run.trainer.finish_step(pending)
        if step.totals["stop"]:
            run.stopping = True
        if step.fault:
            run.state.bad_steps += 1
        elif not step.update.skipped:
            run.state.bad_steps = 0
        for callback in run.callbacks:
            callback.on_step(run, step)

    def _must_pause(self) -> bool:
        run = self.run
        if run.stopping or not run.has_steps_left or self._is_time_to_exit() or self._is_validation_due():
            return True
        return any(callback.pauses_at(run, run.state.iteration) for callback in run.callbacks)

    def _pause(self) -> None:
        for callback in self.run.callbacks:
            callback.on_pause(self.run)

    def _is_time_to_exit(self) -> bool:
        interval = self.run.settings.length.exit_interval
        return bool(interval and self.run.state.iteration % interval == 0)

    def _is_validation_due(self) -> bool:
        run = self.run
        return run.state.iteration not in (0, run.state.validated) and run.is_due(run.settings.output.eval_interval)

    def _validate_if_due(self) -> None:
        run = self.run
        evaluation = self._validate() if self._is_validation_due() else None
        if evaluation:
            run.log(run.state.iteration, "valid", evaluation.metrics)
            if math.isfinite(evaluation.loss):
                run.trainer.optimizer.schedule.observe(run.settings.optimizer, evaluation.loss)

    def _validate(self) -> Evaluation | None:
        evaluation = self._evaluate("valid", self.run.datasets.valid)
        if evaluation:
            self.run.state.note_validation(evaluation.criterion if math.isfinite(evaluation.criterion) else None)
        return evaluation

    def _evaluate(self, split: str, dataset: Dataset | None, report: bool = True) -> Evaluation | None:
        run = self.run
        if run.stopping or dataset is None or not count_items(dataset) or run.settings.output.eval_iters == 0:
            return None
        evaluation = run.trainer.evaluate(split, dataset, stop=self._wants_to_stop)
        if evaluation is None:
            run.stopping = True
        elif report:
            for callback in run.callbacks:
                callback.on_evaluation(run, evaluation)
        return evaluation

    def _finish(self) -> None:
        """The last checkpoint records the last validation, and the test set is scored with the run's result."""
        run = self.run
        valid = self._validate()
        run.ending = True
        self._pause()
        test = self._evaluate("test", run.datasets.test)
        if test:
            run.log(run.weights_iteration or run.state.iteration, "test", test.metrics)
        if valid:
            run.log(run.state.iteration, "valid", valid.metrics)

    def _say_why_it_stopped(self) -> None:
        reasons = get_grid().world.gather_objects(self.stop.reason)
        reason = next(filter(None, reasons), "--exit-interval" if self._is_time_to_exit() else "a callback")
        self.run.stopped_by = reason
        output = self.run.settings.output
        hint = " The same command resumes the run." if output.save and not output.skip_train else ""
        print_rank_0(f"stopped at iteration {self.run.state.iteration} by {reason}.{hint}")
