"""AFT-simple and AFT-local, fused. kernels/aft.py has the method. Each program takes a chunk and a block of channels.

With `p_ts = exp(k_s + w_ts - L_t)`, `m_t = sum_s p_ts v_s` and `g_t = dy_t sigmoid(q_t)`, the backward pass is
`dv_s = sum_t p_ts g_t` and `dk_s = v_s dv_s - sum_t p_ts g_t m_t`. That is the forward pass reversed in time, with
`-L_t` for the keys, so the two share their summaries and their scan.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads an annotation as the argument's type on the device, so only its constants have one.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megalite.kernels import aft

SIZE, BLOCK = tl.constexpr(aft.CHUNK), tl.constexpr(64)
SPAN, MOST_BIAS, LOW = tl.constexpr(aft.SPAN), tl.constexpr(aft.MOST_BIAS), tl.constexpr(aft.LOW)


@triton.jit
def _place(length, width):
    """This program's sequence, its chunk, and its `[1, BLOCK]` channels."""
    chunks, program = tl.cdiv(length, SIZE), tl.program_id(0).to(tl.int64)
    return program // chunks, program % chunks, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _tile(sequence, chunk, channels, length, width):
    """A chunk's offsets in `[batch, length, width]` and, for Q, in `[batch, length, 3, width]`; and its mask."""
    t = chunk * SIZE + tl.arange(0, SIZE)[:, None]
    row = (sequence * length + t) * width
    return row + channels, 3 * row + channels, (t >= 0) & (t < length) & (channels < width)


@triton.jit
def _get(pointers, mask, other):
    return tl.where(mask, tl.load(pointers, mask).to(tl.float32), other)


@triton.jit
def _summary(summaries, sequence, chunk, channels, length, width):
    """A largest key, and two sums in units of its exponential. Outside the sequence they are empty."""
    chunks, chunk = tl.cdiv(length, SIZE), chunk + tl.zeros_like(channels)
    at = summaries + (sequence * chunks + chunk) * 3 * width + channels
    mask = (chunk >= 0) & (chunk < chunks) & (channels < width)
    return _get(at, mask, LOW), _get(at + width, mask, 0.0), _get(at + 2 * width, mask, 0.0)


@triton.jit
def summarize(qkv, dy, means, logs, summaries, length, width, BACKWARD: tl.constexpr):
    sequence, chunk, channels = _place(length, width)
    at, at_q, mask = _tile(sequence, chunk, channels, length, width)
    if BACKWARD:
        keys, first = -_get(logs + at, mask, -LOW), _get(dy + at, mask, 0.0) * tl.sigmoid(_get(qkv + at_q, mask, 0.0))
        second = first * _get(means + at, mask, 0.0)
    else:
        keys, first = _get(qkv + at_q + width, mask, LOW), _get(qkv + at_q + 2 * width, mask, 0.0)
        second = mask.to(tl.float32)
    peak = tl.max(keys, 0, keep_dims=True)
    shares = tl.exp(keys - peak)
    out = summaries + tl.program_id(0).to(tl.int64) * 3 * width + channels
    tl.store(out, peak, channels < width)
    tl.store(out + width, tl.sum(shares * first, 0, keep_dims=True), channels < width)
    tl.store(out + 2 * width, tl.sum(shares * second, 0, keep_dims=True), channels < width)


