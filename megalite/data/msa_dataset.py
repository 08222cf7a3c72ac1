"""Samples for the MSA Transformer: some rows and columns of one alignment, masked."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from megalite.config import Config
from megalite.data.alignments import from_item, item_width
from megalite.data.generated import generate_alignments
from megalite.data.helpers import native
from megalite.data.indexed import Corpus
from megalite.data.samples import Order, Packed, Samples, pack_tokens
from megalite.data.splits import Datasets, build_splits, megatron_config
from megalite.messages import UserError, count, notice

FAIR_ESM_SHIFT = 2  # fair-esm's positions start here; --fake-input and the model's table allow for it


def position_offset(start: int, columns: int, config: Config) -> int:
    """A crop from the far end of a long protein takes the last positions that the table has."""
    return max(0, min(start, config.max_position_embeddings - columns - FAIR_ESM_SHIFT * config.fake_input))


def pack_alignments(
    texts: Sequence[np.ndarray], offsets: Sequence[int], config: Config, labels: Sequence[np.ndarray] | None = None
) -> Packed:
    """Each text is `[rows, columns]`, with `[CLS]` in column 0. Beside `tokens` come their `positions` and `rows`."""
    rows, columns = zip(*(np.indices(text.shape) for text in texts), strict=True)
    shift = FAIR_ESM_SHIFT * config.fake_input
    positions = [ids + offset * (ids > 0) + shift for ids, offset in zip(columns, offsets, strict=True)]
    return pack_tokens({"tokens": texts, "positions": positions, "rows": rows}, labels)


class MSASamples(Samples):
    one_per_call = True

    def __init__(self, corpus: Corpus, documents: range, order: Order, config: Config) -> None:
        self.corpus, self.order, self.config = corpus, order, config
        self.items: Sequence[int] = range(corpus.bounds[documents.start], corpus.bounds[documents.stop])
        if config.attention_save:
            self.max_length, self.mask_prob = min(config.eval_max_length, config.max_position_embeddings), 0.0
            fitting = [item for item in self.items if item_width(corpus[item]) < self.max_length]
            if skipped := len(self.items) - len(fitting):
                notice(f"skipping {count(skipped, 'alignment')} over {self.max_length} wide (--eval-max-length).")
            self.items = fitting
        else:
            self.max_length, self.mask_prob = min(config.max_length, config.max_tokens), config.mask_prob
        super().__init__(len(self.items), corpus.fingerprint_of(documents))
        if self.items:
            self[0]  # data of another kind fails here, before any training

    def _item(self, index: int) -> int:
        return self.items[self.order.item(index, self.num_items)]

    def cost(self, index: int) -> float:
        config, item = self.config, self.corpus[self._item(index)]
        columns = min((width := max(1, item_width(item))) + 1, self.max_length)
        rows = max(1, min(len(item) // width, config.max_aligns, config.max_tokens // columns))
        return rows * columns * (8 * config.hidden_size + rows + columns)

    def alignment(self, index: int) -> np.ndarray:
        """The whole alignment that sample `index` is a part of."""
        return from_item(self.corpus[self._item(index)])

    def name(self, index: int) -> str:
        return self.corpus.name(self._item(index))

    def __getitem__(self, index: int) -> dict[str, Any]:
        config, item = self.config, self.corpus[self._item(index)]
        limits = self.max_length, config.max_aligns, config.max_tokens
        try:
            tokens, labels, start = native.build_msa_sample(
                item, self.order.sample_key(index), *limits, config.msa_shuffle, self.mask_prob
            )
        except ValueError as error:
            raise UserError(
                f"{self.corpus.label}: {self.name(index)} is no alignment: {error}. Preprocess alignment files for "
                "this model."
            ) from None
        rows, columns = tokens.shape
        scored = labels >= 0
        return {
            "text": tokens,
            "labels": labels,
            "loss_mask": scored.astype(np.int64),
            "raw_msa_sample": np.where(scored, labels, tokens)[:, 1:],
            "offset": position_offset(start, columns, config),
            "msa_aligns": rows,
            "msa_length": columns,
        }

    def pack(self, samples: Sequence[dict[str, Any]]) -> Packed:
        texts, offsets, labels = ([sample[name] for sample in samples] for name in ("text", "offset", "labels"))
        packed = pack_alignments(texts, offsets, self.config, labels)
        packed.counts = dict.fromkeys(("lm loss", "masked accuracy"), len(packed["scored"]))
        return packed


def build_datasets(config: Config, sizes: Sequence[int], packed: bool = True) -> Datasets:
    """The training, validation and test sets that `config` describes; None for one that has no data."""
    if "seq_length" in config.given:
        notice("--seq-length has no effect on alignments: --max-tokens, --max-length and --max-aligns size them.")
    if config.micro_batch_size > 1 and not packed:
        notice("this script takes one alignment a call, so --micro-batch-size only sets the default global batch.")
    for limit, table in [("max-length", "max-position-embeddings"), ("max-aligns", "max-row-embeddings")]:
        wanted, size = (getattr(config, name.replace("-", "_")) for name in (limit, table))
        if wanted > size:
            raise UserError(f"--{limit} {wanted} exceeds the model's table, --{table} {size}. Lower it to {size}.")
    return build_splits(config, partial(MSASamples, config=config), generate_alignments, sizes, packed)


def build_train_valid_test_datasets(
    data_prefix: Sequence[str] | str | None,
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    masked_lm_prob: float,
    seed: int,
    skip_warmup: bool,
) -> Datasets:
    """Protein-MSA's builder, one alignment a batch. `data_impl` and `seq_length` have no effect here."""
    config = megatron_config(data_prefix, splits_string, seed, skip_warmup, mask_prob=masked_lm_prob, model_type="msa")
    return build_datasets(config, train_valid_test_num_samples, packed=False)
