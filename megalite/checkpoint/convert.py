"""Whole weights in one process: to and from a checkpoint, and under another library's names."""

import argparse
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megalite.checkpoint.folder import Checkpoint
from megalite.checkpoint.saver import write_checkpoint
from megalite.checkpoint.state import SavedModel, SavedState
from megalite.checkpoint.tensors import TensorReader
from megalite.config.flags import flag_name
from megalite.config.settings import Settings, resolve
from megalite.messages import UserError
from megalite.mpu.grid import Axis, alone
from megalite.mpu.shards import Held, Shard
from megalite.nn.stage import Stage
from megalite.specs import Values, all_specs

Weights = dict[str, Tensor]


class Converter(ABC):
    """Between a model's checkpoints and another library's files."""

    def recognizes(self, source: str) -> bool:
        """Whether `import_model` is the one to try, by the look of the path or the name."""
        return False

    def import_model(self, source: str, run: Path) -> None:
        raise NotImplementedError

    @abstractmethod
    def export_model(self, checkpoint: Checkpoint, output: Path) -> None: ...

    def explain_no_export(self, model: SavedModel) -> str | None:
        """Why the other library's format cannot hold this model, if it cannot."""
        return None


def name_blocks(flags: Values, lacking: Mapping[str, object]) -> str | None:
    """The flags with which a model has blocks that another format lacks. `lacking` has their values."""
    used = [(name, value) for name, value in lacking.items() if flags.get(name) == value]
    return (
        " or ".join(flag_name(name) if value is True else f"{flag_name(name)} {value}" for name, value in used) or None
    )


def with_zero_biases(weights: Weights) -> Weights:
    """For a format in which each linear map of a layer has a bias."""
    maps = {name: weight for name, weight in weights.items() if name.startswith("layers.") and weight.ndim == 2}
    return {name.replace(".weight", ".bias"): torch.zeros(len(weight)) for name, weight in maps.items()} | weights


def import_model(source: str, run: Path) -> None:
    """Make `run` a run with the weights alone, at iteration 0."""
    for spec in reversed(all_specs()):  # the earlier models take any file, and any name
        if spec.converter and spec.converter.recognizes(source):
            spec.converter.import_model(source, run)
            return
    raise UserError(f"{source} is in no format that megalite imports. See megalite import --help.")


def export_model(checkpoint: Checkpoint, output: Path) -> None:
    converter = checkpoint.spec.converter if checkpoint.spec else None
    if converter is None:
        kind = checkpoint.kind or "custom"
        raise UserError(f"{checkpoint.path} holds a model of the kind {kind}, which no other library's format fits.")
    reason = converter.explain_no_export(checkpoint.state["model"])
    if reason:
        raise UserError(f"{checkpoint.path} cannot be exported: {reason}. Use it through megalite's own commands.")
    converter.export_model(checkpoint, output)


def settings_in(checkpoint: Checkpoint) -> Settings:
    """Those that build its model."""
    model = checkpoint.state["model"]
    identity = {"model_type": model["kind"], "saved_tokenizer": checkpoint.state["tokenizer"]}
    chosen_by = checkpoint.spec.chosen_by if checkpoint.spec else {}
    return resolve({**chosen_by, **model["flags"], **model["task"], **identity})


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


@dataclass(frozen=True)
class Renaming:
    """From our names to another library's, which keeps Q, K and V as three weights."""

    patterns: Mapping[str, str]  # from the start of our name to theirs, where {} stands for each of `qkv`
    qkv: Sequence[str]
    heads: int

    def their_names(self, name: str) -> list[str]:
        pattern = next(pattern for pattern in self.patterns if re.match(pattern, name))
        theirs = re.sub(pattern, self.patterns[pattern], name, count=1)
        return [theirs.format(part) for part in self.qkv] if "{}" in theirs else [theirs]

    def to_theirs(self, weights: Weights) -> Weights:
        result = {}
        for name, weight in weights.items():
            names = self.their_names(name)
            parts = [weight]
            if len(names) > 1:
                parts = [part.flatten(0, 1) for part in weight.unflatten(0, (self.heads, 3, -1)).unbind(1)]
            for their_name, part in zip(names, parts, strict=True):
                result[their_name] = part.clone(memory_format=torch.contiguous_format)
        return result

    def to_ours(self, name: str, shape: tuple[int, ...], theirs: Weights, source: str) -> Tensor:
        names = self.their_names(name)
        each = (shape[0] // len(names), *shape[1:])
        for their_name in names:
            if their_name not in theirs or theirs[their_name].shape != each:
                found = f"is {list(theirs[their_name].shape)}" if their_name in theirs else "is missing"
                raise UserError(
                    f"{source}: {their_name} {found}, and its settings call for {list(each)}. Check the files."
                )
        parts = [theirs[their_name].float() for their_name in names]
        if len(parts) == 1:
            return parts[0].clone(memory_format=torch.contiguous_format)
        return torch.stack([part.unflatten(0, (self.heads, -1)) for part in parts], 1).view(shape)


def write_import(
    run: Path, stage: type[Stage], settings: Settings, theirs: Weights, renaming: Renaming, source: str
) -> None:
    with alone(), torch.device("meta"):
        model = stage(config=settings)
    weights = {}
    for name, parameter in model.named_parameters():
        is_optional = name.partition(".")[0] in model.optional_parts
        if is_optional and renaming.their_names(name)[0] not in theirs:
            continue
        weights[name] = renaming.to_ours(name, tuple(parameter.shape), theirs, source)
    write_weights(run, model, weights)


def write_weights(run: Path, model: Stage, weights: Weights) -> None:
    """As a checkpoint at iteration 0, with no optimizer."""
    held = [Held(Shard.whole(f"model.{name}", tuple(weight.shape)), weight) for name, weight in weights.items()]
    settings = model.settings
    network = settings.network
    state: SavedState = {
        "iteration": 0,
        "criterion": None,
        "model": model.describe(),
        "optimizer": None,
        "recipe": {"hidden_dropout": network.hidden_dropout, "attention_dropout": network.attention_dropout},
        "tokenizer": settings.saved_tokenizer,
    }
    write_checkpoint(run, held, state, Axis())
