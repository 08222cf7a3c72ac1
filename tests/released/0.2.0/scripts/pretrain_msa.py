"""Pretrain an MSA Transformer or an MSA Pairformer. `--help` lists the flags; docs/api.md explains the functions."""

from collections.abc import Iterator

from torch import Tensor

from megalite import get_args, mpu
from megalite.data.samples import Packed
from megalite.data.splits import Splits
from megalite.model import MSAStage, PairformerStage
from megalite.model.msa.collector import DumpAttention
from megalite.model.msa.datasets import build_datasets
from megalite.model.msa.reports import ContactReports
from megalite.training import Callback, Result, Sums, pretrain

DEFAULTS = {"model_type": "msa"}


def train_valid_test_datasets_provider(num_samples: list[int]) -> Splits:
    """Packed: a micro-batch is several alignments end to end, and every rank builds its own copy."""
    return build_datasets(get_args(), num_samples)


def model_provider() -> MSAStage | PairformerStage:
    """The whole model, or this rank's stage of it."""
    return PairformerStage() if get_args().architecture == "pairformer" else MSAStage()


def forward_step(data_iterator: Iterator[Packed], model: MSAStage, input_tensor: Tensor | None) -> Tensor | Sums:
    batch = next(data_iterator)
    states = model.encode(batch, input_tensor)
    if not mpu.is_pipeline_last_stage():
        return states
    losses, hits = model.score(states, batch["labels"])
    return Sums(losses={"lm loss": losses.sum()}, metrics={"masked accuracy": hits.sum()})


def make_callbacks() -> list[Callback]:
    return [ContactReports(), DumpAttention()]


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
