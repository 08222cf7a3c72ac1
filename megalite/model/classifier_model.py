"""A BERT or ESM-2 encoder with a head that classifies each sequence."""

import torch
from torch import Tensor

from megalite.config import Config, get_args
from megalite.data.samples import Packed
from megalite.messages import UserError
from megalite.model.bert_model import EncoderStage
from megalite.model.transformer import dense


class ClassifierStage(EncoderStage):
    """Whichever part of the model this rank holds."""

    kind, predicts_tokens = "classifier", False
    task_flags = ("labels", "pooling", "seq_length", "keep_ends", "text_column")

    def __init__(self, *, config: Config | None = None) -> None:
        config = config or get_args()
        super().__init__(config)
        if self.last:
            self.pooler = self.build("pooler", lambda: dense(config, config.hidden_size))
            self.classes = self.build("classes", lambda: dense(config, len(config.labels or [])))
        if (frozen := config.frozen_layers) is not None:
            if frozen > config.num_layers:
                raise UserError(f"--frozen-layers {frozen} is more than the model's {config.num_layers}. Lower it.")
            parts = [layer for index, layer in self.layers.items() if int(index) < frozen]
            for part in parts + ([self.tokens, self.embedding] if self.first else []):
                part.requires_grad_(False)

    def classify(self, states: Tensor, batch: Packed) -> Tensor:
        """From the last stage's states, the logits, fp32 `[samples, classes]`."""
        if self.config.pooling == "mean":
            states = torch.stack([part.mean(0) for part in states.split([length for (length,) in batch.shapes])])
        return self.classes(self.pooler(states).tanh()).float()
