"""`pretrain`: the one way in to the one training loop."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from megalite.checkpoint.hugging_face import why_not_exportable
from megalite.checkpoint.lock import FolderLock
from megalite.config import Config, parse_args, set_args
from megalite.data.loader import num_items, seed_generators
from megalite.data.samples import Samples
from megalite.keys import derive_key
from megalite.messages import UserError, notice
from megalite.mpu.grid import get_grid
from megalite.training import start
from megalite.training.failures import Watch
from megalite.training.hooks import Hooks
from megalite.training.job import connect, join_job
from megalite.training.loop import Loop
from megalite.training.scores import Sums
from megalite.training.timers import get_timers
from megalite.training.trainer import ForwardStep, Trainer

__all__ = ["Sums", "pretrain"]

_NOMINAL_EVAL_BATCHES = 10  # what a provider is asked for when evaluation takes each item once, however many


def pretrain(
    train_valid_test_dataset_provider: Callable[[list[int]], Sequence[Any]],
    model_provider: Callable[[], nn.Module],
    forward_step_func: ForwardStep,
    extra_args_provider: Callable[[Any], Any] | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    *,
    argv: Sequence[str] | None = None,
    hooks: Hooks | None = None,
) -> None:
    """Train, evaluate and save as the command line (or `argv`) says. docs/api.md describes the three functions.

    It returns when the run is complete. A run that stops early, to be resumed, exits with status 0; a failure, with 1.
    """
    with ExitStack() as cleanup, Watch(connect(), cleanup.close) as watch:
        config = parse_args(argv, extra_args_provider, args_defaults)
        set_args(config)
        get_timers().clear()
        dtype = join_job(config)
        lock = FolderLock(Path(config.save)) if config.save and get_grid().world.rank == 0 else None
        if lock:
            cleanup.callback(lock.release)
        checkpoint = start.choose_checkpoint(config, cleanup)

        seed_generators(derive_key(config.seed, "datasets"))
        datasets = _provide_datasets(train_valid_test_dataset_provider, config)
        trainer = Trainer(config, model_provider, forward_step_func, dtype, watch.beat)
        progress = start.restore(checkpoint, config, trainer, datasets[0])
        if trainer.stage and (why := why_not_exportable(trainer.stage.describe())):
            notice(f"this model cannot be exported: {why}.")
        complete = Loop(trainer, datasets, progress, lock, hooks or Hooks()).run(watch)
    if not complete:
        sys.exit(0)


def _provide_datasets(provider: Callable[[list[int]], Sequence[Any]], config: Config) -> Sequence[Any]:
    eval_iters = _NOMINAL_EVAL_BATCHES if config.eval_iters is None else config.eval_iters
    datasets = provider([iters * config.global_batch_size for iters in (config.train_iters, eval_iters, eval_iters)])
    if not isinstance(datasets, Sequence) or len(datasets) != 3:
        raise UserError("the dataset provider must return three datasets: train, valid and test. Any may be None.")
    train, valid, test = map(num_items, datasets)
    if config.skip_train and not config.attention_save and (not (valid or test) or config.eval_iters == 0):
        raise UserError("--skip-train has nothing to evaluate. Give --valid-data-path, and no --eval-iters 0.")
    if config.trains and not train:
        raise UserError("there is no training data. Give --train-data-path or a share in --split, or --skip-train.")
    if config.lr_decay_style == "plateau" and config.trains and (not valid or config.eval_iters == 0):
        raise UserError("--lr-decay-style plateau follows the validation loss. Give validation data, or another style.")
    if config.epochs:
        config.set_length(config.epochs * -(-train // config.global_batch_size))
    if "num_workers" in config.given and config.num_workers and train and not isinstance(datasets[0], Samples):
        notice("--num-workers has no effect on a dataset of your own, which is read in order, seeded for each sample.")
    return datasets
