"""Where a run starts: anew, from its own newest checkpoint, or from another run's."""

import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from megalite.checkpoint.convert import import_model
from megalite.checkpoint.folder import (
    Checkpoint,
    find_checkpoint,
    is_checkpoint,
    list_checkpoints,
    remove_unfinished,
    require_checkpoint,
    require_result,
)
from megalite.checkpoint.tensors import TensorReader
from megalite.config import Settings
from megalite.config.flags import flag_name
from megalite.config.groups import PRECISIONS
from megalite.data.loader import Dataset, count_items
from megalite.data.samples import Samples
from megalite.messages import UserError, notice, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.mpu.shards import Held
from megalite.nn.stage import Stage
from megalite.specs import Values, choose_kind, find_spec, list_siblings
from megalite.training.state import TrainState
from megalite.training.trainer import Trainer

_IMPORTED_LR = 1e-5  # a published model is near an optimum, which a rate for random weights would throw it out of


@dataclass(frozen=True)
class Start:
    settings: Settings  # with what the checkpoint decides
    checkpoint: Checkpoint | None
    weights_only: bool = False  # it is a new run, at step 0

    def make_state(self) -> TrainState:
        return TrainState.of(self.checkpoint.state) if self.checkpoint and not self.weights_only else TrainState()


def choose_start(settings: Settings, cleanup: ExitStack) -> Start:
    """The run's own checkpoint if it has one, else that of `--load` or `--pretrained`."""
    output = settings.output
    world = get_grid().world
    loads_itself = output.save and output.load and Path(output.save).resolve() == Path(output.load).resolve()
    if loads_itself and output.finetune:
        raise UserError("--finetune starts a new run, which needs a --save other than --load. Choose another.")

    own = _find_own_checkpoint(Path(output.save), output.skip_train) if output.save else None
    if own:
        checkpoint, weights_only = own, False  # any fine-tuning has begun, and this is its resumption
    elif output.load and not loads_itself:  # which is Megatron's way to say "resume if you can"
        find = require_result if output.skip_train or output.finetune else require_checkpoint
        checkpoint, weights_only = find(Path(output.load), world), output.finetune
    elif output.pretrained:
        checkpoint, weights_only = require_result(_fetch_pretrained(settings, cleanup), world), True
    else:
        if output.skip_train:
            notice("there is no checkpoint in --save or --load, so the weights are random.")
        return Start(settings, None)

    weights_only |= checkpoint.state["optimizer"] is None  # an imported model has weights alone
    saved = {name: value for name, value in checkpoint.state["model"]["flags"].items() if name not in settings.given}
    check_kind(checkpoint, choose_kind(settings.flatten() | saved), weights_only)
    _check_flags(checkpoint, settings, weights_only)
    if not weights_only and not output.skip_train:
        _check_optimizer(checkpoint, settings)
    return Start(_inherit(checkpoint, settings, weights_only), checkpoint, weights_only)


def _find_own_checkpoint(run: Path, only_evaluates: bool) -> Checkpoint | None:
    world = get_grid().world
    if only_evaluates:
        return require_result(run, world) if world.broadcast_object(bool(list_checkpoints(run))) else None
    if world.rank == 0:
        remove_unfinished(run)
    return find_checkpoint(run, world, ours=True)


def _fetch_pretrained(settings: Settings, cleanup: ExitStack) -> Path:
    """A run as it is. Rank 0 alone downloads and converts a published model, into a temporary folder."""
    source = settings.output.pretrained or ""
    if list_checkpoints(Path(source)) or is_checkpoint(Path(source)):
        return Path(source)
    world = get_grid().world
    folder = Path()
    if world.rank == 0:
        folder = Path(tempfile.mkdtemp(".partial", "iter_pretrained.", settings.output.save))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        import_model(source, folder)
    return world.broadcast_object(folder)


