"""Train an Attention Free Transformer on text or dialogue. docs/api.md explains the three functions."""

from collections.abc import Iterator

from torch import Tensor

from megalite import get_args, mpu
from megalite.data.samples import Packed
from megalite.data.splits import Splits
from megalite.model import AFTStage
from megalite.model.aft.datasets import build_datasets
from megalite.model.aft.reports import SampleReplies
from megalite.training import Callback, Result, Sums, pretrain

DEFAULTS = {"model_type": "aft"}


def train_valid_test_datasets_provider(num_samples: list[int]) -> Splits:
    """Packed: a micro-batch is its sequences end to end, with no padding."""
    return build_datasets(get_args(), num_samples)


def model_provider() -> AFTStage:
    """The whole model, or this rank's stage of it."""
    return AFTStage()


def forward_step(data_iterator: Iterator[Packed], model: AFTStage, input_tensor: Tensor | None) -> Tensor | Sums:
    batch = next(data_iterator)
    states = model.encode(batch, input_tensor)
    if not mpu.is_pipeline_last_stage():
        return states
    losses, hits = model.score(states, batch["labels"])
    if "weights" in batch.tensors:  # a frequency penalty
        return Sums({"penalized loss": losses @ batch["weights"]}, {"lm loss": losses.sum(), "accuracy": hits.sum()})
    return Sums({"lm loss": losses.sum()}, {"accuracy": hits.sum()})


def make_callbacks() -> list[Callback]:
    return [SampleReplies()]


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
