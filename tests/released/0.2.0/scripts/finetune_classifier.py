"""Fine-tune a model on labelled proteins, alignments, texts or records. docs/api.md explains the three functions."""

from collections.abc import Iterator

from torch import Tensor

from megalite import get_args, mpu
from megalite.data.splits import Splits
from megalite.model import ClassifierStage, MSAClassifierStage, PairformerClassifierStage
from megalite.model.finetune.datasets import build_datasets
from megalite.model.finetune.network import FineTunedStage
from megalite.model.finetune.reports import ClassifierReports
from megalite.model.finetune.tasks.base import LabelledBatch
from megalite.training import Callback, Result, Sums, pretrain

DEFAULTS = {"model_type": "classifier", "epochs": 3, "lr": 1e-4, "seq_length": 512, "max_tokens": 8192, "split": "9,1"}


def train_valid_test_datasets_provider(num_samples: list[int]) -> Splits:
    """Packed: a micro-batch is its sequences end to end, with no padding."""
    return build_datasets(get_args())


def model_provider() -> FineTunedStage:
    """The whole model, or this rank's stage of it."""
    stages = (ClassifierStage, MSAClassifierStage, PairformerClassifierStage)
    return next(stage for stage in stages if stage.kind == get_args().model_type)()


def forward_step(
    data_iterator: Iterator[LabelledBatch], model: FineTunedStage, input_tensor: Tensor | None
) -> Tensor | Sums:
    batch = next(data_iterator)
    states = model.encode(batch, input_tensor)
    if not mpu.is_pipeline_last_stage():
        return states
    return model.task.compute_sums(model.classify(states, batch), batch)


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
