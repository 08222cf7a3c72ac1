"""The list of models. Each is a folder under `model/`, and a `ModelSpec` hands its parts to the rest of the package.

The folders are imported on first use, so every layer may ask for a spec although the models stand on all of them.
"""

import importlib.util
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module

    from megalite.checkpoint.convert import Converter
    from megalite.config.settings import Settings
    from megalite.data.samples import Samples
    from megalite.inference.predictor import Predictor
    from megalite.nn.costs import Costs
    from megalite.nn.stage import Stage
    from megalite.training.callbacks import Callback

_FOLDERS = ("msa", "bert", "aft", "finetune")

Values = Mapping[str, Any]  # settings by their flat names, as users give them


@dataclass(frozen=True)
class Yardstick:
    """The same model in ordinary PyTorch, for `megalite check` to time ours beside."""

    make_model: "Callable[[Settings], Module]"
    make_samples: "Callable[[Settings], Samples]"
    flags: Mapping[str, str]  # by the type of the device


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The first five fields are public, and docs/api.md explains them."""

    stage: "type[Stage]"
    costs: "type[Costs]"
    predictor: "type[Predictor]"
    script: str  # the module, or the .py file, that has the three functions

    settings: tuple[type, ...] = ()  # the model's own groups
    without: Collection[str] = ()  # shared settings that its script has no flag for
    hidden: Collection[str] = ()  # those that it takes only for the sake of Megatron's command lines
    presets: Mapping[str, Values] = field(default_factory=dict)
    modern: Callable[[Values], Values] | None = None  # what --modern sets, from the model's size
    derive: Callable[[Values], Values] = lambda values: {}  # defaults that depend on other settings
    imply: Callable[[Values], Values] = lambda values: {}  # what one of its flags forces on others

    tokenizer_type: str | None = None  # the only one that it can use
    callbacks: "Callable[[Settings], Sequence[Callback]]" = lambda settings: ()  # what its flags add to any script
    converter: "Converter | None" = None  # to and from another library's files
    yardstick: Yardstick | None = None
    variants: "Mapping[str, ModelSpec]" = field(default_factory=dict)  # that its script trains, by the flag for each
    fine_tunes: Collection[str] = ()  # the other kinds of model whose weights it can start from
    task_of_format_1: Values = field(default_factory=dict)  # what those checkpoints imply, and later ones record
    best_by: "Callable[[Settings], str] | None" = None  # the validation metric, if the best checkpoint is the result

    @property
    def kind(self) -> str:
        assert self.stage.kind, "a Stage needs a `kind` to have a spec"
        return self.stage.kind

    @property
    def script_path(self) -> str:
        module = None if self.script.endswith(".py") else importlib.util.find_spec(self.script)
        return module.origin if module and module.origin else self.script


_registered: dict[str, ModelSpec] = {}


def register_model(spec: ModelSpec) -> None:
    """Make a model of your own known to this process."""
    _registered[spec.kind] = spec


def built_in_specs() -> list[ModelSpec]:
    return [import_module(f"megalite.model.{folder}.spec").SPEC for folder in _FOLDERS]


def all_specs() -> list[ModelSpec]:
    return [*built_in_specs(), *_registered.values()]


def find_spec(kind: str | None) -> ModelSpec | None:
    if not kind:
        return None
    specs = (one for spec in all_specs() for one in (spec, *spec.variants.values()))
    return next((spec for spec in specs if spec.kind == kind), None)
