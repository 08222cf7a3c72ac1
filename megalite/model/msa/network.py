"""The network: tied row attention, column attention and an MLP in each layer."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from megalite.config.args import Config, settings_of
from megalite.config.groups import NetworkSettings
from megalite.config.settings import Settings
from megalite.formats.proteins import TOKENS
from megalite.kernels.attention import attention
from megalite.kernels.compiler import call_compiled
from megalite.kernels.tied_rows import tied_row_attention
from megalite.messages import UserError, notice
from megalite.model.msa.context import AlignmentContext
from megalite.model.msa.costs import MSACosts
from megalite.model.msa.settings import FAIR_ESM_SHIFT, MSASettings
from megalite.mpu.mappings import sum_over_context
from megalite.mpu.shards import split_parameter
from megalite.nn import recording
from megalite.nn.blocks import MLP, Attention, Dropout, MaskedHead, Norm, norm_and_drop, rotary_frequencies
from megalite.nn.context import Context, select
from megalite.nn.linear import make_table
from megalite.nn.token_stage import ATTENTION_FLAGS, TokenStage

_BIAS_REACH = 32  # columns. All that are further apart share the last bias on their side.


class RowAttention(Attention):
    def __init__(self, network: NetworkSettings, has_distance_bias: bool) -> None:
        super().__init__(network)
        shape = network.num_attention_heads, 2 * _BIAS_REACH + 1
        self.distance_bias = split_parameter(torch.zeros(shape), dim=0) if has_distance_bias else None

    def forward(self, x: Tensor, context: AlignmentContext) -> Tensor:
        q, k, v = self.split_heads(self.qkv(context.enter(x)), context.rotation)
        mixed, maps = tied_row_attention(
            q, k, v, context.alignments, self.dropout, sum_over_context, self.distance_bias
        )
        if recording.maps is not None:
            recording.maps.extend(context.alignments.split_maps(maps, [columns for _, columns in context.shapes]))
        return self.out(mixed.flatten(1), context)


class ColumnAttention(Attention):
    def forward(self, x: Tensor, context: AlignmentContext, keep: Tensor | None) -> Tensor:
        qkv = self.qkv(context.enter(x))
        if context.trade:
            qkv = context.trade.to_columns(qkv)
        mixed = attention(*self.split_heads(qkv), context.columns, context.backend, self.dropout).flatten(1)
        if context.trade:
            mixed = context.trade.to_rows(mixed)
        return self.out(select(keep, mixed), context)


class MSALayer(nn.Module):
    def __init__(self, network: NetworkSettings, has_distance_bias: bool = False) -> None:
        super().__init__()
        self.row_norm = Norm(network)
        self.row = RowAttention(network, has_distance_bias)
        self.row_dropout = Dropout(network)
        self.column_norm = Norm(network)
        self.column = ColumnAttention(network)
        self.column_dropout = Dropout(network)
        self.mlp_norm = Norm(network)
        self.mlp = MLP(network)
        self.mlp_dropout = Dropout(network)

    def forward(self, x: Tensor, context: AlignmentContext, keep: Tensor | None = None) -> Tensor:
        """`x` is `[tokens, hidden]`. After the attention, only the tokens in `keep` go on."""
        x = self.row_dropout.add(x, self.row(self.row_norm(x), context), context.keys)
        keys = None if context.keys is None else select(keep, context.keys)
        x = self.column_dropout.add(select(keep, x), self.column(self.column_norm(x), context, keep), keys)
        return self.mlp_dropout.add(x, self.mlp(self.mlp_norm(x), context), keys)


class MSAEmbedding(nn.Module):
    """All but the token table, which the head shares."""

    def __init__(self, network: NetworkSettings, msa: MSASettings) -> None:
        super().__init__()
        table_size = network.max_position_embeddings + FAIR_ESM_SHIFT
        self.positions = None if network.is_rotary else make_table(network, table_size)
        self.rows = make_table(network, msa.max_row_embeddings, scale=0.1)  # a row that training never saw is near 0
        self.norm = Norm(network)
        self.dropout = Dropout(network)

    def forward(self, x: Tensor, inputs: Mapping[str, Tensor], context: Context) -> Tensor:
        if self.positions is not None:
            x = x + self.positions(inputs["positions"])
        x = x + self.rows(inputs["rows"])
        return call_compiled(norm_and_drop, x, self.norm, self.dropout, context.keys)


class MSAStage(TokenStage):
    """Whichever part of the model this rank holds."""

    kind = "msa"
    shape_flags: ClassVar[tuple[str, ...]] = (
        *TokenStage.shape_flags,
        *ATTENTION_FLAGS,
        "max_row_embeddings",
        "fake_input",
        "relative_position_bias",
    )
    task_flags: ClassVar[tuple[str, ...]] = ("max_length", "max_tokens", "max_aligns")

    def __init__(
        self,
        num_tokentypes: int = 0,
        add_binary_head: bool = False,
        parallel_output: bool = True,
        *,
        config: Config | Settings | None = None,
    ) -> None:
        if num_tokentypes or add_binary_head:
            raise UserError("the MSA model has no token types or binary head: pass num_tokentypes=0, and no head.")
        settings = settings_of(config)
        settings = settings.replace(padded_vocab_size=settings.network.padded_vocab_size or len(TOKENS))
        super().__init__(settings, MSACosts, parallel_output)
        self.frequencies = rotary_frequencies(settings.network)
        if self.first:
            self.build("embedding", lambda: MSAEmbedding(settings.network, settings[MSASettings]))
        if self.last:
            self.norm = Norm(settings.network)
        if self.last and self.predicts_tokens:
            self.build("head", lambda: MaskedHead(settings.network, self.vocab_size))

    def make_layer(self, index: int) -> nn.Module:
        return MSALayer(self.settings.network, self.settings[MSASettings].relative_position_bias)

    def context(self, shapes: Sequence[tuple[int, ...]], device: torch.device) -> AlignmentContext:
        keys = self.draw_dropout_keys(shapes, device)
        return AlignmentContext.of(shapes, keys, device, self.choose_attention(device), self.frequencies)

    def run(self, inputs: Mapping[str, Tensor], hidden: Tensor | None, context: Context, keep: Tensor | None) -> Tensor:
        """It takes and gives whole alignments, row by row, whatever the layers hold between."""
        assert isinstance(context, AlignmentContext)
        order = context.order
        if hidden is None:
            inputs = {name: select(order.sources, inputs[name]) for name in ("tokens", "positions", "rows")}
        else:
            hidden = order.apply(hidden)
        if keep is not None and not context.trade:
            return super().run(inputs, hidden, context, select(keep, order.places))
        own_rows = order.undo(super().run(inputs, hidden, context, None))
        return sum_over_context(select(keep, own_rows))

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
        if x.ndim != (2 if self.first or self.input_tensor is not None else 3):
            raise UserError(f"the MSA model takes one alignment, with no batch dimension, but got {list(x.shape)}.")
        rows, columns = x.shape[:2]
        if position_ids is None:
            if self.first:
                notice("the first stage got no position_ids, so positions count from 0, whatever the crop's offset.")
            position_ids = torch.arange(columns, device=x.device)
        ids = {"tokens": x, "positions": position_ids, "rows": torch.arange(rows, device=x.device)[:, None]}
        output = self.run_padded(x, ids, [(rows, columns)], lm_labels).output
        return (output, None) if self.last else output


class MSAModel(MSAStage):
    ends = (True, True)


class MSAModelFirstStage(MSAStage):
    ends = (True, False)


class MSAModelIntermediateStage(MSAStage):
    ends = (False, False)


class MSAModelLastStage(MSAStage):
    ends = (False, True)
