"""What a model's work costs. MFU and the planner both read this."""

import math
from typing import TYPE_CHECKING

from megalite.config import Settings
from megalite.nn.footprint import Footprint

if TYPE_CHECKING:
    from megalite.nn.stage import Stage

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
    def mlp_products(self) -> int:
        """A token's multiply-adds in one MLP."""
        return (3 if self.settings.network.swiglu else 2) * self.hidden * self.mlp_width

    @property
    def mlp_activations(self) -> int:
        """The elements that it keeps of a token for the backward pass."""
        if not self.settings.network.swiglu:
            return 2 * self.mlp_width
        return (3 if self.settings.speed.compile else 4) * self.mlp_width

    @property
    def norm_activations(self) -> int:
        """The copies of its input that a norm keeps, beside its output. Eager on a CPU, RMSNorm is several steps."""
        is_stepwise = self.settings.layout.device == "cpu" and not self.settings.speed.compile
        return 2 if is_stepwise and self.settings.network.normalization == "RMSNorm" else 1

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
        return self.mixing_products(shape) + math.prod(shape) * self.mlp_products

    def mixing_activations(self, tokens: int) -> float:
        """The elements that a layer's mixing keeps for the backward pass, where a rank has `tokens` of one sample."""
        network = self.settings.network
        copies = 4  # Q, K, V and the output
        if network.qk_layernorm or network.is_rotary:
            copies += 2
        if network.qk_layernorm:
            copies += 2 * (self.norm_activations - 1)
        return copies * tokens * self.hidden

    def context_bytes(self, item_size: int) -> tuple[int, int]:
        """What the first context rank sends for one sample in one layer, forward and backward."""
        return 0, 0

    def footprint(self, chunk: "Stage", samples: int) -> Footprint:
        return Footprint(self, chunk, samples)
