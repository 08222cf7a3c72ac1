"""The blocks that the models share. `x` is `[tokens, hidden]`: the micro-batch's samples end to end."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite.config import Config
from megalite.config.groups import NetworkSettings
from megalite.kernels import dropout
from megalite.kernels.rotary import Rotation
from megalite.messages import UserError
from megalite.mpu.grid import get_grid
from megalite.mpu.shards import mark_interleaved, mark_partial, split_parameter
from megalite.nn.context import Context, select
from megalite.nn.linear import InputProjection, OutputProjection, make_dense


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the last dimension, which by default is the hidden size."""

    apex_kernel: Callable[..., Tensor] | None = None  # `--use-apex` sets it. Compiled, PyTorch's fuses better.

    def __init__(self, network: NetworkSettings, size: int | None = None) -> None:
        super().__init__()
        self.shape = (size or network.hidden_size,)
        self.eps = network.layernorm_epsilon
        self.weight = nn.Parameter(torch.ones(self.shape))
        self.bias = nn.Parameter(torch.zeros(self.shape)) if network.normalization == "LayerNorm" else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, self.shape, self.weight, self.eps)
        if not torch.compiler.is_compiling() and self.apex_kernel and len(x):
            return self.apex_kernel(x, self.weight, self.bias, self.shape, self.eps)
        return F.layer_norm(x, self.shape, self.weight, self.bias, self.eps)


class Dropout(nn.Module):
    """Hidden dropout whose mask depends on the sample, the position, the channel and this site, and on no layout."""

    channels: Tensor

    def __init__(self, config: NetworkSettings | Config) -> None:
        super().__init__()
        self.p = config.hidden_dropout
        odd_keys = torch.randint(-(2**31), 2**31, (2, config.hidden_size)).int() | 1
        self.register_buffer("channels", odd_keys, persistent=False)

    def forward(self, x: Tensor, keys: Tensor | None) -> Tensor:
        """`keys` is `context.keys`."""
        return x if keys is None else dropout.dropout(x, keys, self.channels, self.p)

    def add(self, x: Tensor, branch: Tensor, keys: Tensor | None) -> Tensor:
        """`x + dropout(branch)`"""
        return x + branch if keys is None else dropout.add_dropped(x, branch, keys, self.channels, self.p)


class Attention(nn.Module):
    """An attention block's weights. QKV is stored as `[heads, 3, head size]`, so a rank's heads are a run of rows."""

    def __init__(self, network: NetworkSettings) -> None:
        super().__init__()
        self.heads = count_local_heads(network)
        self.head_size = network.head_size
        self.p = network.attention_dropout
        self.qkv = InputProjection(network, 3 * network.hidden_size)
        mark_interleaved(self.qkv.weight, groups=network.num_attention_heads, matrices=3)
        self.out = OutputProjection(network, network.hidden_size)
        self.q_norm = _make_head_norm(network)
        self.k_norm = _make_head_norm(network)

    @property
    def dropout(self) -> float:
        return self.p if self.training else 0.0

    def split_heads(self, qkv: Tensor, rotation: Rotation | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V, each `[tokens, heads, head size]`."""
        q, k, v = qkv.unflatten(1, (self.heads, 3, self.head_size)).unbind(2)
        if self.q_norm is not None and self.k_norm is not None:
            q = self.q_norm(q)
            k = self.k_norm(k)
        if rotation is not None:
            q = rotation.apply(q)
            k = rotation.apply(k)
        return q, k, v


def _make_head_norm(network: NetworkSettings) -> Norm | None:
    """All heads share it, and so do the tensor ranks."""
    if not network.qk_layernorm:
        return None
    norm = Norm(network, network.head_size)
    for parameter in norm.parameters():
        mark_partial(parameter)
    return norm


def rotary_frequencies(network: NetworkSettings) -> list[float] | None:
    if not network.is_rotary:
        return None
    size = network.head_size
    if size % 2:
        raise UserError(f"rotary positions need an even head size, not {size}. Change the heads.")
    return [1e4 ** (-channel / size) for channel in range(0, size, 2)]


def count_local_heads(network: NetworkSettings, width_flag: str = "--hidden-size") -> int:
    heads = network.num_attention_heads
    ranks = get_grid().tensor.size
    if network.hidden_size % heads:
        raise UserError(
            f"{width_flag} {network.hidden_size} is not divisible by --num-attention-heads {heads}. Change either."
        )
    if heads % ranks:
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise UserError(
            f"--num-attention-heads {heads} is not divisible by --tensor-model-parallel-size {ranks}. Change the "
            f"heads, or use one of these tensor sizes: {sizes}."
        )
    return heads // ranks


class MLP(nn.Module):
    def __init__(self, network: NetworkSettings) -> None:
        super().__init__()
        self.up = InputProjection(network, network.ffn_hidden_size)
        self.down = OutputProjection(network, network.ffn_hidden_size)
        self.gate = InputProjection(network, network.ffn_hidden_size) if network.swiglu else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = context.enter(x)
        inner = F.gelu(self.up(x)) if self.gate is None else F.silu(self.gate(x)) * self.up(x)
        return self.down(inner, context)


class MixerLayer(nn.Module):
    """A block that mixes tokens, and then the MLP, each with a norm before it or after its residual sum."""

    def __init__(self, network: NetworkSettings, mixer: nn.Module, post_norm: bool = False) -> None:
        super().__init__()
        self.post_norm = post_norm
        self.mixer_norm = Norm(network)
        self.mixer = mixer
        self.mixer_dropout = Dropout(network)
        self.mlp_norm = Norm(network)
        self.mlp = MLP(network)
        self.mlp_dropout = Dropout(network)

    def forward(self, x: Tensor, context: Context, keep: Tensor | None = None) -> Tensor:
        """After the mixing, only the tokens in `keep` go on."""
        keys = None if context.keys is None else select(keep, context.keys)
        if self.post_norm:
            x = self.mixer_norm(self.mixer_dropout.add(select(keep, x), self.mixer(x, context, keep), keys))
            return self.mlp_norm(self.mlp_dropout.add(x, self.mlp(x, context), keys))
        x = self.mixer_dropout.add(select(keep, x), self.mixer(self.mixer_norm(x), context, keep), keys)
        return self.mlp_dropout.add(x, self.mlp(self.mlp_norm(x), context), keys)


def norm_and_drop(x: Tensor, norm: nn.Module | None, drop: Dropout, keys: Tensor | None) -> Tensor:
    """The end of an embedding. The lookups stay eager: compiled, their backward does not repeat bit for bit."""
    return drop(x if norm is None else norm(x), keys)


class Head(nn.Module):
    """What stands between the final states and the table of the logits: here, nothing."""

    bias: Tensor | None

    def __init__(self, bias: Tensor | None = None) -> None:
        super().__init__()
        self.bias = bias  # of the logits

    def forward(self, x: Tensor) -> Tensor:
        return x


class MaskedHead(Head):
    def __init__(self, network: NetworkSettings, vocab_size: int) -> None:
        super().__init__(split_parameter(torch.zeros(vocab_size), 0))
        self.dense = make_dense(network, network.hidden_size)
        self.norm = Norm(network)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(F.gelu(self.dense(x)))


def check_length(longest: int, positions: nn.Embedding) -> None:
    if longest > positions.num_embeddings:
        raise UserError(f"a sequence has {longest} tokens, and the model takes {positions.num_embeddings}. Shorten it.")
