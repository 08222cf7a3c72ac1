"""The blocks that the models share."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite import mpu
from megalite.config import Config
from megalite.kernels import flat
from megalite.kernels.apex import from_apex
from megalite.messages import UserError
from megalite.model.collector import Collector
from megalite.model.context import Context
from megalite.mpu.layers import Init

__all__ = ["Collector", "Dropout"]

Branch = tuple[Tensor, Any]  # a block's output, and the bias that is still to add


def normal(config: Config, scale: float = 1.0) -> Init:
    return partial(nn.init.normal_, std=config.init_method_std * scale)


def table(config: Config, size: int, scale: float = 1.0) -> nn.Embedding:
    """An embedding that every tensor rank holds whole."""
    weight = normal(config, scale)(torch.empty(size, config.hidden_size))
    return nn.Embedding.from_pretrained(weight, freeze=False)


def dense(config: Config, size: int) -> nn.Linear:
    """A linear layer from the hidden size that every tensor rank holds whole."""
    layer = nn.Linear(config.hidden_size, size)
    normal(config)(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def into_branch(config: Config, width: int) -> mpu.ColumnParallelLinear:
    return mpu.ColumnParallelLinear(config.hidden_size, width, gather_output=False, init_method=normal(config))


def out_of_branch(config: Config, width: int) -> mpu.RowParallelLinear:
    """Its weights start small, so that the residual stream's size does not grow with the depth."""
    init = normal(config, (2 * config.num_layers) ** -0.5)
    return mpu.RowParallelLinear(
        width, config.hidden_size, input_is_parallel=True, init_method=init, skip_bias_add=True
    )


def local_heads(config: Config) -> int:
    heads, ranks = config.num_attention_heads, mpu.get_tensor_model_parallel_world_size()
    if config.hidden_size % heads:
        raise UserError(
            f"--hidden-size {config.hidden_size} is not divisible by --num-attention-heads {heads}. Change one of them."
        )
    if heads % ranks:
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise UserError(
            f"--num-attention-heads {heads} is not divisible by --tensor-model-parallel-size {ranks}. Change the "
            f"heads, or use one of these tensor sizes: {sizes}."
        )
    return heads // ranks


class Norm(nn.LayerNorm):
    def __init__(self, config: Config) -> None:
        super().__init__(config.hidden_size, config.layernorm_epsilon)
        self.apex = from_apex("normalization.fused_layer_norm", "fused_layer_norm_affine") if config.use_apex else None

    def forward(self, x: Tensor) -> Tensor:
        if self.apex and len(x):
            return self.apex(x, self.weight, self.bias, self.normalized_shape, self.eps)
        return flat.layer_norm(x, self.weight, self.bias, self.eps)


class Dropout(nn.Module):
    """Hidden dropout whose mask depends on the sample, the position, the channel and this site, and on no layout."""

    channels: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.p = config.hidden_dropout
        keys = torch.randint(-(2**31), 2**31, (2, config.hidden_size)).int() | 1
        self.register_buffer("channels", keys, persistent=False)

    def forward(self, x: Tensor, keys: Tensor | None) -> Tensor:
        """`x` is `[tokens, hidden]`, and `keys` is `context.keys`."""
        return x if keys is None else flat.dropout(x, keys, self.channels, self.p)

    def add(self, x: Tensor, branch: Tensor, bias: Tensor, keys: Tensor | None) -> Tensor:
        """`x + dropout(branch + bias)`"""
        return flat.add(x, branch, keys, bias, self.channels, self.p)

    def add_and_norm(
        self, x: Tensor, branch: Tensor, bias: Tensor, keys: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """`add`, and its result under `norm`."""
        if norm.apex:
            return (x := self.add(x, branch, bias, keys)), norm(x)
        return flat.add_and_norm(x, branch, keys, bias, self.channels, self.p, norm.weight, norm.bias, norm.eps)


class Attention(nn.Module):
    """An attention block's weights. QKV is stored as `[heads, 3, head_dim]`, so a rank's heads are a run of rows."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.p = local_heads(config), config.attention_dropout
        self.qkv = into_branch(config, 3 * config.hidden_size)
        self.out = out_of_branch(config, config.hidden_size)

    @property
    def dropout(self) -> float:
        return self.p if self.training else 0.0

    def project(self, x: Tensor, context: Context) -> Tensor:
        return F.linear(context.enter(x), self.qkv.weight, self.qkv.bias)


def leave(out: mpu.RowParallelLinear, mixed: Tensor, context: Context, keep: Tensor | None) -> Branch:
    """A block's last projection, of the tokens in `keep`."""
    return context.leave(F.linear(select(keep, mixed), out.weight)), out.bias


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.up = into_branch(config, config.ffn_hidden_size)
        self.down = out_of_branch(config, config.ffn_hidden_size)

    def forward(self, x: Tensor, context: Context) -> Branch:
        assert self.up.bias is not None
        return context.leave(flat.mlp(context.enter(x), self.up.weight, self.up.bias, self.down.weight)), self.down.bias


class Layer(nn.Module):
    """A block that mixes tokens, and then the MLP, each with a norm before it or after its residual sum."""

    def __init__(self, config: Config, mixer: nn.Module, post_norm: bool = False) -> None:
        super().__init__()
        self.mixer_norm, self.mixer, self.mixer_dropout = Norm(config), mixer, Dropout(config)
        self.mlp_norm, self.mlp, self.mlp_dropout = Norm(config), MLP(config), Dropout(config)
        self.post_norm = post_norm

    def forward(self, x: Tensor, context: Context, keep: Tensor | None = None) -> Tensor:
        """`x` is `[tokens, hidden]`. After the mixing, only the tokens in `keep` go on."""
        branch, bias = self.mixer(x if self.post_norm else self.mixer_norm(x), context, keep)
        x, keys = select(keep, x), None if context.keys is None else select(keep, context.keys)
        norm = self.mixer_norm if self.post_norm else self.mlp_norm
        x, normed = self.mixer_dropout.add_and_norm(x, branch, bias, keys, norm)
        branch, bias = self.mlp(normed, context)
        if self.post_norm:
            return self.mlp_dropout.add_and_norm(normed, branch, bias, keys, self.mlp_norm)[1]
        return self.mlp_dropout.add(x, branch, bias, keys)


def select(keep: Tensor | None, x: Tensor) -> Tensor:
    return x if keep is None else x.index_select(0, keep)


class MaskedHead(nn.Module):
    """Dense, GELU and LayerNorm, before the tied embedding and this bias."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__()
        self.dense, self.norm = dense(config, config.hidden_size), Norm(config)
        self.bias = mpu.split_parameter(torch.zeros(vocab_size), 0)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(F.gelu(self.dense(x)))
