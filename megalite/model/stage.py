"""The one mechanism that cuts a model into pipeline stages."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megalite.config import Config, get_args
from megalite.messages import UserError
from megalite.model.context import Context
from megalite.mpu.grid import Axis, stage_place
from megalite.mpu.random import keyed_weights, token_keys

Module = TypeVar("Module", bound=nn.Module)


class Stage(nn.Module):
    """The part of a model that this pipeline rank holds: its layers, and the ends that are its own.

    A subclass supplies `make_layer`, and adds its ends with `self.build`, under `if self.first` or `if self.last`.
    Parts that the first and the last stage build under one name are tied.
    """

    has_global_names: ClassVar[bool] = True
    kind: ClassVar[str | None] = None  # the model's name in a checkpoint
    shape_flags: ClassVar[tuple[str, ...]] = ()  # the settings that a checkpoint must agree with
    task_flags: ClassVar[tuple[str, ...]] = ()  # those that it records too, but that fine-tuning may change
    ends: ClassVar[tuple[bool, bool] | None] = None  # (first, last), for a class that is one kind of stage

    def __init__(self, config: Config | None = None) -> None:
        super().__init__()
        self.config = config = config or get_args()
        number, stages = stage_place()
        if config.num_layers < stages:
            raise UserError(
                f"--num-layers {config.num_layers} is fewer than --pipeline-model-parallel-size {stages}, and each "
                "stage needs a layer. Use fewer stages."
            )
        place = (number == 0, number == stages - 1)
        self.first, self.last = self.ends or place
        if stages > 1 and (self.first, self.last) != place:
            raise UserError(
                f"model_provider built a {type(self).__name__} on stage {number + 1} of {stages}. Choose the class by "
                "mpu.is_pipeline_first_stage() and mpu.is_pipeline_last_stage()."
            )
        self.flops = 0.0  # of the training passes since the loop last read it, as if this rank did the whole stage
        self.layers = nn.ModuleDict()
        for index in Axis(tuple(range(stages)), number).share(config.num_layers):
            with keyed_weights(config.seed, f"layers.{index}"):
                self.layers[str(index)] = self.make_layer(index)

    def make_layer(self, index: int) -> nn.Module:
        """Layer `index` of the whole model. It is called as `layer(x, context)`."""
        raise NotImplementedError

    def build(self, name: str, make: Callable[[], Module]) -> Module:
        """Add the part `name`, with first weights that depend only on the seed and that name."""
        with keyed_weights(self.config.seed, name):
            self.add_module(name, module := make())
        return module

    def context(self, shapes: Sequence[tuple[int, ...]], device: torch.device) -> Context:
        drops = self.training and self.config.hidden_dropout > 0
        keys = token_keys(self.config.seed, list(map(math.prod, shapes)), device) if drops else None
        return Context(shapes, keys, device)

    def run_layers(self, x: Tensor, context: Context, keep: Tensor | None = None) -> Tensor:
        """This stage's layers. Given `keep`, the last is called as `layer(x, context, keep)` and gives those tokens."""
        for number, layer in enumerate(self.layers.values(), 1):
            arguments = (x, context, keep) if keep is not None and number == len(self.layers) else (x, context)
            if self.config.recompute_activations and torch.is_grad_enabled():
                x = checkpoint(layer, *arguments, use_reentrant=False)
            else:
                x = layer(*arguments)
        return x

    def describe(self) -> dict[str, Any]:
        """What a checkpoint records of the model, to build it again and to refuse one that does not fit."""
        flags, task = ({name: getattr(self.config, name) for name in of} for of in (self.shape_flags, self.task_flags))
        return {"kind": self.kind, "flags": flags, "task": task}
