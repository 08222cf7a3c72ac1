"""What one micro-batch makes a rank send, keep and compute in one chunk of a model. The planner adds these up."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megalite.nn.costs import Costs
    from megalite.nn.stage import Stage

FP32_BYTES = 4


def ring_bytes(size: int, ranks: int) -> int:
    """What a rank sends in an all-gather or a reduce-scatter of `size` bytes. An all-reduce is one of each."""
    return size * (ranks - 1) // ranks


class Footprint:
    """That of a Transformer, on the first tensor and context rank, with samples as large as the flags allow.

    What is sent is counted in bytes, and what is kept in elements.
    """

    def __init__(self, costs: "Costs", chunk: "Stage", samples: int) -> None:
        settings = costs.settings
        self.costs = costs
        self.settings = settings
        self.samples = samples
        self.layers = len(chunk.layers)
        self.first = chunk.first
        self.last = chunk.last
        self.neighbours = [chunk.first, chunk.last].count(False)
        self.tensor = settings.layout.tensor_model_parallel_size
        self.context = settings.layout.context_parallel_size
        self.recomputes = settings.speed.recompute_activations
        self.forwards = 2 if self.recomputes else 1
        self.item_size = FP32_BYTES if settings.speed.fp32 else 2
        self.token_bytes = costs.hidden * self.item_size

        shape = costs.largest_shape()
        self.all_tokens = samples * math.prod(shape)
        self.tokens = samples * math.ceil(shape[0] / self.context) * math.prod(shape[1:])  # this rank's
        self.scored = samples * costs.count_scored()

    def all_reduce(self, size: int) -> int:
        """Over the tensor ranks."""
        return 2 * ring_bytes(size, self.tensor)

    def sent_over_tensor(self) -> int:
        blocks = self.layers * self.costs.blocks
        for_all = self.all_reduce(self.tokens * self.token_bytes)
        for_scored = self.all_reduce(self.scored * self.token_bytes)

        ends = for_all if self.first else 0
        if self.last:  # the head's input, and the loss's maximum and three sums
            ends += for_scored + self.all_reduce(FP32_BYTES * self.scored)
            ends += self.all_reduce(3 * FP32_BYTES * self.scored)
        if self.settings.layout.scatters_tokens:
            padded = self.tokens + -self.tokens % self.tensor
            return ends + ring_bytes(padded * self.token_bytes, self.tensor) * (2 + 2 * blocks * (self.forwards + 1))
        for_kept = for_scored if self.last and self.context == 1 else for_all  # the last layer's last two blocks
        forward = (blocks - 2) * for_all + 2 * for_kept
        backward = (blocks - 1) * for_all + for_kept
        return ends + self.forwards * forward + backward

    def sent_over_context(self) -> int:
        forward, backward = self.costs.context_bytes(self.item_size)
        result = (self.scored if self.last else self.all_tokens) * self.token_bytes
        return self.samples * self.layers * (self.forwards * forward + backward) + 4 * ring_bytes(result, self.context)

    def sent_over_pipeline(self) -> int:
        return self.neighbours * self.all_tokens * self.token_bytes

    def kept(self) -> float:
        """From the forward pass until the backward pass."""
        hidden = self.costs.hidden
        size = self.layers * (self.tokens * hidden / self._shares if self.recomputes else self._kept_by_a_layer())
        size += self.neighbours * self.all_tokens * hidden
        if self.first:
            size += 2 * self.tokens * hidden
        if self.last:
            size += self._kept_by_the_head()
        if self.last and not (self.settings.layout.scatters_tokens or self.context > 1 or self.recomputes):
            size -= (self.tokens - self.scored) * (self._mlp + (3 + 2 * self._mask) * hidden)  # dropped early
        return size

    def passing(self) -> float:
        """The most that a pass holds for a moment, beyond what is kept."""
        in_a_layer = self.tokens * (self._mlp / 2 + 2 * self.costs.hidden)
        if self.recomputes:
            in_a_layer += self._kept_by_a_layer()
        return max(in_a_layer, self._kept_by_the_head() if self.last else 0)

    def products(self) -> float:
        """This rank's multiply-adds, forward and backward."""
        costs = self.costs
        passes = self.layers * (self.forwards + 2)
        products = passes * self.samples * costs.layer_products(costs.largest_shape()) / self.context
        if self.last:
            products += 3 * self.scored * costs.vocab_size * costs.hidden
        return products / self.tensor

    @property
    def _shares(self) -> int:
        return self.tensor if self.settings.layout.scatters_tokens else 1

    @property
    def _mlp(self) -> float:
        return self.costs.mlp_activations / self.tensor

    @property
    def _mask(self) -> float:
        """The size of a dropout mask, as a share of its input's."""
        if not self.settings.network.hidden_dropout:
            return 0.0
        return 1 / self.item_size if self.settings.speed.compile else 1.0

    def _kept_by_a_layer(self) -> float:
        """Each block keeps its norm's input and output, and a dropout mask."""
        costs = self.costs
        by_blocks = costs.blocks * costs.hidden * ((costs.norm_activations + self._mask) / self._shares + 1)
        by_mixing = self.samples * costs.mixing_activations(self.tokens // self.samples) / self.tensor
        return self.tokens * (by_blocks + self._mlp) + by_mixing

    def _kept_by_the_head(self) -> float:
        logits = self.costs.vocab_size / self.tensor * FP32_BYTES / self.item_size
        return self.scored * (logits + 4 * self.costs.hidden)
