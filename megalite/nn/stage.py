"""The one mechanism that cuts a model into pipeline stages."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megalite.config.args import Config, get_args, settings_of
from megalite.config.settings import Settings
from megalite.kernels.compiler import compiled_for
from megalite.messages import UserError
from megalite.mpu.grid import Axis, stage_place
from megalite.mpu.random import keyed_weights, token_keys
from megalite.nn.context import Context
from megalite.specs import Values

if TYPE_CHECKING:
    from megalite.checkpoint.state import SavedModel

Module = TypeVar("Module", bound=nn.Module)
Hidden = TypeVar("Hidden", bound=Tensor | tuple[Tensor, ...])  # what goes from layer to layer


class Stage(nn.Module):
    """The part of a model that this pipeline rank holds: its layers, and the ends that are its own.

    A subclass supplies `make_layer`, and adds its ends with `self.build`, under `if self.first` or `if self.last`.
    Parts that the first and the last stage build under one name are tied.
    """

    has_global_names: ClassVar[bool] = True
    kind: ClassVar[str | None] = None  # the model's name in a checkpoint
    shape_flags: ClassVar[tuple[str, ...]] = ()  # the settings that a checkpoint must agree with
    task_flags: ClassVar[tuple[str, ...]] = ()  # those that it records too, but that fine-tuning may change
    head_flags: ClassVar[tuple[str, ...]] = ()  # those of the latter that a resumed run may not change
    lasting_flags: ClassVar[tuple[str, ...]] = ()  # those of them that fine-tuning keeps, unless a flag is given
    optional_parts: ClassVar[tuple[str, ...]] = ()  # the heads, which a pretrained model may lack
    compiles_layers: ClassVar[bool] = False  # each layer can be one compiled call: see `Context`
    ends: tuple[bool, bool] | None = None  # (first, last), for a class or a model that is one kind of stage

    def __init__(self, config: Config | Settings | None = None) -> None:
        super().__init__()
        if not isinstance(config, Settings):
            self.config = config or get_args()
        self.settings = settings_of(config)
        self.flops = 0.0  # of the training passes since the loop last read it, as if this rank did the whole stage

        number, stages = stage_place()
        layers = self.settings.network.num_layers
        if layers < stages:
            raise UserError(
                f"--num-layers {layers} is fewer than --pipeline-model-parallel-size {stages}, and each stage needs a "
                "layer. Use fewer stages."
            )
        place = (number == 0, number == stages - 1)
        self.first, self.last = self.ends or place
        if stages > 1 and (self.first, self.last) != place:
            raise UserError(
                f"model_provider built a {type(self).__name__} on stage {number + 1} of {stages}. Choose the class by "
                "mpu.is_pipeline_first_stage() and mpu.is_pipeline_last_stage()."
            )

        self.layers = nn.ModuleDict()
        for index in Axis(tuple(range(stages)), number).share(layers):
            with keyed_weights(self.settings.length.seed, f"layers.{index}"):
                self.layers[str(index)] = self.make_layer(index)

    @functools.cached_property
    def config(self) -> Config:
        """The settings in the flat form, for a user's subclass."""
        return Config.of(self.settings)

    def make_layer(self, index: int) -> nn.Module:
        """Layer `index` of the whole model. It is called as `layer(x, context)`."""
        raise NotImplementedError

    def build(self, name: str, make: Callable[[], Module]) -> Module:
        """Add the part `name`, with first weights that depend only on the seed and that name."""
        with keyed_weights(self.settings.length.seed, name):
            module = make()
        self.add_module(name, module)
        return module

    def context(self, shapes: Sequence[tuple[int, ...]], device: torch.device) -> Context:
        return Context(shapes, self.draw_dropout_keys(shapes, device), device)

    def draw_dropout_keys(self, shapes: Sequence[tuple[int, ...]], device: torch.device) -> Tensor | None:
        if not (self.training and self.settings.network.hidden_dropout):
            return None
        return token_keys(self.settings.length.seed, [math.prod(shape) for shape in shapes], device)

    def run_layers(self, x: Hidden, context: Context, keep: Tensor | None = None) -> Hidden:
        """This stage's layers. Given `keep`, the last is called as `layer(x, context, keep)` and gives those tokens."""
        *layers, last_layer = self.layers.values()
        run = self._prepare_call(x, context)
        for layer in layers:
            x = run(layer, x, context, None)
        return self._prepare_call(x, context, keep)(last_layer, x, context, keep)

    @functools.cached_property
    def passes(self) -> list[int]:
        """Of each layer's work in a step. Backward has one for the inputs, and one for weights that train."""
        passes = []
        for layer in self.layers.values():
            trains = [parameter.requires_grad for parameter in layer.parameters()]
            passes.append(3 if all(trains) else 2 if any(trains) else 1)
        return passes

    def _prepare_call(self, *inputs: object) -> Callable[..., Any]:
        call = compiled_for(_call_layer, *inputs) if self.compiles_layers else _call_layer
        if self.settings.speed.recompute_activations and torch.is_grad_enabled():
            return functools.partial(checkpoint, call, use_reentrant=False)
        return call

    def describe(self) -> "SavedModel":
        """What a checkpoint records of the model, to build it again and to refuse one that does not fit."""
        values = self.settings.flatten()
        return {
            "kind": self.kind,
            "flags": {name: values[name] for name in self.shape_flags},
            "task": {name: values[name] for name in self.task_flags},
        }

    def parts_to_redraw(self, saved_task: Values) -> tuple[str, ...]:
        """The parts that fine-tuning must not take from a checkpoint of that task, although it has them."""
        return ()


def _call_layer(layer: nn.Module, x: Hidden, context: Context, keep: Tensor | None) -> Hidden:
    return layer(x, context) if keep is None else layer(x, context, keep)
