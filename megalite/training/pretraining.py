"""`pretrain`: from a script's three functions and its command line to a finished run.

This is where the shell for scripts meets the frozen settings. The three functions see `get_args()`, and may assign to
it. What is beneath gets a frozen copy.
"""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from megalite.checkpoint.lock import FolderLock
from megalite.config.args import Config, set_args
from megalite.config.command_line import AddFlags, parse_command_line
from megalite.config.flags import fields_of, flag_name
from megalite.config.groups import LengthSettings
from megalite.config.settings import Settings
from megalite.data.loader import count_items, seed_generators
from megalite.data.samples import Samples
from megalite.data.splits import Splits
from megalite.keys import derive_key
from megalite.messages import UserError, forget_notices, notice, print_error
from megalite.metrics import Line, metrics_in, read_history
from megalite.mpu.grid import get_grid
from megalite.nn.stage import Stage
from megalite.nn.token_stage import TokenStage
from megalite.specs import ModelSpec, Values, all_specs, find_spec, list_siblings
from megalite.training.callbacks import Callback, Run
from megalite.training.checkpointing import Checkpointer
from megalite.training.conventions import adapt_forward_step, adapt_model_provider
from megalite.training.display import Display
from megalite.training.failures import Watch, explain
from megalite.training.job import connect, join_job
from megalite.training.loop import Loop
from megalite.training.meter import Meter
from megalite.training.profile import Profiler
from megalite.training.records import Records
from megalite.training.start import choose_start, restore
from megalite.training.state import TrainState
from megalite.training.tensorboard import TensorBoard
from megalite.training.timers import get_timers
from megalite.training.trackers import make_trackers
from megalite.training.trainer import ForwardStep, Trainer, build_chunks

DatasetProvider = Callable[[list[int]], Sequence[Any]]

_NOMINAL_EVAL_BATCHES = 10  # what a provider is asked for when evaluation takes each item once, however many


class Script(NamedTuple):
    provide_datasets: DatasetProvider
    provide_model: Callable[[], nn.Module]
    forward_step: ForwardStep

    @classmethod
    def of(cls, module: ModuleType) -> "Script":
        return cls(module.train_valid_test_datasets_provider, module.model_provider, module.forward_step)


@dataclass(frozen=True)
class Result:
    folder: Path | None  # where the run's records are
    iteration: int
    metrics: dict[str, float | None]  # the last value of each, under names such as "valid/lm loss"
    history: list[Line]  # as `read_history` gives it
    complete: bool  # False if the run stopped early, to be resumed
    stopped_by: str | None = None  # then the signal or the flag that stopped it


