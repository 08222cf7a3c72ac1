"""Where a run starts: anew, from its own newest checkpoint, or from another run's."""

import dataclasses
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megalite.checkpoint.convert import is_head
from megalite.checkpoint.folder import (
    Checkpoint,
    find_checkpoint,
    list_checkpoints,
    remove_unfinished,
    require_checkpoint,
)
from megalite.checkpoint.hugging_face import import_hugging_face
from megalite.checkpoint.manifest import STATE
from megalite.checkpoint.tensors import TensorReader
from megalite.config import Config
from megalite.config.flags import flag_name
from megalite.data.loader import num_items
from megalite.data.samples import Samples
from megalite.messages import UserError, notice, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.training.trainer import Trainer

# Flags that a resumed run may change, but which then make it another run.
_RECIPE = (
    *("seed", "global_batch_size", "mask_prob", "max_tokens", "max_aligns", "max_length", "msa_shuffle", "seq_length"),
    *("hidden_dropout", "attention_dropout", "optimizer", "lr", "min_lr", "lr_warmup_iters", "lr_decay_iters"),
    *("lr_decay_style", "weight_decay", "clip_grad", "adam_beta1", "adam_beta2", "adam_eps", "bf16", "fp16"),
    *("lr_hold_iters", "scale_lr_by_world_size", "sentence_task", "short_seq_prob", "whole_word_masking"),
    *("frequency_penalty", "score_reply_only", "frozen_layers", "class_weights", "pooling", "select_by"),
)


@dataclass
class Progress:
    """The loop's own state. Every rank has the same."""

    samples: int = 0  # drawn so far: the whole state of the data
    window: dict[str, float] = field(default_factory=dict)  # totals since the last line of metrics
    epoch: dict[str, float] = field(default_factory=dict)  # and since the epoch began
    faults: int = 0  # non-finite steps in a row
    validated: int | None = None  # the last iteration that was, and its result, where lower is better
    criterion: float | None = None
    best: int | None = None  # the same for the best
    best_criterion: float | None = None


def choose_checkpoint(config: Config, cleanup: ExitStack) -> Checkpoint | None:
    """The run's own checkpoint if it has one, else that of `--load`. Its model's size fills in the flags not given."""
    world, checkpoint = get_grid().world, None
    if config.save and config.load and Path(config.save).resolve() == Path(config.load).resolve():
        if config.finetune:
            raise UserError("--finetune starts a new run, which needs a --save other than --load. Choose another.")
        config.load = None  # Megatron's way to say "resume if you can"
    if config.save:
        if world.rank == 0:
            remove_unfinished(Path(config.save))
        checkpoint = find_checkpoint(Path(config.save), world, ours=True)
    if checkpoint:
        config.finetune = False  # the fine-tuning has begun, and this is its resumption
    elif config.load:
        checkpoint = require_checkpoint(Path(config.load), world, as_result=not config.trains or config.finetune)
    elif config.pretrained:
        checkpoint, config.finetune = require_checkpoint(_pretrained(config, cleanup), world), True
    elif not config.trains:
        notice("there is no checkpoint in --save or --load, so the weights are random.")
    if checkpoint:
        state = checkpoint.state
        config.saved_tokenizer = state["tokenizer"]
        if state["optimizer"] is None:
            config.finetune = True  # an imported model has weights alone
        _check_flags(checkpoint, config)
        adopted = state["model"]["flags"]
        if config.finetune:
            adopted = adopted | {"hidden_dropout": state["recipe"]["hidden_dropout"]}
        else:
            batch = {"global_batch_size": state["recipe"]["global_batch_size"]} if config.trains else {}
            adopted = adopted | state["model"]["task"] | batch
        config.adopt(adopted)
    return checkpoint


def _pretrained(config: Config, cleanup: ExitStack) -> Path:
    """A run as it is. Rank 0 alone downloads and converts a Hugging Face model, into a temporary folder."""
    source, world = Path(config.pretrained or ""), get_grid().world
    if list_checkpoints(source) or (source / STATE).exists():
        return source
    folder = None
    if world.rank == 0:
        folder = Path(tempfile.mkdtemp(".partial", "iter_pretrained.", config.save))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        import_hugging_face(config.pretrained or "", folder)
    return world.gather_objects(folder)[0]


