"""The MSA Transformer (Rao et al. 2021)."""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor, nn

from megalite.config import Config, get_args
from megalite.data.msa_dataset import FAIR_ESM_SHIFT
from megalite.data.samples import Packed
from megalite.kernels.axial import column_attention, tied_row_attention
from megalite.messages import UserError, notice
from megalite.model.collector import Collector
from megalite.model.context import Context
from megalite.model.token_stage import TokenStage
from megalite.model.transformer import MLP, Attention, Branch, Dropout, MaskedHead, Norm, leave, select, table
from megalite.mpu.data import to_device
from megalite.mpu.grid import get_grid
from megalite.mpu.mappings import exchange_over_context, sum_over_context
from megalite.tokenizer.protein import TOKENS


class RowAttention(Attention):
    def forward(self, x: Tensor, context: Context) -> Branch:
        assert self.qkv.bias is not None
        weights, outputs = (self.qkv.weight, self.qkv.bias, self.out.weight), []
        options, total = (self.heads, self.dropout, 8 if x.is_cuda else 1), get_grid().context.all_reduce
        depths = context.depths or [rows for rows, _ in context.shapes]
        for alignment, depth in zip(context.split(context.enter(x)), depths, strict=True):
            output, attention = tied_row_attention(alignment, *weights, *options, depth, total)
            Collector.record(attention)
            outputs.append(output)
        return context.leave(context.join(outputs)), self.out.bias


