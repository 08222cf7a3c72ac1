"""Fine-tune a classifier of proteins, texts or records. docs/api.md explains the three functions."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from megalite import get_args, mpu
from megalite.data.samples import Packed
from megalite.data.splits import Splits
from megalite.model import ClassifierStage
from megalite.model.finetune.datasets import build_datasets
from megalite.model.finetune.reports import ClassifierReports
from megalite.training import Callback, Result, Sums, pretrain

DEFAULTS = {"model_type": "classifier", "epochs": 3, "lr": 1e-4, "seq_length": 512, "split": "9,1"}


def train_valid_test_datasets_provider(num_samples: list[int]) -> Splits:
    """Packed: a micro-batch is its sequences end to end, with no padding."""
    return build_datasets(get_args())


def model_provider() -> ClassifierStage:
    """The whole model, or this rank's stage of it."""
    return ClassifierStage()


def forward_step(data_iterator: Iterator[Packed], model: ClassifierStage, input_tensor: Tensor | None) -> Tensor | Sums:
    batch = next(data_iterator)
    states = model.encode(batch, input_tensor)
    if not mpu.is_pipeline_last_stage():
        return states
    logits = model.classify(states, batch)
    labels = batch["labels"]
    losses = F.cross_entropy(logits, labels, reduction="none")
    hits = (logits.argmax(1) == labels).sum()
    if "weights" in batch.tensors:  # class weights
        return Sums({"weighted loss": losses @ batch["weights"]}, {"loss": losses.sum(), "accuracy": hits})
    return Sums({"loss": losses.sum()}, {"accuracy": hits}, outputs=logits.softmax(1))


def make_callbacks() -> list[Callback]:
    return [ClassifierReports()]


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
