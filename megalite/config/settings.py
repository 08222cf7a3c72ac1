"""All the settings of a run as one frozen value, and the one function that resolves them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, Any, cast

from megalite.config import groups
from megalite.config.batch_sizes import BatchSizes
from megalite.config.flags import Group, check_bounds, fields_of, flag_name, flags_of, pick
from megalite.messages import UserError, notice
from megalite.specs import Values, all_specs, choose_kind

if TYPE_CHECKING:
    from megalite.tokenizer import Description, Tokenizer

# The fields of `Settings` that belong to no group, and their defaults.
UNGROUPED: Values = {
    "model_type": None,
    "preset": "tiny",
    "modern": False,
    "offered": (),
    "given": frozenset(),
    "tokenizer": None,
    "saved_tokenizer": None,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A function takes the group that it needs. A model's own group is `settings[ItsGroup]`."""

    data: groups.DataSettings
    network: groups.NetworkSettings
    length: groups.LengthSettings
    optimizer: groups.OptimizerSettings
    output: groups.OutputSettings
    trackers: groups.TrackerSettings
    layout: groups.LayoutSettings
    speed: groups.SpeedSettings
    tokenizing: groups.TokenizerSettings
    input: groups.InputSettings
    model_groups: Mapping[type, object]
    extra: Values  # a script's own flags

    model_type: str | None  # the kind of model; None for a script that has no spec
    preset: str
    modern: bool
    offered: Sequence[str]  # the settings that the script has flags for
    given: frozenset[str]  # the settings that the user chose, by a flag or by naming a preset
    derived: frozenset[str]  # those that got their values from others
    tokenizer: "Tokenizer | None"  # once the data have decided it
    saved_tokenizer: "Description | None"  # that of the checkpoint being loaded

    @classmethod
    def of(cls, values: Values, derived: Collection[str] = ()) -> "Settings":
        """Sort complete flat values into their groups. Nothing is derived or checked."""
        known = default_values()
        return cls(
            **{name: group(**pick(group, values)) for name, group in groups.SHARED_GROUPS.items()},
            **{name: values[name] for name in UNGROUPED},
            model_groups={group: group(**pick(group, values)) for group in _model_groups()},
            extra={name: value for name, value in values.items() if name not in known},
            derived=frozenset(derived),
        )

    def __getitem__(self, group: type[Group]) -> Group:
        return cast(Group, self.model_groups[group])

    @property
    def groups(self) -> list[object]:
        return [*(getattr(self, name) for name in groups.SHARED_GROUPS), *self.model_groups.values()]

    def flatten(self) -> dict[str, Any]:
        values = {name: value for group in self.groups for name, value in vars(group).items()}
        return values | {name: getattr(self, name) for name in UNGROUPED} | dict(self.extra)

    def replace(self, **changes: object) -> "Settings":
        """A copy with those values, by their flat names. No other setting changes."""
        return Settings.of(self.flatten() | changes, self.derived - changes.keys())

    def resolve_with(self, **changes: object) -> "Settings":
        """The same, but the settings that were derived are derived again, and all are checked."""
        kept = {name: value for name, value in self.flatten().items() if name not in self.derived}
        return resolve(kept | changes)

    def recipe(self) -> dict[str, object]:
        """The settings that make this the run that it is."""
        return {
            name: getattr(group, name) for group in self.groups for name, about in flags_of(group) if about.in_recipe
        }

    def describe_layout(self) -> dict[str, int]:
        layout = self.layout
        sizes = {"tensor": layout.tensor_model_parallel_size, "pipeline": layout.pipeline_model_parallel_size}
        if layout.context_parallel_size > 1:
            sizes["context"] = layout.context_parallel_size
        return sizes | {"data": layout.data_parallel_size, "micro-batch": self.length.micro_batch_size}

    def count_chunks(self) -> int:
        """How many parts of the model each pipeline rank holds."""
        each = self.layout.num_layers_per_virtual_pipeline_stage
        if each is None:
            return 1
        stages = self.layout.pipeline_model_parallel_size
        layers = self.network.num_layers
        flag = f"--num-layers-per-virtual-pipeline-stage {each}"
        if stages == 1 or layers % (each * stages):
            raise UserError(
                f"{flag} needs two stages or more, and --num-layers ({layers}) a multiple of {each} x "
                f"--pipeline-model-parallel-size ({stages}). Change one of them."
            )
        chunks = layers // (each * stages)
        samples = self.length.global_batch_size // self.layout.data_parallel_size
        micro_batches = math.ceil(samples / self.length.micro_batch_size)
        if micro_batches % stages and chunks > 1 and not self.output.skip_train:
            raise UserError(
                f"{flag} needs a step's micro-batches ({micro_batches} for each replica) to be a multiple of the "
                f"{stages} stages. Change --global-batch-size or --micro-batch-size."
            )
        return chunks


def _model_groups() -> list[type]:
    return list(dict.fromkeys(group for spec in all_specs() for group in spec.settings))


def all_groups() -> list[type]:
    return [*groups.SHARED_GROUPS.values(), *_model_groups()]


