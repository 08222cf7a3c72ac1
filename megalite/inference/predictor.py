"""What every loaded model has."""

from typing import Any

from megalite.checkpoint.folder import Checkpoint
from megalite.data.samples import Packed
from megalite.data.sources import tokenizer_of


class Predictor:
    def __init__(self, module: Any, checkpoint: Checkpoint) -> None:
        self.module, self.checkpoint, self.config = module, checkpoint, module.config
        self.tokenizer, self.device = tokenizer_of(self.config), next(module.parameters()).device

    def _encode(self, batch: Packed) -> Any:
        return self.module.encode(batch.to(self.device), None)
