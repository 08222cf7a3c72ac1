"""Linear layers and an embedding that are split over the tensor ranks.

Each draws its whole weight and keeps a slice, so the first weights do not depend on the layout. As in Megatron, a
linear layer returns `(output, bias)`, where the bias is None unless `skip_bias_add` left it for the caller to add.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite.mpu import mappings
from megalite.mpu.grid import get_grid
from megalite.mpu.shards import split_parameter

Init = Callable[[Tensor], object]


def draw_split_weight(rows: int, columns: int, init_method: Init, dim: int) -> nn.Parameter:
    whole = torch.empty(rows, columns)
    init_method(whole)
    return split_parameter(whole, dim)


class ColumnParallelLinear(nn.Module):
    """Each rank computes a share of the output features."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: Init = nn.init.xavier_normal_,
        *,
        skip_bias_add: bool = False,
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.gather_output = gather_output
        self.skip_bias_add = skip_bias_add
        self.weight = draw_split_weight(output_size, input_size, init_method, dim=0)
        self.bias = split_parameter(torch.zeros(output_size), 0) if bias else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        added = None if self.skip_bias_add else self.bias
        y = F.linear(mappings.copy_to_tensor_model_parallel_region(x), self.weight, added)
        if self.gather_output:
            y = mappings.gather_from_tensor_model_parallel_region(y, self.output_size)
        return y, self.bias if self.skip_bias_add else None


class RowParallelLinear(nn.Module):
    """Each rank takes a share of the input features, and the ranks' results are summed."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: Init = nn.init.xavier_normal_,
        *,
        skip_bias_add: bool = False,
    ) -> None:
        super().__init__()
        self.input_is_parallel = input_is_parallel
        self.skip_bias_add = skip_bias_add
        self.weight = draw_split_weight(output_size, input_size, init_method, dim=1)
        self.bias = nn.Parameter(torch.zeros(output_size)) if bias else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.input_is_parallel:
            x = mappings.scatter_to_tensor_model_parallel_region(x)
        y = mappings.reduce_from_tensor_model_parallel_region(F.linear(x, self.weight))
        if self.skip_bias_add or self.bias is None:
            return y, self.bias
        return y + self.bias, None


class VocabParallelEmbedding(nn.Module):
    """Each rank holds a run of the vocabulary. The runs may be uneven, so there are no padding rows."""

    def __init__(self, num_embeddings: int, embedding_dim: int, init_method: Init = nn.init.xavier_normal_) -> None:
        super().__init__()
        self.num_embeddings = num_embeddings
        self.ids = get_grid().tensor.share(num_embeddings)
        self.weight = draw_split_weight(num_embeddings, embedding_dim, init_method, dim=0)

    def forward(self, ids: Tensor) -> Tensor:
        if len(self.ids) == self.num_embeddings:
            return F.embedding(ids, self.weight)
        local = ids - self.ids.start
        inside = local.clamp(0, len(self.ids) - 1)
        rows = F.embedding(inside, self.weight) * (inside == local).unsqueeze(-1)
        return mappings.reduce_from_tensor_model_parallel_region(rows)
