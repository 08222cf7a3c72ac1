"""The network: post-norm as published or pre-norm, with learned or rotary positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from megalite.config.args import Config, settings_of
from megalite.config.groups import NetworkSettings
from megalite.config.settings import Settings
from megalite.data.tokenizing import choose_tokenizer
from megalite.kernels.attention import Backend, attention
from megalite.kernels.compiler import call_compiled
from megalite.kernels.rotary import Rotation
from megalite.kernels.sequences import Sequences, make_runs
from megalite.model.bert.settings import BertTaskSettings, EncoderSettings
from megalite.nn import recording
from megalite.nn.blocks import (
    Attention,
    Dropout,
    MaskedHead,
    MixerLayer,
    Norm,
    check_length,
    norm_and_drop,
    rotary_frequencies,
)
from megalite.nn.context import Context, select
from megalite.nn.costs import Costs
from megalite.nn.linear import make_dense, make_table
from megalite.nn.token_stage import ATTENTION_FLAGS, TokenStage

_MASKED_IN_TRAINING = 0.15 * 0.8  # the share of [MASK] that ESM-2's rescaling assumes


class BertCosts(Costs):
    def count_scored(self) -> int:
        return self.count_masked(self.settings.network.seq_length - 2)


@dataclass(kw_only=True)
class EncoderContext(Context):
    runs: Tensor
    backend: Backend
    rotation: Rotation | None


class SelfAttention(Attention):
    def forward(self, x: Tensor, context: EncoderContext, keep: Tensor | None) -> Tensor:
        q, k, v = self.split_heads(self.qkv(context.enter(x)), context.rotation)
        if recording.maps is not None:
            for own_q, own_k in zip(context.split(q), context.split(k), strict=True):
                logits = torch.einsum("ihd,jhd->hij", own_q, own_k).float() / self.head_size**0.5
                recording.maps.append(logits.softmax(-1))
        mixed = attention(q, k, v, context.runs, context.backend, self.dropout)
        return self.out(select(keep, mixed.flatten(1)), context)


class BertEmbedding(nn.Module):
    """All but the token table, which the head shares."""

    def __init__(self, network: NetworkSettings, encoder: EncoderSettings, dropped_token: int | None) -> None:
        super().__init__()
        self.positions = None if network.is_rotary else make_table(network, network.max_position_embeddings)
        self.types = make_table(network, encoder.num_tokentypes) if encoder.num_tokentypes else None
        self.norm = Norm(network) if encoder.bert_norm == "post" else None
        self.dropout = Dropout(network)
        self.dropped_token = dropped_token

    def forward(self, x: Tensor, inputs: Mapping[str, Tensor], context: EncoderContext) -> Tensor:
        sequences = Sequences.of(context.runs, context.device)
        if self.dropped_token is not None:
            x = x * _token_dropout_scales(inputs["tokens"] != self.dropped_token, sequences).to(x.dtype)[:, None]
        if self.positions is not None:
            check_length(sequences.longest, self.positions)
            x = x + self.positions(sequences.positions)
        if self.types is not None:
            x = x + (self.types(inputs["types"]) if "types" in inputs else self.types.weight[0])
        return call_compiled(norm_and_drop, x, self.norm, self.dropout, context.keys)


def _token_dropout_scales(is_shown: Tensor, sequences: Sequences) -> Tensor:
    """0 for `[MASK]`. The other tokens of a sequence are scaled as if the usual share of it had been masked."""
    shown = is_shown.float()
    counts = shown.new_zeros(len(sequences)).index_add_(0, sequences.owners, shown)
    scales = (1 - _MASKED_IN_TRAINING) * sequences.bounds.diff() / counts.clamp(min=1)
    return shown * scales[sequences.owners]


class EncoderStage(TokenStage):
    """BERT without its heads."""

    shape_flags = (
        *TokenStage.shape_flags,
        *ATTENTION_FLAGS,
        "bert_norm",
        "token_dropout",
        "num_tokentypes",
        "rotary_frequencies",
    )
    optional_parts: ClassVar[tuple[str, ...]] = ("head", "output", "pooler", "binary")

    def __init__(self, settings: Settings, parallel_output: bool = True) -> None:
        if settings[EncoderSettings].num_tokentypes is None:
            settings = settings.replace(num_tokentypes=2)
        super().__init__(settings, BertCosts, parallel_output)
        encoder = settings[EncoderSettings]
        self.frequencies = encoder.rotary_frequencies or rotary_frequencies(settings.network)
        if self.first:
            dropped_token = choose_tokenizer(self.settings).mask if encoder.token_dropout else None
            self.build("embedding", lambda: BertEmbedding(settings.network, encoder, dropped_token))
        if self.last:
            self.norm = Norm(settings.network) if encoder.bert_norm == "pre" else nn.Identity()

    def make_layer(self, index: int) -> nn.Module:
        network = self.settings.network
        return MixerLayer(network, SelfAttention(network), post_norm=self.settings[EncoderSettings].bert_norm == "post")

    def context(self, shapes: Sequence[tuple[int, ...]], device: torch.device) -> EncoderContext:
        runs = make_runs(length for (length,) in shapes)
        rotation = Rotation.of(Sequences.of(runs, device).positions, self.frequencies) if self.frequencies else None
        keys = self.draw_dropout_keys(shapes, device)
        return EncoderContext(shapes, keys, device, runs=runs, backend=self.choose_attention(device), rotation=rotation)


class BertStage(EncoderStage):
    """Whichever part of the model this rank holds. Arguments that are left out follow the flags and the data."""

    kind = "bert"
    task_flags = ("seq_length", "sentence_task", "sentence_pooling", "normalize_embeddings")

    def __init__(
        self,
        num_tokentypes: int | None = None,
        add_binary_head: bool | None = None,
        parallel_output: bool = True,
        pre_process: bool | None = None,
        post_process: bool | None = None,
        *,
        config: Config | Settings | None = None,
    ) -> None:
        if pre_process is not None or post_process is not None:
            self.ends = (pre_process is not False, post_process is not False)
        settings = settings_of(config)
        if num_tokentypes is not None:
            settings = settings.replace(num_tokentypes=num_tokentypes)
        super().__init__(settings, parallel_output)
        network = settings.network
        has_task = bool(settings[BertTaskSettings].sentence_task)
        self.has_binary_head = has_task if add_binary_head is None else add_binary_head
        if self.last:
            self.build("head", lambda: MaskedHead(network, self.vocab_size))
        if self.last and self.has_binary_head:
            self.pooler = self.build("pooler", lambda: make_dense(network, network.hidden_size))
            self.binary = self.build("binary", lambda: make_dense(network, 2))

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
        lengths = [x.shape[1]] * len(x)
        real = None
        if attention_mask is not None:
            is_extended = attention_mask.ndim == 4
            is_real = ~attention_mask[:, 0].diagonal(0, 1, 2) if is_extended else attention_mask > 0
            lengths = is_real.sum(1).tolist()
            real = is_real.flatten().nonzero().squeeze(1)
        ids = {"tokens": x} if tokentype_ids is None else {"tokens": x, "types": tokentype_ids}
        starts = torch.tensor([0, *lengths[:-1]], device=x.device).cumsum(0) if self.has_binary_head else None
        output, cls_states = self.run_padded(x, ids, [(length,) for length in lengths], lm_labels, real, starts)
        if not self.last:
            return output
        has_weights = self.has_binary_head and self.binary is not None  # an imported model may have come without
        return output, self.binary_logits(cls_states) if has_weights else None


class BertModel(BertStage):
    ends = (True, True)


class BertModelFirstStage(BertStage):
    ends = (True, False)


class BertModelIntermediateStage(BertStage):
    ends = (False, False)


class BertModelLastStage(BertStage):
    ends = (False, True)
