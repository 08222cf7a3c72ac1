"""The MSA Transformer's training, validation and test sets."""

from collections.abc import Sequence
from functools import partial

from megalite.config import Config, Settings
from megalite.data.generated import generate_alignments
from megalite.data.scripts import provide, provide_for_megatron
from megalite.data.sources import open_shares
from megalite.data.splits import Provided, Splits, make_splits
from megalite.data.tokenizing import choose_tokenizer
from megalite.messages import UserError, notice
from megalite.model.msa.samples import MSASamples
from megalite.model.msa.settings import MSASettings


def make_datasets(settings: Settings, packed: bool = True) -> Provided:
    _check_sizes(settings)
    if settings.length.micro_batch_size > 1 and not packed:
        notice("this script takes one alignment a call, so --micro-batch-size only sets the default global batch.")
    tokenizer = choose_tokenizer(settings)
    shares = open_shares(settings, tokenizer, generate_alignments)
    return Provided(make_splits(shares, partial(MSASamples, settings=settings), settings), {"tokenizer": tokenizer})


def _check_sizes(settings: Settings) -> None:
    if "seq_length" in settings.given:
        notice("--seq-length has no effect on alignments: --max-tokens, --max-length and --max-aligns size them.")
    msa = settings[MSASettings]
    for limit, wanted, table, size in [
        ("--max-length", msa.max_length, "--max-position-embeddings", settings.network.max_position_embeddings),
        ("--max-aligns", msa.max_aligns, "--max-row-embeddings", msa.max_row_embeddings),
    ]:
        if wanted > size:
            raise UserError(f"{limit} {wanted} exceeds the model's table, {table} {size}. Lower it to {size}.")


def build_datasets(config: Config, sizes: Sequence[int], packed: bool = True) -> Splits:
    """The training, validation and test sets that `config` describes; None for one that has no data."""
    return provide(partial(make_datasets, packed=packed), config, sizes, packed)


def build_train_valid_test_datasets(
    data_prefix: Sequence[str] | str | None,
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    masked_lm_prob: float,
    seed: int,
    skip_warmup: bool,
) -> Splits:
    """Protein-MSA's builder, one alignment a batch. `data_impl` and `seq_length` have no effect here."""
    return provide_for_megatron(
        partial(make_datasets, packed=False),
        data_prefix,
        splits_string,
        train_valid_test_num_samples,
        skip_warmup,
        model_type="msa",
        seed=seed,
        mask_prob=masked_lm_prob,
    )
