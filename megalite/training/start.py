"""Where a run starts: anew, from its own newest checkpoint, or from another run's."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megalite.checkpoint.folder import Checkpoint, find_checkpoint, remove_unfinished, require_checkpoint
from megalite.checkpoint.tensors import TensorReader
from megalite.config import Config
from megalite.config.flags import flag_name
from megalite.data.loader import num_items
from megalite.data.samples import Samples
from megalite.messages import UserError, notice, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.tokenizer import restore_tokenizer
from megalite.training.trainer import Trainer

# Flags that a resumed run may change, but which then make it another run.
_RECIPE = (
    *("seed", "global_batch_size", "mask_prob", "max_tokens", "max_aligns", "max_length", "msa_shuffle", "seq_length"),
    *("hidden_dropout", "attention_dropout", "optimizer", "lr", "min_lr", "lr_warmup_iters", "lr_decay_iters"),
    *("lr_decay_style", "weight_decay", "clip_grad", "adam_beta1", "adam_beta2", "adam_eps", "bf16", "fp16"),
)


@dataclass
class Progress:
    """The loop's own state. Every rank has the same."""

    samples: int = 0  # drawn so far: the whole state of the data
    window: dict[str, float] = field(default_factory=dict)  # totals since the last line of metrics
    faults: int = 0  # non-finite steps in a row
    validated: int | None = None  # the last iteration that was, and its loss
    valid_loss: float | None = None
    best_valid_loss: float | None = None


def choose_checkpoint(config: Config) -> Checkpoint | None:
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
        checkpoint = require_checkpoint(Path(config.load), world)
    elif config.skip_train or config.attention_save:
        notice("there is no checkpoint in --save or --load, so the weights are random.")
    if checkpoint:
        state = checkpoint.state
        config.saved_tokenizer = state["tokenizer"]
        if state["optimizer"] is None:
            config.finetune = True  # an imported model has weights alone
        resumes = not (config.finetune or config.skip_train or config.attention_save)
        batch = {"global_batch_size": state["recipe"]["global_batch_size"]} if resumes else {}
        _check_flags(checkpoint, config)
        config.adopt(state["model"]["flags"] | batch)
    return checkpoint


def _check_flags(checkpoint: Checkpoint, config: Config) -> None:
    saved = checkpoint.state["model"]
    _check_kind(checkpoint, config.model_type)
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


def _check_kind(checkpoint: Checkpoint, kind: str | None) -> None:
    saved = checkpoint.state["model"]["kind"]
    if kind and kind != saved:
        raise UserError(
            f"{checkpoint.path} holds a model of the kind {saved or 'custom'}, and this script's is {kind}. Use the "
            "script that saved it, or another folder."
        )


def restore(checkpoint: Checkpoint | None, config: Config, trainer: Trainer, train_data: Any) -> Progress:
    if checkpoint is None:
        print_rank_0(f"starting anew{f': {config.save} holds no checkpoint' if config.save else ''}")
        return Progress()
    state, optimizer = checkpoint.state, trainer.optimizer
    _check_kind(checkpoint, trainer.stage.kind if trainer.stage else None)
    if config.tokenizer and state["tokenizer"] and config.tokenizer.describe() != state["tokenizer"]:
        raise UserError(
            f"{checkpoint.path} was trained with {restore_tokenizer(state['tokenizer'])}, and the data have another "
            f"vocabulary: {config.tokenizer}. Preprocess them with the checkpoint's tokenizer."
        )
    trains = not (config.skip_train or config.attention_save)
    reader, held = TensorReader(checkpoint.path), list(optimizer.tensors(weights_only=config.finetune or not trains))
    reader.read_into(held)
    optimizer.publish()
    used = set().union(*get_grid().world.gather_objects({one.shard.name for one in held}))
    if unused := sorted(name for name in reader.shapes.keys() - used if name.startswith("model.")):
        leftover = f"{checkpoint.path} has {len(unused)} weights that this model lacks, such as {unused[0]}"
        if not config.finetune:
            raise UserError(f"{leftover}. Use the model that it was saved with, or --finetune to drop them.")
        notice(f"{leftover}: dropped.")
    if config.finetune:
        print_rank_0(f"starting anew, with the weights of {checkpoint.path}")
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
        "valid_loss": progress.valid_loss if progress.validated == config.iteration else None,
        "model": trainer.stage.describe() if trainer.stage else {"kind": None, "flags": {}},
        "optimizer": trainer.optimizer.state(),
        "progress": dataclasses.asdict(progress),
        "recipe": recipe(config, train_data),
        "layout": config.layout,
        "tokenizer": config.tokenizer.describe() if config.tokenizer else config.saved_tokenizer,
    }
