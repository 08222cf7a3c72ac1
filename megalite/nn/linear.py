"""The weights that layers are made of, with their first values. A layer calls these, so an adapter can replace one."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite.config.groups import NetworkSettings
from megalite.mpu.grid import get_grid
from megalite.mpu.layers import Init, draw_split_weight
from megalite.mpu.shards import split_parameter
from megalite.nn.context import Context


def normal_init(network: NetworkSettings, scale: float = 1.0) -> Init:
    return partial(_draw_normal, std=network.init_method_std * scale)


def _draw_normal(weight: Tensor, std: float) -> None:
    if not weight.is_meta:  # `plan` builds many models with no values, and there a draw is slow
        nn.init.normal_(weight, std=std)


def make_table(network: NetworkSettings, size: int, scale: float = 1.0) -> nn.Embedding:
    """An embedding that every tensor rank holds whole."""
    weight = torch.empty(size, network.hidden_size)
    normal_init(network, scale)(weight)
    return nn.Embedding.from_pretrained(weight, freeze=False)


def make_dense(network: NetworkSettings, size: int) -> nn.Linear:
    """A linear layer from the hidden size that every tensor rank holds whole."""
    layer = nn.Linear(network.hidden_size, size)
    normal_init(network)(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class InputProjection(nn.Module):
    """A block's first linear layer. Each tensor rank computes a share of the features, from `context.enter(x)`."""

    def __init__(self, network: NetworkSettings, width: int) -> None:
        super().__init__()
        self.weight = draw_split_weight(width, network.hidden_size, normal_init(network), dim=0)
        self.bias = None if network.disable_bias_linear else split_parameter(torch.zeros(width), dim=0)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class OutputProjection(nn.Module):
    """A block's last linear layer, which sums the tensor ranks' results.

    Its weights start small, so that the residual stream's size does not grow with the depth.
    """

    def __init__(self, network: NetworkSettings, width: int) -> None:
        super().__init__()
        init = normal_init(network, (2 * network.num_layers) ** -0.5)
        self.weight = draw_split_weight(network.hidden_size, width, init, dim=1)
        self.bias = None if network.disable_bias_linear else nn.Parameter(torch.zeros(network.hidden_size))
        self.is_split = get_grid().tensor.size > 1

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if not self.is_split:
            return F.linear(x, self.weight, self.bias)
        y = context.leave(F.linear(x, self.weight))
        return y if self.bias is None else y + self.bias
