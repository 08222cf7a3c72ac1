"""What our models share: a token table at one end, the head at the other, and the way between."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite import mpu
from megalite.config import Settings
from megalite.data.samples import Packed
from megalite.data.tokenizing import choose_tokenizer
from megalite.kernels.attention import Backend, choose_backend
from megalite.mpu import mappings
from megalite.mpu.cross_entropy import linear_cross_entropy
from megalite.mpu.opaque import as_length
from megalite.mpu.shards import mark_partial
from megalite.nn.blocks import Head, MaskedHead
from megalite.nn.context import Context, select
from megalite.nn.costs import Costs
from megalite.nn.linear import normal_init
from megalite.nn.stage import Stage

ATTENTION_FLAGS = ("num_attention_heads", "qk_layernorm", "position_embedding_type")  # more shape flags


class PaddedResult(NamedTuple):
    output: Tensor  # hidden states, losses or logits
    asked_states: Tensor


class TokenStage(Stage):
    """`encode` and `score` take packed micro-batches. Each model's `forward` is Megatron's call, on top of them."""

    shape_flags: ClassVar[tuple[str, ...]] = (
        "num_layers",
        "hidden_size",
        "ffn_hidden_size",
        "max_position_embeddings",
        "layernorm_epsilon",
        "padded_vocab_size",
        "normalization",
        "swiglu",
        "disable_bias_linear",
        "untie_embeddings_and_output_weights",
    )
    optional_parts: ClassVar[tuple[str, ...]] = ("head", "output")
    compiles_layers = True
    predicts_tokens: ClassVar[bool] = True

    embedding: nn.Module  # on the first stage: `embedding(token vectors, inputs, context)`
    norm: nn.Module  # on the last: the final norm
    head: Head
    input_tensor: Tensor | None = None

    def __init__(self, settings: Settings, costs: type[Costs], parallel_output: bool = True) -> None:
        vocab_size = settings.network.padded_vocab_size or 0
        if settings.tokenizer or not vocab_size:
            tokenizer = choose_tokenizer(settings)
            vocab_size = max(vocab_size, tokenizer.vocab_size)
            settings = settings.replace(tokenizer=tokenizer, padded_vocab_size=vocab_size)
        super().__init__(settings)
        self.vocab_size = vocab_size
        self.costs = costs(settings)
        self.parallel_output = parallel_output
        self.is_untied = settings.network.untie_embeddings_and_output_weights
        has_logits = self.last and self.predicts_tokens
        if self.first or (has_logits and not self.is_untied):
            self.tokens = self.build("tokens", self._make_table)
        if has_logits and self.is_untied:
            self.output = self.build("output", self._make_table)
        self.scatters_tokens = settings.layout.sequence_parallel and mpu.get_tensor_model_parallel_world_size() > 1
        if self.scatters_tokens:
            for parameter in self.layers.parameters():
                mark_partial(parameter)

    def _make_table(self) -> mpu.VocabParallelEmbedding:
        network = self.settings.network
        return mpu.VocabParallelEmbedding(self.vocab_size, network.hidden_size, normal_init(network))

    @property
    def output_table(self) -> mpu.VocabParallelEmbedding:
        return self.output if self.is_untied else self.tokens

    def choose_attention(self, device: torch.device) -> Backend:
        network = self.settings.network
        dropout = network.attention_dropout if self.training else 0.0
        return choose_backend(device, next(self.parameters()).dtype, network.head_size, dropout)

    def encode(self, batch: Packed, hidden: Tensor | None) -> Tensor:
        """`[tokens, hidden]`. The last stage gives its final states, of the batch's `scored` tokens if it has them."""
        context = self.context(batch.shapes, batch["tokens"].device if hidden is None else hidden.device)
        keep = batch.tensors.get("scored") if self.last else None
        hidden = self.run(batch.tensors, hidden, context, keep)
        self._count_layer_flops(batch, kept=len(hidden))
        return self.norm(hidden) if self.last else hidden

    def run(self, inputs: Mapping[str, Tensor], hidden: Tensor | None, context: Context, keep: Tensor | None) -> Tensor:
        """The embedding, if this stage has it, and the layers."""
        if hidden is None:
            hidden = self.embedding(self.tokens(inputs["tokens"]), inputs, context)
        if not self.scatters_tokens:
            return self.run_layers(hidden, context, keep)

        share = mappings.scatter_tokens(hidden)
        keys = None if context.keys is None else mappings.own_tokens(context.keys)
        context = dataclasses.replace(
            context, keys=keys, all_tokens=as_length(len(hidden)), own_tokens=as_length(len(share))
        )
        return select(keep, mappings.gather_tokens(self.run_layers(share, context), len(hidden), partial_use=False))

    def score(self, states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each label and the state in its place, the loss, and 1 if the model's first guess is right."""
        hidden = self.costs.hidden
        outputs = self.vocab_size + (hidden if isinstance(self.head, MaskedHead) else 0)
        self.flops += 6.0 * len(labels) * hidden * outputs
        x = mpu.copy_to_tensor_model_parallel_region(self.head(states[: len(labels)]))
        table = self.output_table
        return linear_cross_entropy(x, table.weight, self.head.bias, labels, table.ids.start)

    def logits(self, states: Tensor, gather: bool = True) -> Tensor:
        """`[states, vocabulary]`, or only this tensor rank's share of the vocabulary."""
        x = mpu.copy_to_tensor_model_parallel_region(self.head(states))
        share = F.linear(x, self.output_table.weight, self.head.bias)
        return mpu.gather_from_tensor_model_parallel_region(share, self.vocab_size) if gather else share

    def _count_layer_flops(self, batch: Packed, kept: int) -> None:
        costs = self.costs
        products = sum(self.passes) * sum(costs.layer_products(shape) for shape in batch.shapes)
        if self.settings.layout.context_parallel_size == 1 and not self.scatters_tokens:
            # The last layer's output projection and MLP ran on the kept tokens alone.
            each = costs.hidden**2 + costs.mlp_products
            products -= self.passes[-1] * (batch.num_tokens - kept) * each
        self.flops += 2.0 * products

    def set_input_tensor(self, input_tensor: Tensor | None) -> None:
        """Megatron's later way to give a stage its hidden states. The call then takes tokens on every stage."""
        self.input_tensor = input_tensor

    def run_padded(
        self,
        x: Tensor,
        ids: Mapping[str, Tensor],
        shapes: Sequence[tuple[int, ...]],
        labels: Tensor | None,
        real: Tensor | None = None,
        asked: Tensor | None = None,
    ) -> PaddedResult:
        """Megatron's call, on `[a, b]` tokens or `[a, b, hidden]` states, of which `real` indexes those to use.

        It gives hidden states, or on the last stage the loss of each token (0 where the label is -1) or, without
        labels, logits. Beside them come the final states of the tokens that `asked` indexes.
        """
        shape = x.shape[:2]
        batch = Packed({}, shapes, {})
        hidden = None
        if self.first:
            batch.tensors = {name: select(real, one.expand(shape).flatten()) for name, one in ids.items()}
        else:
            hidden = select(real, (x if self.input_tensor is None else self.input_tensor).flatten(0, 1))
            self.input_tensor = None
        if asked is None:
            asked = torch.zeros(0, dtype=torch.int64, device=x.device)

        if self.last and labels is not None:
            labels = select(real, labels.flatten())
            scored = (labels >= 0).nonzero().squeeze(1)
            batch.tensors["scored"] = torch.cat([scored, asked])
            states = self.encode(batch, hidden)
            losses, _ = self.score(states, labels[scored])
            output = losses.new_zeros(len(labels)).index_copy(0, scored, losses)
            asked_states = states[len(scored) :]
        else:
            states = self.encode(batch, hidden)
            output = self.logits(states, gather=not self.parallel_output) if self.last else states
            asked_states = states[asked]

        if real is not None:
            output = output.new_zeros(shape.numel(), *output.shape[1:]).index_copy(0, real, output)
        return PaddedResult(output.unflatten(0, shape), asked_states)


def extended_attention_mask(attention_mask: Tensor) -> Tensor:
    """From `[b, s]`, with 1 for a real token, to Megatron's bool `[b, 1, s, s]`, which is True where masked out."""
    real = attention_mask > 0.5
    return ~(real[:, None, :, None] & real[:, None, None, :])