class ColumnAttention(Attention):
    def forward(self, x: Tensor, context: Context, keep: Tensor | None) -> Branch:
        parts = context.split(self.project(x, context))
        if context.depths:
            mixed = list(map(self._across_ranks, parts, context.depths))
        else:
            mixed = [column_attention(qkv, self.heads, self.dropout) for qkv in parts]
        return leave(self.out, context.join(mixed), context, keep)

    def _across_ranks(self, qkv: Tensor, depth: int) -> Tensor:
        """Trade some rows of all the columns for all the rows of some columns, attend, and trade back."""
        axis, (rows, columns, size) = get_grid().context, qkv.shape
        widths = [len(axis.share(columns, rank)) for rank in range(axis.size)]
        sent = [rows * width for width in widths]
        received = [len(axis.share(depth, rank)) * widths[axis.rank] for rank in range(axis.size)]
        qkv = exchange_over_context(torch.cat([part.flatten(0, 1) for part in qkv.split(widths, 1)]), sent, received)
        mixed = column_attention(qkv.view(depth, widths[axis.rank], size), self.heads, self.dropout)
        parts = exchange_over_context(mixed, received, sent).split(sent)
        return torch.cat([part.view(rows, width, size // 3) for part, width in zip(parts, widths, strict=True)], 1)


class MSALayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.row_norm, self.row, self.row_dropout = Norm(config), RowAttention(config), Dropout(config)
        self.column_norm, self.column, self.column_dropout = Norm(config), ColumnAttention(config), Dropout(config)
        self.mlp_norm, self.mlp, self.mlp_dropout = Norm(config), MLP(config), Dropout(config)

    def forward(self, x: Tensor, context: Context, keep: Tensor | None = None) -> Tensor:
        """`x` is `[tokens, hidden]`. After the attention, only the tokens in `keep` go on."""
        keys = context.keys
        branch, bias = self.row(self.row_norm(x), context)
        x, normed = self.row_dropout.add_and_norm(x, branch, bias, keys, self.column_norm)
        branch, bias = self.column(normed, context, keep)
        x, keys = select(keep, x), None if keys is None else select(keep, keys)
        x, normed = self.column_dropout.add_and_norm(x, branch, bias, keys, self.mlp_norm)
        branch, bias = self.mlp(normed, context)
        return self.mlp_dropout.add(x, branch, bias, keys)


class MSAEmbedding(nn.Module):
    """All but the token table, which the head shares."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.positions = table(config, config.max_position_embeddings + FAIR_ESM_SHIFT)
        self.rows = table(config, config.max_row_embeddings, scale=0.1)  # a row that training never reached is near 0
        self.norm, self.dropout = Norm(config), Dropout(config)

    def forward(self, embedded: Tensor, batch: Packed, context: Context) -> Tensor:
        x = embedded + self.positions(batch["positions"]) + self.rows(batch["rows"])
        return self.dropout(self.norm(x), context.keys)


class MSAStage(TokenStage):
    """Whichever part of the model this rank holds."""

    kind = "msa"
    shape_flags = (*TokenStage.shape_flags, "num_attention_heads", "max_row_embeddings", "fake_input")
    task_flags = ("max_length", "max_tokens", "max_aligns")

    def __init__(
        self,
        num_tokentypes: int = 0,
        add_binary_head: bool = False,
        parallel_output: bool = True,
        *,
        config: Config | None = None,
    ) -> None:
        if num_tokentypes or add_binary_head:
            raise UserError("the MSA model has no token types or binary head: pass num_tokentypes=0, and no head.")
        config = config or get_args()
        config.padded_vocab_size = config.padded_vocab_size or len(TOKENS)
        super().__init__(config, parallel_output)
        if self.first:
            self.build("embedding", lambda: MSAEmbedding(config))
        if self.last:
            self.norm = Norm(config)
            self.build("head", lambda: MaskedHead(config, self.vocab_size))

    def make_layer(self, index: int) -> nn.Module:
        return MSALayer(self.config)

    def mixing_cost(self, shape: tuple[int, ...]) -> float:
        return math.prod(shape) * (8 * self.config.hidden_size + 2 * sum(shape))

    def run(self, batch: Packed, hidden: Tensor | None, context: Context, keep: Tensor | None) -> Tensor:
        """Under context parallelism a rank runs its own rows of each alignment, and all get the whole result."""
        axis = get_grid().context
        if axis.size == 1:
            return super().run(batch, hidden, context, keep)
        shapes, places = [], []
        for (depth, columns), start in zip(batch.shapes, context.ragged.starts, strict=False):
            shapes.append((len(rows := axis.share(depth)), columns))
            places.append(start + np.arange(rows.start * columns, rows.stop * columns))
        own = to_device(torch.from_numpy(np.concatenate(places)), context.device)
        keys, depths = None if context.keys is None else context.keys[own], [depth for depth, _ in batch.shapes]
        inputs = {name: batch[name][own] for name in ("tokens", "positions", "rows") if hidden is None}
        context = dataclasses.replace(context, shapes=shapes, keys=keys, depths=depths)
        part = super().run(Packed(inputs, shapes, {}), None if hidden is None else select(own, hidden), context, None)
        return sum_over_context(select(keep, part.new_zeros(batch.num_tokens, part.shape[1]).index_add(0, own, part)))

    def forward(
        self,
        x: Tensor,
        tokentype_ids: Tensor | None = None,
        lm_labels: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, None]:
        """One alignment: tokens `[rows, columns]` on the first stage, else hidden states `[rows, columns, hidden]`.

        Before the last stage, the result is hidden states. The last gives `(loss [rows, columns], None)`, with 0
        where the label is -1, or without labels `(logits, None)`.
        """
        if tokentype_ids is not None:
            raise UserError("the MSA model has no token types: pass tokentype_ids=None.")
        if x.ndim != (2 if self.first else 3):
            raise UserError(f"the MSA model takes one alignment, with no batch dimension, but got {list(x.shape)}.")
        (rows, columns), inputs = x.shape[:2], {}
        if self.first:
            if position_ids is None:
                notice("the first stage got no position_ids, so positions count from 0, whatever the crop's offset.")
                position_ids = torch.arange(columns, device=x.device)
            inputs = {"tokens": x, "positions": position_ids, "rows": torch.arange(rows, device=x.device)[:, None]}
        result = self.call(x, Packed(inputs, [(rows, columns)], {}), lm_labels)[0]
        return (result, None) if self.last else result


class MSAModel(MSAStage):
    ends = (True, True)


class MSAModelFirstStage(MSAStage):
    ends = (True, False)


class MSAModelIntermediateStage(MSAStage):
    ends = (False, False)


class MSAModelLastStage(MSAStage):
    ends = (False, True)


def bert_extended_attention_mask(attention_mask: Tensor) -> Tensor:
    """From `[b, s]`, with 1 for a real token, to Megatron's bool `[b, 1, s, s]`, which is True where masked out."""
    real = attention_mask > 0.5
    return ~(real[:, None, :, None] & real[:, None, None, :])