def default_values() -> dict[str, Any]:
    return {field.name: field.default for group in all_groups() for field in fields_of(group)} | dict(UNGROUPED)


def resolve(chosen: Values) -> Settings:
    """Complete the chosen values with the defaults and with what follows from them, check them, and freeze them."""
    values = default_values() | dict(chosen)
    values["model_type"] = choose_kind(values)
    if values["train_samples"] and "train_iters" not in chosen:
        values["train_iters"] = None
    unresolved = Settings.of(values)
    for group in unresolved.groups:
        check_bounds(group)
    _check_layout(unresolved.layout)
    _check_exclusions(unresolved, values)

    # The script's own model has the first word on a derived default.
    specs = sorted(all_specs(), key=lambda spec: spec.kind != values["model_type"])
    derived = set()
    for derive in (_derive_sizes, _derive_decay, _derive_schedule, *(spec.derive for spec in specs)):
        for name, value in derive(values).items():
            if values[name] is None:
                values[name] = value
                derived.add(name)
    for spec in specs:
        values |= spec.imply(values)
    if "seq_length" not in values["given"]:
        values["seq_length"] = min(values["seq_length"], values["max_position_embeddings"])

    settings = Settings.of(values, derived)
    _check_sizes(settings)
    return settings


def _derive_sizes(values: Values) -> Values:
    layout = groups.LayoutSettings(**pick(groups.LayoutSettings, values))
    hidden = values["hidden_size"]
    grain = 64 if hidden >= 256 else 8  # Megatron's is 64, which would cost a tiny model much of its width
    return {
        "ffn_hidden_size": max(1, 8 * hidden // 3 // grain) * grain if values["swiglu"] else 4 * hidden,
        "init_method_std": (3 * hidden) ** -0.5,
        "global_batch_size": values["micro_batch_size"] * layout.data_parallel_size,
    }


def _batch_sizes(values: Values) -> BatchSizes:
    sizes = groups.LengthSettings(**pick(groups.LengthSettings, values)).batch_sizes
    if values["rampup_batch_size"]:
        sizes.check()
    return sizes


def _derive_decay(values: Values) -> Values:
    sizes = _batch_sizes(values)
    steps = sizes.count_steps(values["train_samples"]) if values["train_iters"] is None else values["train_iters"]
    decay = steps if values["lr_decay_samples"] is None else sizes.count_steps(values["lr_decay_samples"])
    return {"train_iters": steps, "lr_decay_iters": decay}


def _derive_schedule(values: Values) -> Values:
    sizes = _batch_sizes(values)
    warm_up = values["lr_warmup_samples"]
    if warm_up is None:
        warm_up = int(sizes.count_samples(values["lr_decay_iters"]) * values["lr_warmup_fraction"] + 1e-6)
    return {"lr_warmup_iters": sizes.count_steps(warm_up), "lr_wsd_decay_iters": values["lr_decay_iters"] // 5}


def _check_layout(layout: groups.LayoutSettings) -> None:
    if layout.world_size % layout.replica_size:
        names = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
        sizes = " x ".join(f"{flag_name(name)} {getattr(layout, name)}" for name in names if getattr(layout, name) > 1)
        raise UserError(
            f"{sizes} needs a multiple of {layout.replica_size} processes, but this job has {layout.world_size}. Start "
            f"it with torchrun --nproc_per_node={layout.replica_size}."
        )


def _check_exclusions(settings: Settings, values: Values) -> None:
    pairs = [(name, other) for group in settings.groups for name, about in flags_of(group) for other in about.excludes]
    if "split" in settings.given:
        pairs += [("split", name) for name in groups.SEPARATE_PATHS]
    pairs += combinations([name for name in groups.LENGTHS if name in settings.given], 2)
    for one, other in pairs:
        if values[one] and values[other]:
            raise UserError(f"{flag_name(one)} and {flag_name(other)} exclude each other. Drop one of them.")
    output = settings.output
    if output.finetune and not (output.load or output.pretrained):
        raise UserError("--finetune takes its weights from --load, which is missing. Add --load FOLDER.")


def _check_sizes(settings: Settings) -> None:
    batch = settings.length.global_batch_size
    replicas = settings.layout.data_parallel_size
    if batch % replicas:
        origin = "" if "global_batch_size" in settings.given else " (the checkpoint's)"
        raise UserError(
            f"--global-batch-size {batch}{origin} is not divisible by the data-parallel size {replicas}. Use a "
            f"multiple of it, such as {batch + -batch % replicas}, or another number of processes."
        )
    network = settings.network
    if network.seq_length > network.max_position_embeddings:
        raise UserError(
            f"--seq-length {network.seq_length} exceeds the model's table, --max-position-embeddings "
            f"{network.max_position_embeddings}. Lower it."
        )
    optimizer = settings.optimizer
    if "lr_wsd_decay_iters" in settings.given and optimizer.lr_decay_style != "WSD":
        notice("--lr-wsd-decay-iters has no effect without --lr-decay-style WSD.")
    if optimizer.min_lr > optimizer.lr:
        raise UserError(f"--min-lr {optimizer.min_lr} is above --lr {optimizer.lr}. Lower it.")