def check_kind(checkpoint: Checkpoint, kind: str | None, weights_only: bool) -> None:
    spec = find_spec(kind)
    if kind in (None, checkpoint.kind) or (weights_only and spec and checkpoint.kind in spec.fine_tunes):
        return
    mend = "Use the script that saved it, or another folder"
    for other in list_siblings(spec) if spec else ():
        lacking = other.chosen_by.keys() - (spec.chosen_by if spec else ()) - checkpoint.state["model"]["flags"].keys()
        if checkpoint.kind in (other.kind, *other.fine_tunes) and lacking:
            mend = f"Add {' and '.join(map(flag_name, sorted(lacking)))}"
    theirs = checkpoint.kind or "custom"
    raise UserError(f"{checkpoint.path} holds a model of the kind {theirs}, and this script's is {kind}. {mend}.")


def _check_flags(checkpoint: Checkpoint, settings: Settings, weights_only: bool) -> None:
    values = settings.flatten()
    model = checkpoint.state["model"]
    if weights_only:  # a new run may add a part that the checkpoint has no value for
        fixed = {name: value for name, value in model["flags"].items() if value is not None}
    else:
        head_flags = checkpoint.spec.stage.head_flags if checkpoint.spec else ()
        fixed = model["flags"] | {name: model["task"][name] for name in head_flags}
    unlike = [
        f"{flag_name(name)} is {value} there and {values[name]} here"
        for name, value in fixed.items()
        if name in settings.given and values[name] != value
    ]
    if unlike:
        raise UserError(
            f"{checkpoint.path} does not fit the flags: {'; '.join(unlike)}. Drop those flags to take the checkpoint's "
            "values, or start anew with another --save."
        )


def _check_optimizer(checkpoint: Checkpoint, settings: Settings) -> None:
    saved = checkpoint.state["recipe"]["optimizer"]
    wanted = settings.optimizer.optimizer
    if "optimizer" in settings.given and (saved == "muon") != (wanted == "muon"):
        raise UserError(
            f"{checkpoint.path} has the state of --optimizer {saved}, which {wanted} cannot use. Drop the flag, or "
            "take the weights alone with --finetune and another --save."
        )


def _inherit(checkpoint: Checkpoint, settings: Settings, weights_only: bool) -> Settings:
    """Take the checkpoint's settings wherever the user gave none."""
    state = checkpoint.state
    recipe = (
        _recipe_for_fine_tuning(checkpoint, settings) if weights_only else _recipe_for_resuming(checkpoint, settings)
    )
    values = settings.flatten()
    recipe = {name: value for name, value in recipe.items() if name not in settings.given}
    changed = [f"{flag_name(name)} {value}" for name, value in recipe.items() if value != values[name]]
    if changed:
        notice(f"from the checkpoint, since no flag says otherwise: {', '.join(changed)}.")

    model = state["model"]["flags"] | ({} if weights_only else state["model"]["task"])
    model = {name: value for name, value in model.items() if name not in settings.given}
    return settings.resolve_with(**recipe | model, saved_tokenizer=state["tokenizer"])


def _recipe_for_resuming(checkpoint: Checkpoint, settings: Settings) -> Values:
    """The precision follows the device, and the schedule's lengths follow --train-iters."""
    saved = checkpoint.state["recipe"]
    left_out = {*PRECISIONS, "lr_decay_iters", *checkpoint.state["model"]["task"]}
    if saved.get("lr_decay_style") != "WSD" or "lr_warmup_samples" in settings.given:
        left_out.add("lr_warmup_iters")  # WSD keeps it, or a much longer run would fall back into its warm-up
    if settings.output.skip_train:
        left_out.add("global_batch_size")
    return {name: saved[name] for name in settings.recipe() if name in saved and name not in left_out}


def _recipe_for_fine_tuning(checkpoint: Checkpoint, settings: Settings) -> Values:
    state = checkpoint.state
    recipe = {"hidden_dropout": state["recipe"]["hidden_dropout"]}
    if checkpoint.spec:
        recipe |= {name: state["model"]["task"][name] for name in checkpoint.spec.stage.lasting_flags}
    if state["optimizer"] is None and checkpoint.kind == settings.model_type:
        # More pretraining of a published model: the script's own defaults are those of a tiny one.
        recipe |= {name: value for name, value in state["model"]["task"].items() if type(value) is int}
        if settings.optimizer.min_lr <= _IMPORTED_LR:
            recipe["lr"] = _IMPORTED_LR
    return recipe


