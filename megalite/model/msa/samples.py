"""A sample is some rows and columns of one alignment, masked."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from megalite.config import Settings
from megalite.config.groups import ROW_CHOICES
from megalite.data.alignments import from_item, item_width
from megalite.data.samples import UNSCORED, MegatronSample, Order, Packed, Samples, pack_tokens
from megalite.data.sources import Share
from megalite.formats.alignments import number_chains
from megalite.formats.proteins import CLS
from megalite.inference.proteins import Piece
from megalite.messages import UserError, count, notice
from megalite.model.msa.settings import MSASettings
from megalite.native import native


class MSASample(NamedTuple):
    tokens: np.ndarray  # `[rows, columns]`, with `[CLS]` in column 0
    labels: np.ndarray
    offset: int  # of its positions
    chains: np.ndarray  # of each residue

    @property
    def unmasked(self) -> np.ndarray:
        """Without `[CLS]`."""
        return np.where(self.labels == UNSCORED, self.tokens, self.labels)[:, 1:]


def position_offset(start: int, columns: int, settings: Settings) -> int:
    """A crop from the far end of a long protein takes the last positions that the table has."""
    room = settings.network.max_position_embeddings - columns - settings[MSASettings].position_shift
    return max(0, min(start, room))


def pack_alignments(
    alignments: Sequence[np.ndarray],
    offsets: Sequence[int],
    shift: int,
    labels: Sequence[np.ndarray] | None = None,
    chains: Sequence[np.ndarray] = (),
) -> Packed:
    """Beside `tokens` come their `positions` and `rows`. If there is a complex, `chains` has each residue's chain."""
    rows = []
    positions = []
    for tokens, offset in zip(alignments, offsets, strict=True):
        depth, width = tokens.shape
        columns = np.arange(shift + offset, shift + offset + width)
        columns[0] = shift  # [CLS]
        rows.append(np.arange(depth).repeat(width))
        positions.append(columns[None].repeat(depth, 0))
    packed = pack_tokens({"tokens": alignments, "positions": positions, "rows": rows}, labels)
    if any(own[0] != own[-1] for own in chains):
        packed.tensors["chains"] = torch.from_numpy(np.concatenate(chains))
    return packed


def pack_window(piece: Piece, settings: Settings, scored: Sequence[int] = ()) -> Packed:
    """Unmasked. The last layer finishes only the query's `scored` columns, counted in the window."""
    rows, window, chains = piece
    tokens = np.pad(rows[:, window], ((0, 0), (1, 0)), constant_values=CLS)
    offset = position_offset(window.start, tokens.shape[1], settings)
    packed = pack_alignments([tokens], [offset], settings[MSASettings].position_shift, chains=[chains[window]])
    packed.tensors["scored"] = 1 + torch.tensor(scored, dtype=torch.int64)
    return packed


class MSASamples(Samples[MSASample]):
    one_per_call = True

    def __init__(self, share: Share, order: Order, settings: Settings) -> None:
        corpus = share.corpus
        documents = share.documents
        self.corpus = corpus
        self.order = order
        self.settings = settings
        self.msa = settings[MSASettings]
        self.items: Sequence[int] = range(corpus.bounds[documents.start], corpus.bounds[documents.stop])
        self.max_length = min(self.msa.max_length, self.msa.max_tokens)
        self.row_choice = ROW_CHOICES.index(self.msa.chosen_rows)
        self.mask_prob = settings.data.mask_prob
        if self.msa.attention_save:
            self._take_whole_alignments()
        super().__init__(len(self.items), corpus.fingerprint_of(documents))
        if self.items:
            self.make_sample(0)  # data of another kind fail here, before any training

    def _take_whole_alignments(self) -> None:
        self.max_length = min(self.msa.eval_max_length, self.settings.network.max_position_embeddings)
        self.mask_prob = 0.0
        fitting = [item for item in self.items if item_width(self.corpus[item]) < self.max_length]
        skipped = len(self.items) - len(fitting)
        if skipped:
            notice(f"skipping {count(skipped, 'alignment')} over {self.max_length} wide (--eval-max-length).")
        self.items = fitting

    def _item(self, index: int) -> int:
        return self.items[self.order.item(index, self.num_items)]

    def cost(self, index: int) -> float:
        item = self.corpus[self._item(index)]
        width = max(1, item_width(item))
        columns = min(width + 1, self.max_length)
        rows = max(1, min(len(item) // width, self.msa.max_aligns, self.msa.max_tokens // columns))
        return rows * columns * (8 * self.settings.network.hidden_size + rows + columns)

    def whole_alignment(self, index: int) -> np.ndarray:
        return from_item(self.corpus[self._item(index)])

    def name(self, index: int) -> str:
        return self.corpus.name(self._item(index))

    def chains(self, index: int) -> np.ndarray:
        """Of each column of the whole alignment."""
        item = self._item(index)
        return number_chains(self.corpus.chain_lengths(item), item_width(self.corpus[item]))

    def make_sample(self, index: int) -> MSASample:
        item = self.corpus[self._item(index)]
        key = self.order.sample_key(index)
        msa = self.msa
        try:
            tokens, labels, start = native.build_msa_sample(
                item, key, self.max_length, msa.max_aligns, msa.max_tokens, self.row_choice, self.mask_prob
            )
        except ValueError as error:
            raise UserError(
                f"{self.corpus.label}: {self.name(index)} is no alignment: {error}. Preprocess alignment files for "
                "this model."
            ) from None
        if msa.score_query_only:
            labels[1:] = UNSCORED
        columns = tokens.shape[1]
        chains = self.chains(index)[start : start + columns - 1]
        return MSASample(tokens, labels, position_offset(start, columns, self.settings), chains)

    def pack(self, samples: Sequence[MSASample]) -> Packed:
        tokens, labels, offsets, chains = zip(*samples, strict=True)
        packed = pack_alignments(tokens, offsets, self.msa.position_shift, labels, chains)
        packed.counts = dict.fromkeys(("lm loss", "masked accuracy"), len(packed["scored"]))
        return packed

    def to_megatron(self, sample: MSASample) -> MegatronSample:
        rows, columns = sample.tokens.shape
        return {
            "text": sample.tokens,
            "labels": sample.labels,
            "loss_mask": (sample.labels != UNSCORED).astype(np.int64),
            "raw_msa_sample": sample.unmasked,
            "offset": sample.offset,
            "msa_aligns": rows,
            "msa_length": columns,
        }
