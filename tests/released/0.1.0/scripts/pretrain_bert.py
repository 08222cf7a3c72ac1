"""Pretrain a BERT on text, proteins or codes. docs/api.md explains the three functions."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megalite import get_args, mpu
from megalite.data.bert_dataset import build_datasets
from megalite.model import BertStage
from megalite.training import Sums, pretrain

DEFAULTS = {"model_type": "bert", "lr": 1e-3}


def train_valid_test_datasets_provider(num_samples: list[int]) -> tuple[Any, Any, Any]:
    """Packed: a micro-batch is its sequences end to end, with no padding."""
    return build_datasets(get_args(), num_samples)


def model_provider() -> BertStage:
    """The whole model, or this rank's stage of it."""
    return BertStage()


def forward_step(data_iterator: Iterator[Any], model: BertStage, input_tensor: Tensor | None) -> Tensor | Sums:
    batch = next(data_iterator)
    states = model.encode(batch, input_tensor)
    if not mpu.is_pipeline_last_stage():
        return states
    losses, hits = model.score(states, batch["labels"])
    sums = Sums({"lm loss": losses.sum()}, {"mask-only loss": losses @ batch["hidden"], "masked accuracy": hits.sum()})
    if model.has_binary_head:  # the states of the [CLS] tokens follow those of the masked ones
        logits, labels = model.binary_logits(states[len(losses) :]), batch["is_random"]
        sums.losses["sentence loss"] = F.cross_entropy(logits, labels, reduction="sum")
        sums.metrics["sentence accuracy"] = (logits.argmax(1) == labels).sum()
    return sums


def main(argv: list[str] | None = None) -> None:
    functions = train_valid_test_datasets_provider, model_provider, forward_step
    pretrain(*functions, args_defaults=DEFAULTS, argv=argv)


if __name__ == "__main__":
    main()
