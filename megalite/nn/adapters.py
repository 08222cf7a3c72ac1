"""LoRA (Hu et al. 2021): a frozen weight `W` acts as `W + (alpha / rank) B A`, and `B` starts at 0.

Under tensor parallelism the factor on the weight's split side is split too. The other is whole on every rank, and its
gradient is summed over them. Q, K and V each have a pair of their own.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite.mpu.random import keyed_weights
from megalite.mpu.shards import Shard, mark_partial, split_parameter
from megalite.nn.context import Context
from megalite.nn.linear import InputProjection, OutputProjection


def _draw_a(rows: int, columns: int) -> Tensor:
    """As `nn.Linear` draws its weight."""
    return torch.empty(rows, columns).uniform_(-(columns**-0.5), columns**-0.5)


def _spread(b: Tensor, groups: int, matrices: int) -> Tensor:
    """From `[rows, rank]` to `[rows, matrices * rank]`, where a row has zeros under the other matrices' `A`."""
    if matrices == 1:
        return b
    by_matrix = b.view(groups, matrices, -1, 1, b.shape[1])
    is_own = torch.eye(matrices, dtype=b.dtype, device=b.device)[:, None, :, None]
    return (by_matrix * is_own).view(len(b), -1)


class AdaptedInput(nn.Module):
    def __init__(self, base: InputProjection, rank: int, scale: float) -> None:
        super().__init__()
        shard: Shard = base.weight.shard  # type: ignore[attr-defined]
        rows, columns = shard.shape
        self.weight = base.weight
        self.bias = base.bias
        self.scale = scale
        self.matrices = shard.matrices or 1
        self.groups = shard.groups * shard.sizes[0] // rows  # on this rank
        self.lora_a = mark_partial(nn.Parameter(_draw_a(self.matrices * rank, columns)))
        self.lora_b = split_parameter(torch.zeros(rows, rank), dim=0)

    def forward(self, x: Tensor) -> Tensor:
        b = _spread(self.lora_b, self.groups, self.matrices)
        return F.linear(x, self.weight, self.bias).addmm_(F.linear(x, self.lora_a), b.T, alpha=self.scale)


class AdaptedOutput(nn.Module):
    def __init__(self, base: OutputProjection, rank: int, scale: float) -> None:
        super().__init__()
        rows, columns = base.weight.shard.shape  # type: ignore[attr-defined]
        self.weight = base.weight
        self.bias = base.bias
        self.scale = scale
        self.lora_a = split_parameter(_draw_a(rank, columns), dim=1)
        self.lora_b = mark_partial(nn.Parameter(torch.zeros(rows, rank)))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        y = context.leave(F.linear(x, self.weight).addmm_(F.linear(x, self.lora_a), self.lora_b.T, alpha=self.scale))
        return y if self.bias is None else y + self.bias


_ADAPTERS = {InputProjection: AdaptedInput, OutputProjection: AdaptedOutput}


def add_adapters(layer: nn.Module, name: str, rank: int, alpha: float, seed: int) -> None:
    """Put one in the place of each linear map. The weights keep their names."""
    for path, module in list(layer.named_modules()):
        if type(module) in _ADAPTERS:
            with keyed_weights(seed, f"{name}.{path}.lora"):
                layer.set_submodule(path, _ADAPTERS[type(module)](module, rank, alpha / rank))


def merge_adapters(weights: dict[str, Tensor], alpha: float, heads: int) -> dict[str, Tensor]:
    """From the whole weights of a model with adapters, those of the same function without."""
    merged = {name: weight for name, weight in weights.items() if ".lora_" not in name}
    for path in (name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")):
        a = weights[f"{path}.lora_a"]
        b = weights[f"{path}.lora_b"]
        rank = b.shape[1]
        merged[f"{path}.weight"] = weights[f"{path}.weight"] + alpha / rank * _spread(b, heads, len(a) // rank) @ a
    return merged
