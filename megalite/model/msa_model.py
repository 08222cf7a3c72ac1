"""The MSA Transformer (Rao et al. 2021)."""

import torch
from torch import Tensor, nn

from megalite import mpu
from megalite.config import Config
from megalite.data.msa_dataset import FAIR_ESM_SHIFT
from megalite.data.samples import Packed
from megalite.kernels.axial import column_attention, tied_row_attention
from megalite.messages import UserError, notice
from megalite.model import transformer
from megalite.model.collector import Collector
from megalite.model.stage import Context, Stage
from megalite.model.transformer import MLP, Attention, Dropout, MaskedHead, Norm, normal, select, table
from megalite.tokenizer.protein import TOKENS


class RowAttention(Attention):
    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        assert self.qkv.bias is not None
        weights, multiple, outputs = (self.qkv.weight, self.qkv.bias, self.out.weight), 8 if x.is_cuda else 1, []
        for alignment in context.split(mpu.copy_to_tensor_model_parallel_region(x)):
            output, attention = tied_row_attention(alignment, *weights, self.heads, self.dropout, multiple)
            Collector.record(attention)
            outputs.append(output)
        return mpu.reduce_from_tensor_model_parallel_region(context.join(outputs)), self.out.bias


class ColumnAttention(Attention):
    def forward(self, x: Tensor, context: Context, keep: Tensor | None) -> tuple[Tensor, Tensor | None]:
        mixed = [column_attention(qkv, self.heads, self.dropout) for qkv in context.split(self.qkv(x)[0])]
        return self.out(select(keep, context.join(mixed)))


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
        branch, bias = self.mlp(normed)
        return self.mlp_dropout.add(x, branch, bias, keys)


class MSAEmbedding(nn.Module):
    """All but the token table, which the head shares."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.positions = table(config, config.max_position_embeddings + FAIR_ESM_SHIFT)
        self.rows = table(config, config.max_row_embeddings, scale=0.1)  # a row that training never reached is near 0
        self.norm, self.dropout = Norm(config), Dropout(config)

    def forward(self, embedded: Tensor, positions: Tensor, rows: Tensor, context: Context) -> Tensor:
        return self.dropout(self.norm(embedded + self.positions(positions) + self.rows(rows)), context.keys)


class MSAStage(Stage):
    """Whichever part of the model this rank holds. `encode` takes packed micro-batches, `forward` Megatron's call."""

    kind = "msa"
    shape_flags = (*transformer.SHAPE_FLAGS, "max_row_embeddings", "layernorm_epsilon", "fake_input")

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
        super().__init__(config)
        config, self.parallel_output = self.config, parallel_output
        if self.first or self.last:
            shape = len(TOKENS), config.hidden_size
            self.tokens = self.build("tokens", lambda: mpu.VocabParallelEmbedding(*shape, normal(config)))
        if self.first:
            self.embedding = self.build("embedding", lambda: MSAEmbedding(config))
        if self.last:
            self.norm = Norm(config)
            self.head = self.build("head", lambda: MaskedHead(config, len(TOKENS)))

    def make_layer(self, index: int) -> nn.Module:
        return MSALayer(self.config)

    def encode(self, batch: Packed, hidden: Tensor | None) -> Tensor:
        """`[tokens, hidden]`. The last stage gives its final states, of the batch's `scored` tokens if it has them."""
        context = self.context(batch.shapes, batch["tokens"].device if hidden is None else hidden.device)
        if hidden is None:
            hidden = self.embedding(self.tokens(batch["tokens"]), batch["positions"], batch["rows"], context)
        keep = batch.tensors.get("scored") if self.last else None
        hidden = self.run_layers(hidden, context, keep)
        self.flops += self._flops(batch, len(hidden))
        return self.norm(hidden) if self.last else hidden

    def score(self, states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each of the last stage's states, the loss, and 1 if the model's first guess is right."""
        return self.head.score(states, self.tokens, labels)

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
        rows, columns = shape = x.shape[0], x.shape[1]
        tensors = self._inputs(x, position_ids) if self.first else {}
        if self.last and lm_labels is not None:
            tensors["scored"] = (lm_labels.flatten() >= 0).nonzero().squeeze(1)
        states = self.encode(Packed(tensors, [shape], {}), None if self.first else x.flatten(0, 1))
        if not self.last:
            return states.unflatten(0, shape)
        if lm_labels is None:
            logits = self.head(states, self.tokens).unflatten(0, shape)
            if not self.parallel_output:
                logits = mpu.gather_from_tensor_model_parallel_region(logits, self.tokens.num_embeddings)
            return logits, None
        losses, _ = self.score(states, lm_labels.flatten()[tensors["scored"]])
        return losses.new_zeros(rows * columns).index_copy(0, tensors["scored"], losses).view(shape), None

    def _inputs(self, tokens: Tensor, position_ids: Tensor | None) -> dict[str, Tensor]:
        rows, columns = tokens.shape
        if position_ids is None:
            notice("the first stage got no position_ids, so positions count from 0, whatever the crop's offset.")
            position_ids = torch.arange(columns, device=tokens.device)
        row_ids = torch.arange(rows, device=tokens.device).unsqueeze(1)
        grids = {"tokens": tokens, "positions": position_ids, "rows": row_ids}
        return {name: ids.expand(rows, columns).flatten() for name, ids in grids.items()}

    def _flops(self, batch: Packed, outputs: int) -> float:
        """Forward and backward, in matmuls. What the last layer skips does not count."""
        width, mlp = self.config.hidden_size, 2 * self.config.ffn_hidden_size
        layer = sum(rows * columns * (8 * width + mlp + 2 * (rows + columns)) for rows, columns in batch.shapes)
        skipped = (batch.num_tokens - outputs) * (width + mlp)
        head = outputs * (width + self.tokens.num_embeddings) if self.last else 0
        return 6.0 * width * (len(self.layers) * layer - skipped + head)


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
