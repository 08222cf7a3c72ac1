"""Dropout whose mask is a hash, and so the same on every layout. Compiled, it fuses with the operations around it."""

import torch
from torch import Tensor


def keep_mask(keys: Tensor, channels: Tensor, p: float) -> Tensor:
    """bool `[tokens, hidden]`, False with probability `p`: a hash of a token's key and a channel's two odd keys.

    The products wrap around in int32. The multipliers are data, not constants, so a C++ compiler cannot assume away
    the overflow.
    """
    bits = keys.unsqueeze(1) * channels[0]
    bits ^= bits >> 15
    bits *= channels[1]
    return bits >= int(p * 2**32) - 2**31


def dropout(x: Tensor, keys: Tensor, channels: Tensor, p: float) -> Tensor:
    return x * keep_mask(keys, channels, p).to(x.dtype) / (1 - p)


def add_dropped(x: Tensor, branch: Tensor, keys: Tensor, channels: Tensor, p: float) -> Tensor:
    """`x + dropout(branch)`, in one pass over the two."""
    return torch.addcmul(x, branch, keep_mask(keys, channels, p).to(x.dtype), value=1 / (1 - p))