def describe_recipe(settings: Settings, train_data: Dataset | None) -> dict[str, object]:
    data = f"{count_items(train_data)} items"
    if isinstance(train_data, Samples):
        data += f" ({train_data.fingerprint})"
    return settings.recipe() | {"data": data}


def restore(start: Start, trainer: Trainer, train_data: Dataset | None) -> None:
    """Load the checkpoint into the model and the optimizer, and say what this start is."""
    checkpoint = start.checkpoint
    output = trainer.settings.output
    if checkpoint is None:
        print_rank_0(f"starting anew: {output.save} holds no checkpoint" if output.save else "starting anew")
        return
    check_kind(checkpoint, trainer.stage.kind if trainer.stage else None, start.weights_only)
    _load_tensors(checkpoint, trainer, start.weights_only)
    if start.weights_only:
        print_rank_0(f"starting anew, with the weights of {output.pretrained or checkpoint.path}")
        return

    state = checkpoint.state
    assert state["optimizer"]
    trainer.optimizer.load_state(state["optimizer"])
    verb = "loaded" if output.skip_train else "resumed from"
    print_rank_0(f"{verb} {checkpoint.path}, at iteration {state['iteration']}")
    if not output.skip_train:
        _note_changes(checkpoint, trainer, train_data)


def _load_tensors(checkpoint: Checkpoint, trainer: Trainer, fine_tunes: bool) -> None:
    world = get_grid().world
    reader = TensorReader(checkpoint.path)
    held = list(trainer.optimizer.tensors(weights_only=fine_tunes or trainer.settings.output.skip_train))
    if fine_tunes and trainer.stage:
        held = _without_new_parts(held, trainer.stage, checkpoint, reader)
    reader.read_into(held)
    trainer.optimizer.publish()

    used = {name for names in world.gather_objects([one.shard.name for one in held]) for name in names}
    unused = sorted(name for name in reader.shapes.keys() - used if name.startswith("model."))
    if unused and not fine_tunes:
        raise UserError(
            f"{checkpoint.path} has {len(unused)} weights that this model lacks, such as {unused[0]}. Use the model "
            "that it was saved with, or --finetune to drop them."
        )
    if unused:
        notice(f"these parts of the checkpoint are not used: {', '.join(sorted(set(map(_part_of, unused))))}.")


def _without_new_parts(held: list[Held], stage: Stage, checkpoint: Checkpoint, reader: TensorReader) -> list[Held]:
    redrawn = stage.parts_to_redraw(checkpoint.state["model"]["task"])
    new = set()
    for shard, _, _ in held:
        part = _part_of(shard.name)
        if part in redrawn or (part in stage.optional_parts and shard.name not in reader.shapes):
            new.add(shard.name)
    parts = sorted({_part_of(name) for names in get_grid().world.gather_objects(new) for name in names})
    if parts:
        notice(f"these parts start from random weights: {', '.join(parts)}.")
    return [one for one in held if one.shard.name not in new]


def _part_of(name: str) -> str:
    """`head`, of `model.head.dense.weight`."""
    return "adapters" if ".lora_" in name else name.split(".")[1]


def _note_changes(checkpoint: Checkpoint, trainer: Trainer, train_data: Dataset | None) -> None:
    settings = trainer.settings
    saved = checkpoint.state["recipe"]
    for name, now in describe_recipe(settings, train_data).items():
        if saved.get(name, now) != now:
            what = "the training data" if name == "data" else flag_name(name)
            notice(f"{what} changed from {saved[name]} to {now}, so from here on this is not the run that was saved.")

    optimizer = trainer.optimizer
    before = settings.replace(**{name: saved[name] for name in settings.recipe() if name in saved})
    last_rate = optimizer.rate(before.optimizer, max(1, optimizer.steps))
    next_rate = optimizer.rate(settings.optimizer, optimizer.steps + 1)
    would_be = optimizer.rate(before.optimizer, optimizer.steps + 1)
    if next_rate != would_be and checkpoint.state["iteration"] < settings.length.train_iters:
        notice(
            f"the learning rate jumps from {last_rate:.3g} to {next_rate:.3g}, since the schedule has changed. --lr, "
            "--lr-decay-style and --lr-decay-iters set it."
        )
