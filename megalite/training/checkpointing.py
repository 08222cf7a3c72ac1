"""The callback that saves checkpoints, and that stops a run whose steps are no longer finite."""

from pathlib import Path

from megalite.checkpoint.folder import checkpoint_path, require_best
from megalite.checkpoint.lock import FolderLock
from megalite.checkpoint.saver import Saver
from megalite.checkpoint.state import SavedState
from megalite.checkpoint.tensors import TensorReader
from megalite.files import write_file
from megalite.messages import UserError, notice, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.specs import find_spec
from megalite.training.callbacks import Callback, Run
from megalite.training.start import describe_recipe
from megalite.training.state import TrainState
from megalite.training.trainer import Step, Trainer

_FINISHED = "finished.txt"  # for a scheduler's script, which must not requeue a run that is complete


def describe_state(trainer: Trainer, state: TrainState, recipe: dict[str, object]) -> SavedState:
    """All of a checkpoint but its tensors."""
    settings = trainer.settings
    tokenizer = settings.tokenizer or (trainer.stage.settings.tokenizer if trainer.stage else None)
    return {
        "iteration": state.iteration,
        "criterion": state.criterion if state.validated == state.iteration else None,
        "model": trainer.stage.describe() if trainer.stage else {"kind": None, "flags": {}, "task": {}},
        "optimizer": trainer.optimizer.state(),
        "progress": state.as_progress(),
        "recipe": recipe,
        "layout": settings.describe_layout(),
        "tokenizer": tokenizer.describe() if tokenizer else settings.saved_tokenizer,
    }


class Checkpointer(Callback):
    def __init__(self, lock: FolderLock | None) -> None:
        self.lock = lock
        self.saver: Saver | None = None
        self.saved: int | None = None  # the iteration of the newest checkpoint
        self.under_way: Path | None = None

    def on_start(self, run: Run) -> None:
        output = run.settings.output
        spec = find_spec(run.trainer.stage.kind if run.trainer.stage else None)
        self.result_is_best = bool(spec and spec.best_by)
        if output.skip_train:
            return
        if run.folder is None:
            notice("no --save folder, so nothing of this run is kept.")
            return
        check_lock = self.lock.check if self.lock else lambda: None
        self.saver = Saver(run.folder, output.keep_checkpoints, get_grid().background, check_lock)
        self.saver.spared = run.settings.optimizer.last_stable_step
        if self._exists(run.state.iteration):
            self.saved = run.state.iteration
        if run.is_main and run.has_steps_left:
            (run.folder / _FINISHED).unlink(missing_ok=True)

    def on_step(self, run: Run, step: Step) -> None:
        if self.saver:
            self.saver.check()
        if step.fault:
            print_rank_0(f"iteration {step.iteration} skipped: {step.fault}")
        if run.state.bad_steps >= run.settings.optimizer.max_skipped_steps:
            self._finish_saving(run)
            kept = f" The checkpoint of iteration {self.saved} is intact." if self.saved is not None else ""
            raise UserError(
                f"{run.state.bad_steps} steps in a row were not finite, the last at iteration {step.iteration}: "
                f"{step.fault}.{kept} Check those samples, or lower --lr."
            )

    def pauses_at(self, run: Run, iteration: int) -> bool:
        if self.saver is None:
            return False
        return run.is_due(run.settings.output.save_interval) or iteration == self.saver.spared

    def on_pause(self, run: Run) -> None:
        if self.saver is None:
            return
        state = run.state
        keeps_best = self.result_is_best or run.settings.output.keep_checkpoints
        is_wanted = run.ending or self.pauses_at(run, state.iteration) or (keeps_best and state.best == state.iteration)
        if is_wanted and self.saved != state.iteration:
            self._finish_saving(run)
            saved_state = describe_state(run.trainer, state, describe_recipe(run.settings, run.datasets.train))
            self.saver.save(run.trainer.optimizer.tensors(), saved_state)
            self.saved = state.iteration
            self.under_way = checkpoint_path(self.saver.run, state.iteration)
        if run.ending:
            self._finish_saving(run)
            print_rank_0(f"saved {checkpoint_path(self.saver.run, state.iteration)}")
            if self.result_is_best and not run.stopping and state.best not in (None, state.iteration):
                self._load_best(run)

    def on_end(self, run: Run) -> None:
        if self.saver and run.is_main and not run.stopping:
            write_file(self.saver.run / _FINISHED, f"{run.state.iteration}\n")

    def close(self) -> None:
        if self.saver and get_grid().world.size == 1:
            self.saver.wait()  # whatever went wrong, a save that is under way can still finish

    def _exists(self, iteration: int) -> bool:
        assert self.saver
        return get_grid().world.broadcast_object(checkpoint_path(self.saver.run, iteration).exists())

    def _finish_saving(self, run: Run) -> None:
        if self.saver is None or self.under_way is None:
            return
        self.saver.wait()
        get_grid().world.barrier()  # rank 0 is the last to finish
        path = self.under_way
        self.under_way = None
        for callback in run.callbacks:
            callback.on_save(run, path)

    def _load_best(self, run: Run) -> None:
        assert self.saver and run.state.best is not None
        best = require_best(self.saver.run, run.state.best, get_grid().world)
        optimizer = run.trainer.optimizer
        TensorReader(best.path).read_into(list(optimizer.tensors(weights_only=True)))
        optimizer.publish()
        run.weights_iteration = run.state.best
