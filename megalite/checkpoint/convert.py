"""Whole weights in one process: to and from a checkpoint, and under another library's names."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megalite.checkpoint.folder import Checkpoint
from megalite.checkpoint.saver import write_checkpoint
from megalite.checkpoint.tensors import TensorReader
from megalite.config import Config
from megalite.messages import UserError
from megalite.model import STAGES
from megalite.mpu.grid import Axis, alone
from megalite.mpu.shards import Held, Shard

Weights = dict[str, Tensor]
Names = Mapping[str, str]  # from a pattern for the start of our name to theirs, where {} is q, k or v


def is_head(name: str) -> bool:
    """The parts that a pretrained model may lack."""
    return name.removeprefix("model.").startswith(("head.", "pooler.", "binary.", "classes."))


def config_of(checkpoint: Checkpoint) -> Config:
    model = checkpoint.state["model"]
    if model["kind"] not in STAGES:
        raise UserError(f"{checkpoint.path} holds a model of a script's own. Load it with that script's --load.")
    settings = model["flags"] | model["task"]
    return Config(**settings, model_type=model["kind"], saved_tokenizer=checkpoint.state["tokenizer"])


def read_weights(checkpoint: Checkpoint) -> Weights:
    reader = TensorReader(checkpoint.path)
    return {name.removeprefix("model."): reader.read(name) for name in reader.shapes if name.startswith("model.")}


def load_torch_file(path: Path) -> Any:
    """Tensors, plain values and fair-esm's `argparse.Namespace`. Nothing else in the file is run."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path, or download the file again.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
        other = re.search(r"GLOBAL ([\w.]+)", str(error))
        cause = f"holds a {other[1]}, which is not safe to load" if other else "is damaged, or is no PyTorch file"
        raise UserError(f"{path} {cause}. Use the released file, or save the weights alone.") from None


def _their_names(name: str, names: Names, letters: tuple[str, ...]) -> list[str]:
    theirs = next(re.sub(old, new, name, count=1) for old, new in names.items() if re.match(old, name))
    return [theirs.format(letter) for letter in letters] if "{}" in theirs else [theirs]


def to_theirs(weights: Weights, names: Names, heads: int, letters: tuple[str, ...]) -> Weights:
    result: Weights = {}
    for name, weight in weights.items():
        keys = _their_names(name, names, letters)
        parts = [one.flatten(0, 1) for one in weight.unflatten(0, (heads, 3, -1)).unbind(1)] if keys[1:] else [weight]
        for key, part in zip(keys, parts, strict=True):
            result[key] = part.clone(memory_format=torch.contiguous_format)
    return result


def write_import(
    run: Path, config: Config, theirs: Weights, names: Names, letters: tuple[str, ...], source: str
) -> None:
    """A run with the weights alone, at iteration 0."""
    with alone(), torch.device("meta"):
        model = STAGES[config.model_type](config=config)
    held = []
    for name, wanted in model.named_parameters():
        keys, shape = _their_names(name, names, letters), tuple(wanted.shape)
        if is_head(name) and keys[0] not in theirs:
            continue
        each = (shape[0] // len(keys), *shape[1:])
        for key in keys:
            if key not in theirs or theirs[key].shape != each:
                found = f"is {list(theirs[key].shape)}" if key in theirs else "is missing"
                raise UserError(f"{source}: {key} {found}, and its settings call for {list(each)}. Check the files.")
        parts = [theirs[key].float() for key in keys]
        heads = [part.unflatten(0, (config.num_attention_heads, -1)) for part in parts] if keys[1:] else []
        weight = torch.stack(heads, 1).view(shape) if heads else parts[0].clone(memory_format=torch.contiguous_format)
        held.append(Held(Shard.whole(f"model.{name}", shape), weight))
    state = {"iteration": 0, "criterion": None, "model": model.describe(), "optimizer": None}
    state["recipe"] = {"hidden_dropout": config.hidden_dropout, "attention_dropout": config.attention_dropout}
    write_checkpoint(run, held, state | {"tokenizer": config.saved_tokenizer}, Axis())
