"""What the MSA Transformer's work costs."""

import math

from megalite.model.msa.settings import MSASettings
from megalite.nn.costs import Costs, Shape
from megalite.nn.footprint import ring_bytes


class MSACosts(Costs):
    blocks = 3
    splits_samples = True

    def largest_shape(self) -> Shape:
        msa = self.settings[MSASettings]
        columns = min(msa.max_length, msa.max_tokens)
        return min(msa.max_aligns, msa.max_tokens // columns), columns

    def count_scored(self) -> int:
        rows, columns = self.largest_shape()
        return self.count_masked((1 if self.settings[MSASettings].score_query_only else rows) * (columns - 1))

    def mixing_products(self, shape: Shape) -> float:
        rows, columns = shape
        return rows * columns * self.hidden * (8 * self.hidden + 2 * (rows + columns))

    def mixing_activations(self, tokens: int) -> float:
        _, columns = self.largest_shape()
        network = self.settings.network
        copies = 9 if self.settings.layout.context_parallel_size > 1 else 8  # Q, K, V and the output, twice
        if network.qk_layernorm:
            copies += 1 + 4 * self.norm_activations
        return copies * tokens * self.hidden + network.num_attention_heads * columns**2

    def context_bytes(self, item_size: int) -> tuple[int, int]:
        layout = self.settings.layout
        ranks = layout.context_parallel_size
        rows, columns = self.largest_shape()
        padded = columns if layout.device == "cpu" else columns + -columns % 8
        heads = self.settings.network.num_attention_heads // layout.tensor_model_parallel_size
        logits = 2 * ring_bytes(heads * padded**2 * item_size, ranks)

        own_rows = math.ceil(rows / ranks)
        own_columns = math.ceil(columns / ranks)
        token = self.hidden * item_size // layout.tensor_model_parallel_size
        to_columns = own_rows * (columns - own_columns) * token
        to_rows = (rows - own_rows) * own_columns * token
        return logits + 3 * to_columns + to_rows, logits + to_columns + 3 * to_rows
