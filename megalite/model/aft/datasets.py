"""AFT's training, validation and test sets."""

from collections.abc import Sequence

import numpy as np

from megalite.config import Config, Settings, get_args
from megalite.data.cache import cached_array
from megalite.data.generated import generate_text
from megalite.data.samples import Mixture, Order, Samples
from megalite.data.scripts import provide, provide_for_megatron
from megalite.data.sources import Share, open_shares
from megalite.data.splits import Provided, Splits, make_splits
from megalite.data.tokenizing import choose_tokenizer
from megalite.messages import UserError, notice
from megalite.model.aft.samples import AFTSample, AFTSamples, Pairs, Windows
from megalite.model.aft.settings import AFTSettings


def make_datasets(settings: Settings) -> Provided:
    aft = settings[AFTSettings]
    tokenizer = choose_tokenizer(settings)
    shares = open_shares(settings, tokenizer, lambda: generate_text(tokenizer))

    def make(share: Share, order: Order) -> AFTSamples:
        corpus = share.corpus
        if corpus.content in ("alignments", "records"):
            raise UserError(
                f"{corpus.label} holds {corpus.content}. This model takes text, sequences or dialogue pairs."
            )
        if corpus.content == "pairs":
            return Pairs(share, order, settings, tokenizer)
        if aft.score_reply_only:
            notice(f"--score-reply-only has no effect on {corpus.label}, which holds no pairs.")
        return Windows(share, order, settings, tokenizer)

    datasets = make_splits(shares, make, settings)
    if aft.frequency_penalty and datasets[0] is not None:
        _add_frequency_penalty(datasets[0], settings)
    has_pairs = any(share.corpus.content == "pairs" for split in shares.values() for share in split)
    return Provided(datasets, {"tokenizer": tokenizer, "dialogue": aft.dialogue or has_pairs})


def _add_frequency_penalty(train: Samples[AFTSample], settings: Settings) -> None:
    aft = settings[AFTSettings]
    parts = [part for part in (train.parts if isinstance(train, Mixture) else [train]) if isinstance(part, AFTSamples)]
    frequencies = []
    for part in parts:
        key = "targets", settings.network.seq_length, aft.score_reply_only, part.fingerprint
        frequencies.append(cached_array(settings.data, key, part.count_targets) / part.num_items)
    blend = train.weights if isinstance(train, Mixture) and train.weights else [part.num_items for part in parts]
    weights = penalty_weights(np.average(frequencies, 0, blend), aft.frequency_penalty)
    for part in parts:
        part.weights = weights


def penalty_weights(frequencies: np.ndarray, penalty: float) -> np.ndarray:
    """`1 - penalty * f / max f`, rescaled to a mean of 1 over the training set's tokens."""
    weights = 1 - penalty * frequencies / frequencies.max()
    return (weights * frequencies.sum() / (weights @ frequencies)).astype(np.float32)


def build_datasets(config: Config, sizes: Sequence[int], packed: bool = True) -> Splits:
    """The training, validation and test sets that `config` describes; None for one that has no data."""
    return provide(make_datasets, config, sizes, packed)


def build_train_valid_test_datasets(
    data_prefix: Sequence[str] | str | None,
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    seed: int,
    skip_warmup: bool,
) -> Splits:
    """Megatron's builder, with padded batches. `data_impl` has no effect here."""
    if get_args().frequency_penalty:
        notice("--frequency-penalty has no effect on a script that weights its own loss.")
    return provide_for_megatron(
        make_datasets,
        data_prefix,
        splits_string,
        train_valid_test_num_samples,
        skip_warmup,
        model_type="aft",
        seed=seed,
        seq_length=seq_length,
        frequency_penalty=0.0,
    )
