"""Self-attention within each of the sequences that lie end to end. Q, K, V and the result are `[tokens, heads, size]`.

It serves a text's tokens and an alignment's columns alike, through one of three backends:

- `flash`: FlashAttention's form for varying lengths. One launch serves all the sequences, with no padding.
- `cpu`: the kernel behind PyTorch's SDPA on a CPU, on padded groups. It has no dropout.
- `sdpa`: `scaled_dot_product_attention` on padded groups, for whatever those two cannot do.
"""

import functools
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.kernels.replay import replayed
from megalite.kernels.sequences import Sequences, make_runs
from megalite.messages import notice
from megalite.mpu.opaque import opaque
from megalite.mpu.saved import Saved

Backend = Literal["flash", "cpu", "sdpa"]
Triple = tuple[Tensor, Tensor, Tensor]

_cpu_kernel = torch._scaled_dot_product_flash_attention_for_cpu
_cpu_backward_kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def attention_reference(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> Tensor:
    results = []
    for own_q, own_k, own_v in zip(*(x.split(list(lengths)) for x in (q, k, v)), strict=True):
        logits = torch.einsum("ihd,jhd->hij", own_q, own_k) / q.shape[-1] ** 0.5
        results.append(torch.einsum("hij,jhd->ihd", logits.softmax(-1), own_v))
    return torch.cat(results)


def choose_backend(device: torch.device, dtype: torch.dtype, head_size: int, dropout: float) -> Backend:
    if device.type == "cpu":
        return "sdpa" if dropout else "cpu"
    suits_flash = dtype.itemsize == 2 and head_size % 8 == 0 and head_size <= 128
    return "flash" if suits_flash and _flash_works(device, dtype) else "sdpa"


def attention(q: Tensor, k: Tensor, v: Tensor, runs: Tensor, backend: Backend, dropout: float = 0.0) -> Tensor:
    if q.shape[0] == 0:
        return q + k + v
    if backend == "sdpa":
        return _sdpa([q, k, v], runs, dropout)
    return _Attention.apply(q, k, v, runs, backend, dropout)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(saved: Saved, q: Tensor, k: Tensor, v: Tensor, runs: Tensor, backend: str, dropout: float) -> Tensor:
        if backend == "flash":
            mixed, *kept = _flash_attention(q, k, v, runs, dropout)
        else:
            mixed, *kept = _cpu_attention(q, k, v, runs)
        saved.save_for_backward(q, k, v, runs, mixed, *kept)
        saved.backend = backend
        saved.dropout = dropout
        return mixed

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, runs, mixed, log_sums, *rest = saved.saved_tensors
        if saved.backend == "flash":
            gradients = _flash_attention_backward(grad, q, k, v, runs, mixed, log_sums, rest[0], saved.dropout)
        else:
            gradients = _cpu_attention_backward(grad, q, k, v, runs, mixed, log_sums)
        return *gradients, None, None, None


def _empty_gradients(grad: Tensor, *_: object) -> Triple:
    return grad.new_empty(grad.shape), grad.new_empty(grad.shape), grad.new_empty(grad.shape)


# The flash backend.


def _empty_flash_results(q: Tensor, *_: object) -> Triple:
    tokens, heads, _size = q.shape
    return q.new_empty(q.shape), q.new_empty(heads, tokens, dtype=torch.float32), q.new_empty(2, dtype=torch.uint64)


@opaque(_empty_flash_results)
def _flash_attention(q: Tensor, k: Tensor, v: Tensor, runs: Tensor, dropout: float) -> tuple[Tensor, Tensor, Tensor]:
    sequences = Sequences.of(runs, q.device)
    shape = sequences.bounds, sequences.bounds, sequences.longest, sequences.longest
    mixed, log_sums, generator_state, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *shape, dropout, is_causal=False, return_debug_mask=False
    )
    return mixed.contiguous(), log_sums.contiguous(), generator_state


@opaque(_empty_gradients)
def _flash_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    runs: Tensor,
    mixed: Tensor,
    log_sums: Tensor,
    generator_state: Tensor,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    sequences = Sequences.of(runs, q.device)
    shape = sequences.bounds, sequences.bounds, sequences.longest, sequences.longest
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        grad,
        q,
        k,
        v,
        mixed,
        log_sums,
        *shape,
        dropout,
        is_causal=False,
        rng_state=generator_state,
        unused=q.new_empty(0),
    )
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


@functools.cache
def _flash_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Those entry points are not public, and not every GPU has them, so they are checked once."""
    lengths = [7, 33]
    with torch.inference_mode(False), torch.enable_grad():
        qkv = torch.arange(40 * 2 * 3 * 16).sin().view(40, 2, 3, 16).to(device, dtype).requires_grad_()
        q, k, v = qkv.unbind(2)
        try:
            results = [attention(q, k, v, make_runs(lengths), "flash"), attention_reference(q, k, v, lengths)]
            gradients = [torch.autograd.grad(result.sum(), qkv, retain_graph=True) for result in results]
            torch.testing.assert_close((results[0], gradients[0]), (results[1], gradients[1]), atol=0.1, rtol=0.05)
            # A compiled layer also relies on the shapes of what the backward pass is handed.
            given = _flash_attention(q.detach(), k.detach(), v.detach(), make_runs(lengths), 0.0)
            assert [one.shape for one in given] == [one.shape for one in _empty_flash_results(q)], "other shapes"
        except (RuntimeError, AssertionError) as error:
            notice(f"unpadded FlashAttention does not work here, so attention is padded: {str(error).splitlines()[0]}")
            return False
    return True


# The two backends that pad.


def _key_mask(is_real: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """What is added to the logits."""
    return None if is_real is None else is_real[:, None, None].to(dtype).log()


def _empty_cpu_results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float))


@opaque(_empty_cpu_results)
def _cpu_attention(q: Tensor, k: Tensor, v: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
    sequences = Sequences.of(runs, q.device)
    results = []
    for is_real, *qkv in zip(sequences.masks, *map(sequences.pad_by_head, (q, k, v)), strict=True):
        results.append(_cpu_kernel(*qkv, attn_mask=_key_mask(is_real, q.dtype)))
    mixed, log_sums = map(sequences.unpad_by_head, zip(*results, strict=True))
    return mixed, log_sums


@opaque(_empty_gradients)
def _cpu_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, runs: Tensor, mixed: Tensor, log_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    sequences = Sequences.of(runs, q.device)
    groups = map(sequences.pad_by_head, (grad, q, k, v, mixed, log_sums))
    results = []
    for is_real, own_grad, *saved in zip(sequences.masks, *groups, strict=True):
        if is_real is not None:
            own_grad.mul_(is_real[:, None, :, None])  # a padded query must not add to its keys' gradients
        results.append(_cpu_backward_kernel(own_grad, *saved, 0.0, False, attn_mask=_key_mask(is_real, q.dtype)))
    dq, dk, dv = map(sequences.unpad_by_head, zip(*results, strict=True))
    return dq, dk, dv


@replayed
def _sdpa(qkv: Sequence[Tensor], runs: Tensor, dropout: float) -> Tensor:
    sequences = Sequences.of(runs, qkv[0].device)
    results = []
    for is_real, q, k, v in zip(sequences.masks, *map(sequences.pad_by_head, qkv), strict=True):
        results.append(F.scaled_dot_product_attention(q, k, v, _key_mask(is_real, q.dtype), dropout))
    return sequences.unpad_by_head(results)