def _check_flags(checkpoint: Checkpoint, config: Config) -> None:
    saved = checkpoint.state["model"]
    _check_kind(checkpoint, config.model_type, config.finetune)
    unlike = [
        f"{flag_name(name)} is {value} there and {getattr(config, name)} here"
        for name, value in saved["flags"].items()
        if name in config.given and getattr(config, name) != value
    ]
    if unlike:
        raise UserError(
            f"{checkpoint.path} does not fit the flags: {'; '.join(unlike)}. Drop those flags to take the checkpoint's "
            "values, or start anew with another --save."
        )


def _check_kind(checkpoint: Checkpoint, kind: str | None, finetune: bool) -> None:
    saved = checkpoint.state["model"]["kind"]
    if kind and kind != saved and not (finetune and {kind, saved} == {"bert", "classifier"}):
        raise UserError(
            f"{checkpoint.path} holds a model of the kind {saved or 'custom'}, and this script's is {kind}. Use the "
            "script that saved it, or another folder."
        )


def restore(checkpoint: Checkpoint | None, config: Config, trainer: Trainer, train_data: Any) -> Progress:
    if checkpoint is None:
        print_rank_0(f"starting anew{f': {config.save} holds no checkpoint' if config.save else ''}")
        return Progress()
    state, optimizer = checkpoint.state, trainer.optimizer
    _check_kind(checkpoint, trainer.stage.kind if trainer.stage else None, config.finetune)
    trains = config.trains
    reader, held = TensorReader(checkpoint.path), list(optimizer.tensors(weights_only=config.finetune or not trains))
    if config.finetune and trainer.stage:
        relabelled = state["model"]["task"].get("labels") != config.labels
        new = {one.shard.name for one in held if is_head(one.shard.name)} - reader.shapes.keys()
        new |= {one.shard.name for one in held if relabelled and one.shard.name.startswith("model.classes.")}
        held = [one for one in held if one.shard.name not in new]
        if parts := sorted({name.split(".")[1] for names in get_grid().world.gather_objects(new) for name in names}):
            notice(f"these parts start from random weights: {', '.join(parts)}.")
    reader.read_into(held)
    optimizer.publish()
    used = set().union(*get_grid().world.gather_objects({one.shard.name for one in held}))
    if unused := sorted(name for name in reader.shapes.keys() - used if name.startswith("model.")):
        leftover = f"{checkpoint.path} has {len(unused)} weights that this model lacks, such as {unused[0]}"
        if not config.finetune:
            raise UserError(f"{leftover}. Use the model that it was saved with, or --finetune to drop them.")
        notice(f"these parts of the checkpoint are not used: {', '.join(sorted({n.split('.')[1] for n in unused}))}.")
    if config.finetune:
        print_rank_0(f"starting anew, with the weights of {config.pretrained or checkpoint.path}")
        return Progress()

    config.iteration = state["iteration"]
    optimizer.load_state(state["optimizer"])
    print_rank_0(f"{'resumed from' if trains else 'loaded'} {checkpoint.path}, at iteration {config.iteration}")
    for name, now in recipe(config, train_data).items() if trains else []:
        if (before := state["recipe"].get(name, now)) != now:
            what = "the training data" if name == "data" else flag_name(name)
            notice(f"{what} changed from {before} to {now}, so from here on this is not the run that was saved.")
    return Progress(**state["progress"])


def recipe(config: Config, train_data: Any) -> dict[str, Any]:
    fingerprint = f" ({train_data.fingerprint})" if isinstance(train_data, Samples) else ""
    return {name: getattr(config, name) for name in _RECIPE} | {"data": f"{num_items(train_data)} items{fingerprint}"}


def saved_state(config: Config, trainer: Trainer, train_data: Any, progress: Progress) -> dict[str, Any]:
    """All of a checkpoint but its tensors."""
    return {
        "iteration": config.iteration,
        "criterion": progress.criterion if progress.validated == config.iteration else None,
        "model": trainer.stage.describe() if trainer.stage else {"kind": None, "flags": {}, "task": {}},
        "optimizer": trainer.optimizer.state(),
        "progress": dataclasses.asdict(progress),
        "recipe": recipe(config, train_data),
        "layout": config.layout,
        "tokenizer": config.tokenizer.describe() if config.tokenizer else config.saved_tokenizer,
    }
