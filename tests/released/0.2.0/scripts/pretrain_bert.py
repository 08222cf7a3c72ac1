"""Pretrain a BERT on text, proteins or codes. docs/api.md explains the three functions."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from megalite import get_args, mpu
from megalite.data.samples import Packed
from megalite.data.splits import Splits
from megalite.model import BertStage
from megalite.model.bert.datasets import build_datasets
from megalite.training import Callback, Result, Sums, pretrain

DEFAULTS = {"model_type": "bert", "lr": 1e-3}


def train_valid_test_datasets_provider(num_samples: list[int]) -> Splits:
    """Packed: a micro-batch is its sequences end to end, with no padding."""
    return build_datasets(get_args(), num_samples)


def model_provider() -> BertStage:
    """The whole model, or this rank's stage of it."""
    return BertStage()


def forward_step(data_iterator: Iterator[Packed], model: BertStage, input_tensor: Tensor | None) -> Tensor | Sums:
    batch = next(data_iterator)
    states = model.encode(batch, input_tensor)
    if not mpu.is_pipeline_last_stage():
        return states
    losses, hits = model.score(states, batch["labels"])
    sums = Sums({"lm loss": losses.sum()}, {"mask-only loss": losses @ batch["hidden"], "masked accuracy": hits.sum()})
    if model.has_binary_head:  # the states of the [CLS] tokens follow those of the masked ones
        logits = model.binary_logits(states[len(losses) :])
        labels = batch["is_random"]
        sums.losses["sentence loss"] = F.cross_entropy(logits, labels, reduction="sum")
        sums.metrics["sentence accuracy"] = (logits.argmax(1) == labels).sum()
    return sums


def make_callbacks() -> list[Callback]:
    return []


def main(argv: list[str] | None = None) -> Result:
    return pretrain(
        train_valid_test_datasets_provider,
        model_provider,
        forward_step,
        args_defaults=DEFAULTS,
        argv=argv,
        callbacks=make_callbacks(),
    )


if __name__ == "__main__":
    main()
