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

_FOLDERS = ("msa", "bert", "aft", "finetune", "pairformer")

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
    # Where models share a script, the settings that choose this one. True stands for any value.
    chosen_by: Values = field(default_factory=dict)
    variants: "Sequence[ModelSpec]" = ()  # the other models in its folder
    count_contact_features: Callable[[Values], int] = lambda flags: flags["num_layers"] * flags["num_attention_heads"]
    fine_tunes: Collection[str] = ()  # the other kinds of model whose weights it can start from
    task_of_format_1: Values = field(default_factory=dict)  # what those checkpoints imply, and later ones record
    best_by: "Callable[[Settings], str] | None" = None  # the validation metric, if the best checkpoint is the result

    @property
    def kind(self) -> str:
        assert self.stage.kind, "a Stage needs a `kind` to have a spec"
        return self.stage.kind

    @property
    def choice(self) -> Values:
        """The defaults with which its script trains it."""
        return {"model_type": self.kind} | {name: one for name, one in self.chosen_by.items() if one is not True}

    def is_chosen_by(self, values: Values) -> bool:
        return all(bool(values[name]) if one is True else values[name] == one for name, one in self.chosen_by.items())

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
    return [one for spec in (*built_in_specs(), *_registered.values()) for one in (spec, *spec.variants)]


def find_spec(kind: str | None) -> ModelSpec | None:
    return next((spec for spec in all_specs() if spec.kind == kind), None) if kind else None


def list_siblings(spec: ModelSpec) -> list[ModelSpec]:
    """The models that its script trains, the script's default first."""
    return [one for one in all_specs() if one.script == spec.script]


def choose_kind(values: Values) -> str | None:
    """Of the models of the script that `model_type` names, the one that the settings choose."""
    spec = find_spec(values["model_type"])
    if spec is None:
        return values["model_type"]
    chosen = [one for one in list_siblings(spec) if one.is_chosen_by(values)]
    return max(chosen, key=lambda one: (len(one.chosen_by), one is spec)).kind