def pretrain(
    train_valid_test_dataset_provider: DatasetProvider,
    model_provider: Callable[..., nn.Module],
    forward_step_func: Callable[..., object],
    extra_args_provider: AddFlags | None = None,
    args_defaults: Values | None = None,
    *,
    argv: Sequence[str] | None = None,
    hooks: Callback | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Train, evaluate and save as the command line (or `argv`) says. docs/api.md describes the three functions.

    It returns when the run is complete. A run that stops early, to be resumed, exits with status 0; a failure, with 1.
    """
    functions = adapt_model_provider(model_provider), adapt_forward_step(forward_step_func)
    script = Script(train_valid_test_dataset_provider, *functions)
    callbacks = [hooks, *callbacks] if hooks else callbacks
    try:
        result = run_script(script, lambda: parse_command_line(argv, extra_args_provider, args_defaults), callbacks)
    except BaseException as error:
        message = explain(error)
        if message is None:
            raise
        print_error(message)
        sys.exit(1)
    if not result.complete:
        sys.exit(0)
    return result


def run_script(script: Script, make_settings: Callable[[], Settings], callbacks: Sequence[Callback]) -> Result:
    """In a job of one process, an error is raised. In a larger one, it ends every rank with one message."""
    forget_notices()
    get_timers().clear()
    with ExitStack() as cleanup, Watch(connect(), cleanup.close) as watch:
        settings = join_job(make_settings())
        lock = _lock_folder(settings, cleanup)
        start = choose_start(settings, cleanup)
        state = start.make_state()
        args = Config.of(start.settings)
        args.iteration = state.iteration
        set_args(args)

        datasets = _provide_datasets(script.provide_datasets, args, state)
        chunks = build_chunks(script.provide_model, args.freeze())
        trainer = Trainer(args.freeze(), chunks, script.forward_step)
        cleanup.callback(trainer.optimizer.gradients.close)
        _check_choice(trainer.settings, trainer.stage)
        restore(start, trainer, datasets.train)
        _note_limits(trainer.settings, trainer.stage)

        folder = _choose_results_folder(trainer.settings)
        run = Run(trainer, start.settings, datasets, state, folder, is_main=get_grid().world.rank == 0)
        run.callbacks = _gather_callbacks(run, callbacks, lock)
        trainer.forward_wrappers = [callback.around_forward for callback in run.callbacks]
        trainer.note_progress = watch.note_progress
        args.follow(lambda: setattr(trainer, "settings", args.freeze()))
        cleanup.callback(args.follow, None)
        watch.start_timing(60 * settings.layout.distributed_timeout_minutes)
        Loop(run, lambda iteration: vars(args).update(iteration=iteration)).run_to_the_end()
        return _summarize(run)


def _lock_folder(settings: Settings, cleanup: ExitStack) -> FolderLock | None:
    if not settings.output.save or get_grid().world.rank > 0:
        return None
    lock = FolderLock(Path(settings.output.save))
    cleanup.callback(lock.release)
    return lock


def _provide_datasets(provider: DatasetProvider, args: Config, state: TrainState) -> Splits:
    eval_iters = _NOMINAL_EVAL_BATCHES if args.eval_iters is None else args.eval_iters
    seed_generators(derive_key(args.seed, "datasets"))
    provided = provider([steps * args.global_batch_size for steps in (args.train_iters, eval_iters, eval_iters)])
    if not isinstance(provided, Sequence) or len(provided) != 3:
        raise UserError("the dataset provider must return three datasets: train, valid and test. Any may be None.")
    datasets = Splits(*provided)
    settings = args.freeze()
    _check_datasets(datasets, settings)
    if (settings.length.epochs or settings.length.train_samples) and datasets.train is not None:
        steps = _count_steps(settings.length, count_items(datasets.train), state)
        args.take(settings.resolve_with(train_iters=steps, given=settings.given - {"train_iters"}))
    return datasets


def _count_steps(length: LengthSettings, items: int, state: TrainState) -> int:
    """The steps taken, and those still needed: the batch size may have changed on the way."""
    if length.train_samples:
        return state.iteration + length.batch_sizes.count_steps(length.train_samples, done=state.samples)
    epochs = length.epochs or 0
    batch_size = length.global_batch_size
    epochs_done, begun = divmod(state.samples, items)
    if epochs_done >= epochs:
        return state.iteration
    this_epoch = math.ceil((items - begun) / batch_size)
    return state.iteration + this_epoch + (epochs - epochs_done - 1) * math.ceil(items / batch_size)


def _check_datasets(datasets: Splits, settings: Settings) -> None:
    train, valid, test = map(count_items, datasets)
    output = settings.output
    evaluates = output.eval_iters != 0
    if output.visit_all:
        return
    if output.skip_train:
        if not (evaluates and (valid or test)):
            raise UserError("--skip-train has nothing to evaluate. Give --valid-data-path, and no --eval-iters 0.")
        if train and settings.data.data_path:
            notice(
                f"--skip-train scores the held-out parts of --data-path: {valid + test:,} of {train + valid + test:,} "
                "items. To score them all, give them as --valid-data-path."
            )
        return
    if not train:
        raise UserError("there is no training data. Give --train-data-path or a share in --split, or --skip-train.")
    if settings.optimizer.lr_decay_style == "plateau" and not (valid and evaluates):
        raise UserError("--lr-decay-style plateau follows the validation loss. Give validation data, or another style.")
    if "num_workers" in settings.given and settings.speed.num_workers and not isinstance(datasets.train, Samples):
        notice("--num-workers has no effect on a dataset of your own, which is read in order, seeded for each sample.")


def _check_choice(settings: Settings, stage: Stage | None) -> None:
    """A copy of a script may know nothing of a flag that chooses another model."""
    spec = find_spec(settings.model_type)
    if spec and spec.chosen_by and not isinstance(stage, spec.stage):
        flags = " and ".join(map(flag_name, spec.chosen_by))
        raise UserError(f"with {flags}, model_provider must build a {spec.stage.__name__}. Change it, or the flags.")


def _note_limits(settings: Settings, stage: Stage | None) -> None:
    """Flags that do nothing for this model, and what cannot be done with it afterwards."""
    layout = settings.layout
    if settings.speed.recompute_activations and stage is None:
        notice("--recompute-activations has no effect on a model that is not built on megalite.model.Stage.")
    if settings.speed.compile and "compile" in settings.given and not (stage and stage.compiles_layers):
        notice("--compile has no effect: this model's layers do not say that they can be compiled.")
    if layout.sequence_parallel and not (isinstance(stage, TokenStage) and stage.scatters_tokens):
        notice("--sequence-parallel has no effect: it needs one of our Transformers, and two tensor ranks or more.")
    spec = find_spec(stage.kind if stage else None)
    for name in _list_flags_of_other_models(spec, settings) if spec else ():
        notice(f"{flag_name(name)} has no effect on a model of the kind {stage and stage.kind}.")
    if layout.context_parallel_size > 1 and not (spec and spec.costs.splits_samples):
        notice("--context-parallel-size does not split this model's samples: its ranks repeat each other's work.")
    reason = spec.converter.explain_no_export(stage.describe()) if stage and spec and spec.converter else None
    if reason:
        notice(f"this model cannot be exported: {reason}.")


def _list_flags_of_other_models(spec: ModelSpec, settings: Settings) -> list[str]:
    """Those that the user has changed, and that only another model of this script reads."""
    groups = {group for other in list_siblings(spec) for group in other.settings} - set(spec.settings)
    values = settings.flatten()
    changed = (one.name for group in groups for one in fields_of(group) if values[one.name] != one.default)
    return sorted(settings.given.intersection(changed))


def _choose_results_folder(settings: Settings) -> Path | None:
    """An evaluation leaves the records of an earlier run in `--save` as they are."""
    output = settings.output
    if not output.save:
        return None
    folder = Path(output.save)
    if output.skip_train and get_grid().world.broadcast_object((folder / "run.json").exists()):
        candidates = (folder / f"evaluation_{number}" for number in itertools.count(1))
        folder = get_grid().world.broadcast_object(next(one for one in candidates if not one.exists()))
        if not output.visit_all:
            notice(f"{output.save} keeps its own results. This evaluation's go to {folder}.")
    return folder


def _gather_callbacks(run: Run, own: Sequence[Callback], lock: FolderLock | None) -> list[Callback]:
    """Those that add figures come first, then the loggers, and last the one that saves."""
    settings = run.settings
    meter = Meter()
    callbacks = [callback for spec in all_specs() for callback in spec.callbacks(settings)]
    callbacks += [*own, Display(meter), meter]
    if run.is_main and not settings.output.visit_all:
        records = Records(lock)
        callbacks.append(records)
        board_folder = settings.output.tensorboard_dir or (run.folder and run.folder / "tensorboard")
        if board_folder:
            callbacks.append(TensorBoard(Path(board_folder), records))
        callbacks += make_trackers(run, records)
    if settings.speed.profile and run.has_steps_left:
        callbacks.append(Profiler())
    return [*callbacks, Checkpointer(lock)]


def _summarize(run: Run) -> Result:
    world = get_grid().world
    has_records = run.is_main and run.folder and (run.folder / "metrics.jsonl").exists()
    history = world.broadcast_object(read_history(run.folder) if run.folder and has_records else run.lines)
    metrics = {f"{line['split']}/{name}": value for line in history for name, value in metrics_in(line).items()}
    return Result(run.folder, run.state.iteration, metrics, history, not run.stopping, run.stopped_by)
