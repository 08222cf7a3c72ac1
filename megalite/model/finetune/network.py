"""The encoder, with a pooler and a layer of classes."""

import torch
from torch import Tensor, nn

from megalite.config.args import Config, settings_of
from megalite.config.settings import Settings
from megalite.data.samples import Packed
from megalite.messages import UserError
from megalite.model.bert.network import EncoderStage
from megalite.model.finetune.settings import ClassifierSettings
from megalite.nn.linear import make_dense
from megalite.specs import Values


class ClassifierStage(EncoderStage):
    """Whichever part of the model this rank holds."""

    kind = "classifier"
    task_flags = ("labels", "pooling", "seq_length", "keep_ends", "text_column", "split_column", "splits_by_hash")
    optional_parts = ("pooler", "classes")
    predicts_tokens = False

    def __init__(self, *, config: Config | Settings | None = None) -> None:
        super().__init__(settings_of(config))
        network = self.settings.network
        self.task = self.settings[ClassifierSettings]
        if self.last:
            self.pooler = self.build("pooler", lambda: make_dense(network, network.hidden_size))
            self.classes = self.build("classes", lambda: make_dense(network, len(self.task.labels or [])))
        if self.task.frozen_layers is not None:
            self._freeze(self.task.frozen_layers)

    def _freeze(self, layers: int) -> None:
        if layers > self.settings.network.num_layers:
            raise UserError(
                f"--frozen-layers {layers} is more than the model's {self.settings.network.num_layers}. Lower it."
            )
        parts: list[nn.Module] = [layer for index, layer in self.layers.items() if int(index) < layers]
        if self.first:
            parts += [self.tokens, self.embedding]
        for part in parts:
            part.requires_grad_(False)

    def parts_to_redraw(self, saved_task: Values) -> tuple[str, ...]:
        return () if saved_task.get("labels") == self.task.labels else ("classes",)

    def classify(self, states: Tensor, batch: Packed) -> Tensor:
        """From the last stage's states, the logits, fp32 `[samples, classes]`."""
        if self.task.pooling == "mean":
            lengths = [length for (length,) in batch.shapes]
            states = torch.stack([part.mean(0) for part in states.split(lengths)])
        return self.classes(self.pooler(states).tanh()).float()
