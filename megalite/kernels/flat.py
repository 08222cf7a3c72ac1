"""The parts of a layer that treat every token alike. `x` is `[tokens, hidden]`.

Each is plain PyTorch, and so is its own reference; compiled, each chain of element-wise steps is one kernel.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.kernels.compiler import fused


def keep_mask(keys: Tensor, channels: Tensor, p: float) -> Tensor:
    """bool `[tokens, hidden]`, False with probability `p`: a hash of a token's key and a channel's two odd keys.

    The products wrap around in int32. The multipliers are data, not constants, so a C++ compiler cannot assume away
    the overflow.
    """
    bits = keys.unsqueeze(1) * channels[0]
    bits ^= bits >> 15
    bits *= channels[1]
    return bits >= int(p * 2**32) - 2**31


def _add(x: Tensor, branch: Tensor, keys: Tensor | None, bias: Tensor, channels: Tensor, p: float) -> Tensor:
    if keys is None:
        return (branch + bias).add_(x)
    return torch.addcmul(x, branch + bias, keep_mask(keys, channels, p).to(x.dtype), value=1 / (1 - p))


@fused(token_arguments=2)
def dropout(x: Tensor, keys: Tensor, channels: Tensor, p: float) -> Tensor:
    return x * keep_mask(keys, channels, p).to(x.dtype) / (1 - p)


@fused(token_arguments=1)
def layer_norm(x: Tensor, weight: Tensor, shift: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, shift, eps)


@fused(token_arguments=3)
def add(x: Tensor, branch: Tensor, keys: Tensor | None, bias: Tensor, channels: Tensor, p: float) -> Tensor:
    """`x + dropout(branch + bias)`. With no keys nothing is dropped."""
    return _add(x, branch, keys, bias, channels, p)


@fused(token_arguments=3)
def add_and_norm(
    x: Tensor,
    branch: Tensor,
    keys: Tensor | None,
    bias: Tensor,
    channels: Tensor,
    p: float,
    weight: Tensor,
    shift: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """`add`, and the LayerNorm of its result."""
    x = _add(x, branch, keys, bias, channels, p)
    return x, F.layer_norm(x, weight.shape, weight, shift, eps)


@fused(token_arguments=1)
def mlp(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, up, up_bias)), down)
