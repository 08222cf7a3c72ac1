"""The blocks that the models share."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite import mpu
from megalite.config import Config
from megalite.kernels import flat
from megalite.messages import UserError
from megalite.model.collector import Collector
from megalite.mpu.cross_entropy import cross_entropy_and_hits
from megalite.mpu.layers import Init

__all__ = ["Collector", "Dropout"]

SHAPE_FLAGS = ("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "max_position_embeddings")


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

    def forward(self, x: Tensor) -> Tensor:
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


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.up = into_branch(config, config.ffn_hidden_size)
        self.down = out_of_branch(config, config.ffn_hidden_size)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The branch, and the bias that is still to add."""
        assert self.up.bias is not None
        x = flat.mlp(mpu.copy_to_tensor_model_parallel_region(x), self.up.weight, self.up.bias, self.down.weight)
        return mpu.reduce_from_tensor_model_parallel_region(x), self.down.bias


def select(keep: Tensor | None, x: Tensor) -> Tensor:
    return x if keep is None else x.index_select(0, keep)


class MaskedHead(nn.Module):
    """Dense, GELU, LayerNorm, the tied embedding and a bias."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__()
        self.dense, self.norm = dense(config, config.hidden_size), Norm(config)
        self.bias = mpu.split_parameter(torch.zeros(vocab_size), 0)

    def forward(self, x: Tensor, tokens: mpu.VocabParallelEmbedding) -> Tensor:
        """This tensor rank's share of the logits."""
        x = self.norm(F.gelu(self.dense(x)))
        return F.linear(mpu.copy_to_tensor_model_parallel_region(x), tokens.weight, self.bias)

    def score(self, x: Tensor, tokens: mpu.VocabParallelEmbedding, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each label, the loss, and 1 if the model's first guess is right."""
        return cross_entropy_and_hits(self(x, tokens), labels, tokens.ids.start)
