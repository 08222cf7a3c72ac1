"""What a model's work costs. MFU and the planner both read this."""

import math

from megalite.config import Settings

Shape = tuple[int, ...]


class Costs:
    """Those of a Transformer on sequences, which scores every token. A model overrides what differs."""

    blocks = 2  # in a layer: each has a norm, a dropout, and one sum over the tensor ranks each way
    splits_samples = False  # over context ranks, by the first dimension of their shape

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.hidden = settings.network.hidden_size

    @property
    def mlp_width(self) -> int:
        return self.settings.network.ffn_hidden_size

    @property
    def vocab_size(self) -> int:
        return self.settings.network.padded_vocab_size or 0

    @property
    def tensor_parts(self) -> int:
        """What the tensor-parallel size must divide."""
        return self.settings.network.num_attention_heads

    def largest_shape(self) -> Shape:
        """Of a sample, as the flags allow."""
        return (self.settings.network.seq_length,)

    def count_scored(self) -> int:
        """The tokens of such a sample that take a loss."""
        return math.prod(self.largest_shape())

    def count_masked(self, maskable: int) -> int:
        return max(1, int(self.settings.data.mask_prob * maskable + 0.5))

    def mixing_products(self, shape: Shape) -> float:
        """A sample's multiply-adds in one layer, outside the MLP."""
        (length,) = shape
        return length * self.hidden * (4 * self.hidden + 2 * length)

    def layer_products(self, shape: Shape) -> float:
        return self.mixing_products(shape) + 2 * math.prod(shape) * self.hidden * self.mlp_width

    def mixing_activations(self, tokens: int) -> float:
        """The elements that a layer's mixing keeps for the backward pass, where a rank has `tokens` of one sample."""
        return 4 * tokens * self.hidden  # Q, K, V and the output

    def context_bytes(self, item_size: int) -> tuple[int, int]:
        """What the first context rank sends for one sample in one layer, forward and backward."""
        return 0, 0


def ring_bytes(size: int, ranks: int) -> int:
    """What a rank sends in an all-gather or a reduce-scatter of `size` bytes. An all-reduce is one of each."""
    return size * (ranks - 1) // ranks