@triton.jit
def scan(summaries, running, length, width, BACKWARD: tl.constexpr):
    """Each chunk's summary together with all before it, or all after it."""
    sequence, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, SIZE)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    first, second = tl.zeros((1, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    peak = first + LOW
    for step in tl.range(chunks, num_stages=4):
        chunk = chunks - 1 - step if BACKWARD else step
        its_peak, its_first, its_second = _summary(summaries, sequence, chunk, channels, length, width)
        top = tl.maximum(peak, its_peak)
        old, new = tl.exp(peak - top), tl.exp(its_peak - top)
        peak, first, second = top, old * first + new * its_first, old * second + new * its_second
        out = running + (sequence * chunks + chunk) * 3 * width + channels
        tl.store(out, peak, channels < width)
        tl.store(out + width, first, channels < width)
        tl.store(out + 2 * width, second, channels < width)


@triton.jit
def _block(chunk, delay, stride, REACH: tl.constexpr):
    """Offsets in the biases: from the targets in `chunk` to the sources `delay` chunks before."""
    rows, columns = tl.arange(0, SIZE)[:, None], (REACH - delay) * SIZE + tl.arange(0, SIZE)[None, :]
    return chunk * stride + rows * ((REACH + 1) * SIZE) + columns


@triton.jit
def forward(qkv, biases, running, y, means, logs, length, width, stride, REACH: tl.constexpr, DOT: tl.constexpr):
    sequence, chunk, channels = _place(length, width)
    at, at_q, mask = _tile(sequence, chunk, channels, length, width)
    own, rows = _get(qkv + at_q + width, mask, LOW), tl.arange(0, SIZE)[:, None]
    far_peak, far_weighted, far_total = _summary(running, sequence, chunk - REACH - 1, channels, length, width)
    unit = _summary(running, sequence, chunk - 1, channels, length, width)[0]
    mean, log = tl.zeros((SIZE, BLOCK), tl.float32), tl.zeros((SIZE, BLOCK), tl.float32)
    start = tl.zeros((1, BLOCK), tl.int32)  # in each channel, the first target that is not done
    while tl.min(start) < SIZE:
        unit = tl.maximum(unit, tl.max(tl.where(rows == start, own, LOW), 0, keep_dims=True))
        far = tl.exp(far_peak - unit) + tl.zeros((SIZE, BLOCK), tl.float32)
        weighted, total = far * far_weighted, far * far_total
        for delay in range(REACH + 1):
            _, source, there = _tile(sequence, chunk - delay, channels, length, width)
            shares = tl.exp(tl.minimum(_get(qkv + source + width, there, LOW) - unit, SPAN + 1))
            weights = tl.load(biases + _block(chunk, delay, stride, REACH))
            values = _get(qkv + source + 2 * width, there, 0.0)
            weighted = tl.dot(weights, shares * values, weighted, input_precision=DOT)
            total = tl.dot(weights, shares, total, input_precision=DOT)
        total = tl.where(rows >= start, total, 1.0)
        mean, log = tl.where(rows >= start, weighted / total, mean), tl.where(rows >= start, unit + tl.log(total), log)
        start = tl.min(tl.where((rows > start) & (own > unit + SPAN), rows, SIZE), 0, keep_dims=True)
    tl.store(y + at, mean * tl.sigmoid(_get(qkv + at_q, mask, 0.0)), mask)
    tl.store(means + at, mean, mask)
    tl.store(logs + at, log, mask)


@triton.jit
def backward(
    qkv, biases, running, dy, means, logs, dqkv, dbiases, length, width, stride,
    REACH: tl.constexpr, DOT: tl.constexpr, LEARNED: tl.constexpr,
):  # fmt: skip
    sequence, chunk, channels = _place(length, width)
    at, at_q, mask = _tile(sequence, chunk, channels, length, width)
    gate, chunks = tl.sigmoid(_get(qkv + at_q, mask, 0.0)), tl.cdiv(length, SIZE)
    tl.store(dqkv + at_q, _get(dy + at, mask, 0.0) * _get(means + at, mask, 0.0) * gate * (1 - gate), mask)
    keys, values = _get(qkv + at_q + width, mask, LOW), _get(qkv + at_q + 2 * width, mask, 0.0)
    far_peak, far_first, far_second = _summary(running, sequence, chunk + REACH + 1, channels, length, width)
    far = tl.exp(keys + far_peak)
    dv, dv_mean = far * far_first, far * far_second
    for delay in range(REACH + 1):
        target, target_q, todo = _tile(sequence, chunk + delay, channels, length, width)
        g = _get(dy + target, todo, 0.0) * tl.sigmoid(_get(qkv + target_q, todo, 0.0))
        mean, log = _get(means + target, todo, 0.0), _get(logs + target, todo, -LOW)
        block = _block(chunk + delay, delay, stride, REACH)
        exists = chunk + delay + tl.zeros_like(block) < chunks
        weights, dweights = tl.trans(_get(biases + block, exists, 0.0)), tl.zeros((SIZE, SIZE), tl.float32)
        while tl.max(todo.to(tl.int32)) > 0:
            unit = tl.min(tl.where(todo, log, -LOW), 0, keep_dims=True)
            later = todo & (log > unit + SPAN)
            first = tl.where(todo != later, g * tl.exp(tl.minimum(unit - log, 0.0)), 0.0)
            shares, second, todo = tl.exp(tl.minimum(keys - unit, SPAN + MOST_BIAS + 1)), first * mean, later
            dv += shares * tl.dot(weights, first, input_precision=DOT)
            dv_mean += shares * tl.dot(weights, second, input_precision=DOT)
            if LEARNED:
                dweights = tl.dot(first, tl.trans(shares * values), dweights, input_precision=DOT)
                dweights = tl.dot(-second, tl.trans(shares), dweights, input_precision=DOT)
        if LEARNED:  # a part of its own for each sequence and block: summing them afterwards needs no atomics
            part = (sequence * tl.num_programs(1) + tl.program_id(1)) * chunks * stride
            tl.store(dbiases + part + block, dweights, exists)
    tl.store(dqkv + at_q + width, values * dv - dv_mean, mask)
    tl.store(dqkv + at_q + 2 * width, dv, mask)


class _Launch:
    """The sizes that the kernels share."""

    def __init__(self, qkv: Tensor, biases: Tensor) -> None:
        self.batch, self.length, _, self.width = qkv.shape
        self.chunks, self.blocks = triton.cdiv(self.length, SIZE.value), triton.cdiv(self.width, BLOCK.value)
        self.grid = self.batch * self.chunks, self.blocks
        stride = biases[0].numel() * (len(biases) == self.chunks)
        self.rest = self.length, self.width, stride, biases.shape[2] // SIZE.value - 1
        self.rest += ("ieee" if qkv.dtype == torch.float32 else "tf32",)  # type: ignore[assignment]

    def running(self, qkv: Tensor, dy: Tensor, means: Tensor, logs: Tensor, reverse: bool) -> Tensor:
        summaries, running = (logs.new_empty(self.batch, self.chunks, 3, self.width) for _ in range(2))
        summarize[self.grid](qkv, dy, means, logs, summaries, self.length, self.width, reverse)
        scan[self.batch, self.blocks](summaries, running, self.length, self.width, reverse, num_warps=2)
        return running


class _FusedAFT(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, biases: Tensor) -> Tensor:
        launch, shape = _Launch(qkv, biases), qkv[:, :, 0].shape
        y, means, logs = qkv.new_empty(shape), qkv.new_empty(shape), qkv.new_empty(shape, dtype=torch.float32)
        forward[launch.grid](qkv, biases, launch.running(qkv, y, means, logs, False), y, means, logs, *launch.rest)
        ctx.save_for_backward(qkv, biases, means, logs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        (qkv, biases, means, logs), learned, dy = ctx.saved_tensors, ctx.needs_input_grad[1], dy.contiguous()
        launch, dqkv = _Launch(qkv, biases), torch.empty_like(qkv)
        parts = biases.new_zeros(launch.batch * launch.blocks if learned else 1, *biases.shape)
        running = launch.running(qkv, dy, means, logs, True)
        backward[launch.grid](qkv, biases, running, dy, means, logs, dqkv, parts, *launch.rest, learned)
        return dqkv, parts.sum(0) if learned else None


def fused_aft(qkv: Tensor, biases: Tensor) -> Tensor:
    """`qkv` is `[batch, length, 3, channels]`, and `biases` come from `bias_blocks`."""
    return _FusedAFT.apply(qkv.contiguous(), biases.float().contiguous())
