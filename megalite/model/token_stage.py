"""What our models share: a token table at one end, the same table as the head at the other, and the way between."""

import dataclasses
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite import mpu
from megalite.config import Config
from megalite.data.samples import Packed
from megalite.data.sources import tokenizer_of
from megalite.model.context import Context
from megalite.model.stage import Stage
from megalite.model.transformer import normal, select
from megalite.mpu import mappings
from megalite.mpu.cross_entropy import linear_cross_entropy
from megalite.mpu.shards import mark_partial


class TokenStage(Stage):
    """`encode` and `score` take packed micro-batches. Each model's `forward` is Megatron's call, on top of them."""

    shape_flags: ClassVar[tuple[str, ...]] = (
        *("num_layers", "hidden_size", "ffn_hidden_size", "max_position_embeddings"),
        *("layernorm_epsilon", "padded_vocab_size"),
    )
    predicts_tokens: ClassVar[bool] = True
    embedding: Any  # on the first stage: `embedding(token vectors, batch, context)`
    norm: Any  # on the last: the final norm
    head: Any  # and what comes before the tied table, with a `bias`

    def __init__(self, config: Config | None, parallel_output: bool = True) -> None:
        super().__init__(config)
        config, self.parallel_output = self.config, parallel_output
        self.vocab_size = config.padded_vocab_size = config.padded_vocab_size or tokenizer_of(config).vocab_size
        if self.first or (self.last and self.predicts_tokens):
            shape = self.vocab_size, config.hidden_size
            self.tokens = self.build("tokens", lambda: mpu.VocabParallelEmbedding(*shape, normal(config)))
        self.scatters = config.sequence_parallel and mpu.get_tensor_model_parallel_world_size() > 1
        for parameter in self.layers.parameters() if self.scatters else []:
            mark_partial(parameter)

    def encode(self, batch: Packed, hidden: Tensor | None) -> Tensor:
        """`[tokens, hidden]`. The last stage gives its final states, of the batch's `scored` tokens if it has them."""
        context = self.context(batch.shapes, batch["tokens"].device if hidden is None else hidden.device)
        hidden = self.run(batch, hidden, context, batch.tensors.get("scored") if self.last else None)
        width, mlp = self.config.hidden_size, 2 * self.config.ffn_hidden_size
        cuts_early = self.config.context_parallel_size == 1 and not self.scatters  # before the last layer's MLP
        skipped = (batch.num_tokens - len(hidden)) * (width + mlp) if cuts_early else 0
        layer = batch.num_tokens * mlp + sum(map(self.mixing_cost, batch.shapes))
        passes = [3 if next(one.parameters()).requires_grad else 1 for one in self.layers.values()]  # backward is two
        self.flops += 2.0 * width * (sum(passes) * layer - passes[-1] * skipped)
        return self.norm(hidden) if self.last else hidden

    def mixing_cost(self, shape: tuple[int, ...]) -> float:
        """A sample's multiply-adds in one layer outside the MLP, divided by the hidden size."""
        raise NotImplementedError

    def run(self, batch: Packed, hidden: Tensor | None, context: Context, keep: Tensor | None) -> Tensor:
        if hidden is None:
            hidden = self.embedding(self.tokens(batch["tokens"]), batch, context)
        if not self.scatters:
            return self.run_layers(hidden, context, keep)
        keys = None if context.keys is None else mappings.own_tokens(context.keys)
        context = dataclasses.replace(context, keys=keys, scattered=True)
        share = self.run_layers(mappings.scatter_tokens(hidden), context)
        return select(keep, mappings.gather_tokens(share, len(hidden), partial_use=False))

    def score(self, states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each label and the state in its place, the loss, and 1 if the model's first guess is right."""
        width = self.config.hidden_size
        self.flops += 6.0 * width * len(labels) * (self.vocab_size + width * hasattr(self.head, "dense"))
        x = mpu.copy_to_tensor_model_parallel_region(self.head(states[: len(labels)]))
        return linear_cross_entropy(x, self.tokens.weight, self.head.bias, labels, self.tokens.ids.start)

    def logits(self, states: Tensor, gather: bool = True) -> Tensor:
        """`[states, vocabulary]`, or only this tensor rank's share of the vocabulary."""
        x = mpu.copy_to_tensor_model_parallel_region(self.head(states))
        share = F.linear(x, self.tokens.weight, self.head.bias)
        return mpu.gather_from_tensor_model_parallel_region(share, self.vocab_size) if gather else share

    def call(
        self, x: Tensor, batch: Packed, labels: Tensor | None, real: Tensor | None = None, also: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Megatron's call, on `[a, b]` tokens or `[a, b, hidden]` states, of which `real` indexes those to use.

        It gives hidden states, or on the last stage the loss of each token (0 where the label is -1) or, without
        labels, logits. The second result is the final states of the tokens that `also` indexes.
        """
        shape = x.shape[:2]
        if self.first:
            batch.tensors = {name: select(real, ids.expand(shape).flatten()) for name, ids in batch.tensors.items()}
        also = torch.zeros(0, dtype=torch.int64, device=x.device) if also is None else also
        if self.last and labels is not None:
            labels = select(real, labels.flatten())
            scored = (labels >= 0).nonzero().squeeze(1)
            batch.tensors["scored"] = torch.cat([scored, also])
        result = states = self.encode(batch, None if self.first else select(real, x.flatten(0, 1)))
        if self.last and labels is not None:
            losses, extra = self.score(states, labels[scored])[0], states[len(scored) :]
            result = losses.new_zeros(len(labels)).index_copy(0, scored, losses)
        else:
            result, extra = self.logits(states, not self.parallel_output) if self.last else states, states[also]
        if real is not None:
            result = result.new_zeros(shape.numel(), *result.shape[1:]).index_copy(0, real, result)
        return result.unflatten(0, shape), extra
