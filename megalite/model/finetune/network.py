"""An encoder of sequences or of alignments, with a head for the task and, if asked, with adapters."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from megalite.config.args import Config, settings_of
from megalite.config.settings import Settings
from megalite.data.samples import Packed
from megalite.messages import UserError
from megalite.model.bert.network import EncoderStage
from megalite.model.finetune.settings import ClassifierSettings
from megalite.model.finetune.tasks import make_task
from megalite.model.msa.network import MSAStage
from megalite.nn.adapters import add_adapters
from megalite.nn.linear import make_dense
from megalite.nn.stage import Stage
from megalite.specs import Values

ADAPTER_FLAGS = ("lora_rank", "lora_alpha")
_LABEL_FLAGS = ("task", "labels", "target_means", "target_spreads", "label_separator")
_TASK_FLAGS = (*_LABEL_FLAGS, "pooling", "seq_length", "keep_ends", "text_column", "split_column", "splits_by_hash")
ALIGNMENT_TASK_FLAGS = (*_TASK_FLAGS, "max_tokens", "max_aligns", "msa_shuffle", "row_choice")


class FineTunedStage(Stage):
    """What fine-tuning adds to an encoder."""

    head_flags: ClassVar[tuple[str, ...]] = ("task",)
    optional_parts: ClassVar[tuple[str, ...]] = ("pooler", "classes", "adapters")
    predicts_tokens: ClassVar[bool] = False

    encode: Callable[..., Any]  # the encoder's

    def _add_head(self) -> None:
        network = self.settings.network
        flags = self.settings[ClassifierSettings]
        self.task = make_task(flags)
        self._freeze(flags)
        if self.last and not self.task.by_residue:
            self.pooler = self.build("pooler", lambda: make_dense(network, network.hidden_size))
        if self.last:
            self.classes = self.build("classes", lambda: make_dense(network, len(self.task.labels)))

    def _freeze(self, flags: ClassifierSettings) -> None:
        """With adapters all the rest of the encoder is frozen, and `--frozen-layers` freezes adapters too."""
        layers = self.settings.network.num_layers
        frozen = flags.frozen_layers or 0
        if frozen > layers:
            raise UserError(f"--frozen-layers {frozen} is more than the model's {layers}. Lower it.")
        if flags.lora_rank:
            self.requires_grad_(False)
            for index, layer in self.layers.items():
                add_adapters(layer, f"layers.{index}", flags.lora_rank, flags.lora_alpha, self.settings.length.seed)
        parts: list[nn.Module] = [layer for index, layer in self.layers.items() if int(index) < frozen]
        if self.first and flags.frozen_layers is not None:
            parts += map(self.get_submodule, ("tokens", "embedding"))
        for part in parts:
            part.requires_grad_(False)

    def parts_to_redraw(self, saved_task: Values) -> tuple[str, ...]:
        is_alike = (saved_task.get("task"), saved_task.get("labels")) == (self.task.settings.task, self.task.labels)
        return () if is_alike else ("classes",)

    def classify(self, states: Tensor, batch: Packed) -> Tensor:
        """From the last stage's states, fp32 logits: a row for each sample or, for a label a residue, each residue."""
        if self.task.by_residue:
            return self.classes(states).float()
        if self.task.settings.pooling == "mean":
            widths = [shape[-1] for shape in batch.shapes]
            states = torch.stack([self.average(part) for part in states.split(widths)])
        return self.classes(self.pooler(states).tanh()).float()

    def average(self, states: Tensor) -> Tensor:
        """Those of a sample's first row, from `[CLS]` on."""
        return states.mean(0)


class ClassifierStage(FineTunedStage, EncoderStage):
    """On sequences. Whichever part of the model this rank holds."""

    kind = "classifier"
    shape_flags = (*EncoderStage.shape_flags, *ADAPTER_FLAGS)
    task_flags = _TASK_FLAGS

    def __init__(self, *, config: Config | Settings | None = None) -> None:
        EncoderStage.__init__(self, settings_of(config))
        self._add_head()


class MSAClassifierStage(FineTunedStage, MSAStage):
    """On alignments, from the final states of the query's row."""

    kind = "msa-classifier"
    shape_flags = (*MSAStage.shape_flags, *ADAPTER_FLAGS)
    task_flags = ALIGNMENT_TASK_FLAGS

    def __init__(self, *, config: Config | Settings | None = None) -> None:
        MSAStage.__init__(self, config=config)
        self._add_head()
