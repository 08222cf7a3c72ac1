"""BERT (Devlin et al. 2019), post-norm as published or pre-norm, with learned or rotary positions."""

import torch
from torch import Tensor, nn

from megalite.config import Config, get_args
from megalite.data.samples import Packed
from megalite.data.sources import tokenizer_of
from megalite.kernels.sequences import rotary_angles, rotate, self_attention
from megalite.messages import UserError
from megalite.model.context import Context
from megalite.model.msa_model import bert_extended_attention_mask
from megalite.model.token_stage import TokenStage
from megalite.model.transformer import Attention, Branch, Dropout, Layer, MaskedHead, Norm, dense, leave, table

__all__ = ["bert_extended_attention_mask"]

_MASKED_IN_TRAINING = 0.15 * 0.8  # the share of [MASK] that ESM-2's rescaling assumes


class SelfAttention(Attention):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.size, self.frequencies = config.hidden_size // config.num_attention_heads, list[float]()
        if config.position_embedding_type == "rope":
            if self.size % 2:
                raise UserError(f"rotary positions need an even head size, not {self.size}. Change the heads.")
            self.frequencies = config.rotary_frequencies or [1e4 ** (-i / self.size) for i in range(0, self.size, 2)]

    def forward(self, x: Tensor, context: Context, keep: Tensor | None) -> Branch:
        q, k, v = self.project(x, context).unflatten(1, (self.heads, 3, self.size)).unbind(2)
        if self.frequencies:
            if "angles" not in context.cache:
                context.cache["angles"] = rotary_angles(context.ragged.positions, self.frequencies)
            q, k = rotate(q, *context.cache["angles"]), rotate(k, *context.cache["angles"])
        return leave(self.out, self_attention(q, k, v, context.ragged, self.dropout).flatten(1), context, keep)


class BertEmbedding(nn.Module):
    """All but the token table, which the head shares."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        learned = config.position_embedding_type == "learned_absolute"
        self.positions = table(config, config.max_position_embeddings) if learned else None
        self.types = table(config, config.num_tokentypes) if config.num_tokentypes else None
        self.norm, self.dropout = Norm(config) if config.bert_norm == "post" else nn.Identity(), Dropout(config)
        self.mask = tokenizer_of(config).mask if config.token_dropout else None

    def forward(self, x: Tensor, batch: Packed, context: Context) -> Tensor:
        ragged = context.ragged
        if self.mask is not None:
            shown = (batch["tokens"] != self.mask).float()
            counts = shown.new_zeros(len(ragged.lengths)).index_add_(0, ragged.owners, shown)
            scales = (1 - _MASKED_IN_TRAINING) * ragged.bounds.diff() / counts.clamp(min=1)
            x = x * (shown * scales[ragged.owners]).to(x.dtype)[:, None]
        if self.positions is not None:
            if max(ragged.lengths) > (most := self.positions.num_embeddings):
                raise UserError(f"a sequence has {max(ragged.lengths)} tokens, and the model takes {most}. Shorten it.")
            x = x + self.positions(ragged.positions)
        if self.types is not None:
            x = x + (self.types(batch["types"]) if "types" in batch.tensors else self.types.weight[0])
        return self.dropout(self.norm(x), context.keys)


class EncoderStage(TokenStage):
    """BERT without its heads."""

    shape_flags = (
        *TokenStage.shape_flags,
        *("num_attention_heads", "bert_norm", "position_embedding_type", "token_dropout", "num_tokentypes"),
        "rotary_frequencies",
    )

    def __init__(self, config: Config, parallel_output: bool = True) -> None:
        if config.num_tokentypes is None:
            config.num_tokentypes = 2
        super().__init__(config, parallel_output)
        if self.first:
            self.build("embedding", lambda: BertEmbedding(config))
        if self.last:
            self.norm = Norm(config) if config.bert_norm == "pre" else nn.Identity()

    def make_layer(self, index: int) -> nn.Module:
        return Layer(self.config, SelfAttention(self.config), self.config.bert_norm == "post")

    def mixing_cost(self, shape: tuple[int, ...]) -> float:
        return shape[0] * (4 * self.config.hidden_size + 2 * shape[0])


class BertStage(EncoderStage):
    """Whichever part of the model this rank holds. Arguments that are left out follow the flags and the data."""

    kind = "bert"
    task_flags = ("seq_length", "sentence_task")

    def __init__(
        self,
        num_tokentypes: int | None = None,
        add_binary_head: bool | None = None,
        parallel_output: bool = True,
        *,
        config: Config | None = None,
    ) -> None:
        config = config or get_args()
        if num_tokentypes is not None:
            config.num_tokentypes = num_tokentypes
        super().__init__(config, parallel_output)
        self.has_binary_head = bool(config.sentence_task) if add_binary_head is None else add_binary_head
        if self.last:
            self.build("head", lambda: MaskedHead(config, self.vocab_size))
        if self.last and self.has_binary_head:
            self.pooler = self.build("pooler", lambda: dense(config, config.hidden_size))
            self.binary = self.build("binary", lambda: dense(config, 2))

    def binary_logits(self, states: Tensor) -> Tensor:
        """From the states of `[CLS]`, fp32 `[samples, 2]`."""
        return self.binary(self.pooler(states).tanh()).float()

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        tokentype_ids: Tensor | None = None,
        lm_labels: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        """Tokens `[b, s]` on the first stage, else hidden states. `attention_mask` is `[b, s]`, 1 for a real token.

        Before the last stage, the result is hidden states. The last gives the loss `[b, s]`, or without labels the
        logits, and the binary head's logits or None.
        """
        lengths, real = [x.shape[1]] * len(x), None
        if attention_mask is not None:
            mask = ~attention_mask[:, 0].diagonal(0, 1, 2) if attention_mask.ndim == 4 else attention_mask > 0
            lengths, real = mask.sum(1).tolist(), mask.flatten().nonzero().squeeze(1)
        inputs = {"tokens": x} | ({} if tokentype_ids is None else {"types": tokentype_ids}) if self.first else {}
        starts = torch.tensor([0, *lengths[:-1]], device=x.device).cumsum(0) if self.has_binary_head else None
        result, states = self.call(x, Packed(inputs, [(length,) for length in lengths], {}), lm_labels, real, starts)
        return (result, self.binary_logits(states) if self.has_binary_head else None) if self.last else result


class BertModel(BertStage):
    ends = (True, True)


class BertModelFirstStage(BertStage):
    ends = (True, False)


class BertModelIntermediateStage(BertStage):
    ends = (False, False)


class BertModelLastStage(BertStage):
    ends = (False, True)
