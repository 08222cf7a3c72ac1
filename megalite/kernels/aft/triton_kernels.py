"""The mixing in Triton. Each program takes one chunk of one sequence, and a block of channels.

With `p_ts = exp(k_s + w_ts - L_t)`, `m_t = sum_s p_ts v_s` and `g_t = dy_t sigmoid(q_t)`, the backward pass is
`dv_s = sum_t p_ts g_t` and `dk_s = v_s dv_s - sum_t p_ts g_t m_t`. That is the forward pass reversed in time, with
`-L_t` for the keys, so the two share their summaries and their scan. `means` holds `m`, and `logs` holds `L`.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads an annotation as the argument's type on the device, so only its constants have one.

import triton
import triton.language as tl

from megalite.kernels.aft import biases as limits

SIZE = tl.constexpr(limits.CHUNK)
SPAN = tl.constexpr(limits.SPAN)
MOST_BIAS = tl.constexpr(limits.MOST_BIAS)
LOW = tl.constexpr(limits.LOW)

kernel = triton.jit(do_not_specialize=["chunks"])  # it changes with the micro-batch, and must cause no recompile


@triton.jit
def _channels(BLOCK: tl.constexpr):
    return tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _span(bounds, sequence, width):
    """The offset of a sequence's first element, and its length."""
    start = tl.load(bounds + sequence)
    return start.to(tl.int64) * width, tl.load(bounds + sequence + 1) - start


@triton.jit
def _tile(chunk, channels, length, width):
    """A chunk's `[SIZE, BLOCK]` offsets within its sequence, and which of them exist."""
    positions = chunk * SIZE + tl.arange(0, SIZE)[:, None]
    return positions * width + channels, (positions < length) & (channels < width)


@triton.jit
def _load(pointers, mask, other):
    return tl.where(mask, tl.load(pointers, mask).to(tl.float32), other)


@triton.jit
def _summary_offsets(sequence, chunk, channels, chunks, width):
    return (sequence * chunks + chunk).to(tl.int64) * 3 * width + channels


@triton.jit
def _load_summary(summaries, sequence, chunk, channels, chunks, width):
    """A largest key, and two sums in units of its exponential. Outside the sequence they are empty."""
    at = summaries + _summary_offsets(sequence, chunk, channels, chunks, width)
    chunk += tl.zeros_like(channels)
    mask = (chunk >= 0) & (chunk < chunks) & (channels < width)
    return _load(at, mask, LOW), _load(at + width, mask, 0.0), _load(at + 2 * width, mask, 0.0)


@triton.jit
def _store_summary(summaries, sequence, chunk, channels, chunks, width, peak, first, second):
    at = summaries + _summary_offsets(sequence, chunk, channels, chunks, width)
    tl.store(at, peak, channels < width)
    tl.store(at + width, first, channels < width)
    tl.store(at + 2 * width, second, channels < width)


@triton.jit
def _bias_offsets(chunk, delay, bias_stride, reach):
    """From the targets in `chunk` to the sources `delay` chunks before."""
    rows = tl.arange(0, SIZE)[:, None]
    columns = (reach - delay) * SIZE + tl.arange(0, SIZE)[None, :]
    return chunk * bias_stride + rows * ((reach + 1) * SIZE) + columns


@kernel
def summarize(keys, firsts, seconds, q, summaries, bounds, chunks, width, BACKWARD: tl.constexpr, BLOCK: tl.constexpr):
    """Forward, it sums `v` and 1 by the keys `k`. Backward, it is given `L`, `dy` and `m`, and sums `g` and `g m`."""
    sequence = tl.program_id(0) // chunks
    chunk = tl.program_id(0) % chunks
    channels = _channels(BLOCK)
    base, length = _span(bounds, sequence, width)
    at, mask = _tile(chunk, channels, length, width)
    first = _load(firsts + base + at, mask, 0.0)
    if BACKWARD:
        key = -_load(keys + base + at, mask, -LOW)
        first *= tl.sigmoid(_load(q + base + at, mask, 0.0))
        second = first * _load(seconds + base + at, mask, 0.0)
    else:
        key = _load(keys + base + at, mask, LOW)
        second = mask.to(tl.float32)
    peak = tl.max(key, 0, keep_dims=True)
    shares = tl.exp(key - peak)
    first = tl.sum(shares * first, 0, keep_dims=True)
    second = tl.sum(shares * second, 0, keep_dims=True)
    _store_summary(summaries, sequence, chunk, channels, chunks, width, peak, first, second)


@kernel
def scan(summaries, running, bounds, chunks, width, BACKWARD: tl.constexpr, BLOCK: tl.constexpr):
    """Each chunk's summary together with all before it, or all after it."""
    sequence = tl.program_id(0)
    channels = _channels(BLOCK)
    first = tl.zeros((1, BLOCK), tl.float32)
    second = tl.zeros((1, BLOCK), tl.float32)
    peak = first + LOW
    for step in tl.range(chunks, num_stages=4):
        chunk = chunks - 1 - step if BACKWARD else step
        its_peak, its_first, its_second = _load_summary(summaries, sequence, chunk, channels, chunks, width)
        new_peak = tl.maximum(peak, its_peak)
        old_share = tl.exp(peak - new_peak)
        its_share = tl.exp(its_peak - new_peak)
        peak = new_peak
        first = old_share * first + its_share * its_first
        second = old_share * second + its_share * its_second
        _store_summary(running, sequence, chunk, channels, chunks, width, peak, first, second)


@kernel
def forward(
    q, k, v, biases, running, y, means, logs, bounds, chunks, width, bias_stride, reach,
    DOT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0) // chunks
    chunk = tl.program_id(0) % chunks
    channels = _channels(BLOCK)
    base, length = _span(bounds, sequence, width)
    if chunk * SIZE >= length:
        return
    at, mask = _tile(chunk, channels, length, width)
    rows = tl.arange(0, SIZE)[:, None]
    own_keys = _load(k + base + at, mask, LOW)
    far_peak, far_weighted, far_total = _load_summary(running, sequence, chunk - reach - 1, channels, chunks, width)
    unit = _load_summary(running, sequence, chunk - 1, channels, chunks, width)[0]

    mean = tl.zeros((SIZE, BLOCK), tl.float32)
    log = tl.zeros((SIZE, BLOCK), tl.float32)
    start = tl.zeros((1, BLOCK), tl.int32)  # in each channel, the first target that is not done
    while tl.min(start) < SIZE:
        unit = tl.maximum(unit, tl.max(tl.where(rows == start, own_keys, LOW), 0, keep_dims=True))
        far = tl.exp(far_peak - unit) + tl.zeros((SIZE, BLOCK), tl.float32)
        weighted = far * far_weighted
        total = far * far_total
        for delay in range(tl.minimum(reach, chunk) + 1):
            source, exists = _tile(chunk - delay, channels, length, width)
            shares = tl.exp(tl.minimum(_load(k + base + source, exists, LOW) - unit, SPAN + 1))
            values = _load(v + base + source, exists, 0.0)
            weights = tl.load(biases + _bias_offsets(chunk, delay, bias_stride, reach))
            weighted = tl.dot(weights, shares * values, weighted, input_precision=DOT)
            total = tl.dot(weights, shares, total, input_precision=DOT)
        pending = rows >= start
        total = tl.where(pending, total, 1.0)
        mean = tl.where(pending, weighted / total, mean)
        log = tl.where(pending, unit + tl.log(total), log)
        start = tl.min(tl.where((rows > start) & (own_keys > unit + SPAN), rows, SIZE), 0, keep_dims=True)

    tl.store(y + base + at, mean * tl.sigmoid(_load(q + base + at, mask, 0.0)), mask)
    tl.store(means + base + at, mean, mask)
    tl.store(logs + base + at, log, mask)


@kernel
def backward(
    q, k, v, biases, running, dy, means, logs, dq, dk, dv, dbiases, bounds, chunks, width, bias_stride, reach,
    DOT: tl.constexpr, LEARNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0) // chunks
    chunk = tl.program_id(0) % chunks
    channels = _channels(BLOCK)
    base, length = _span(bounds, sequence, width)
    if chunk * SIZE >= length:
        return
    at, mask = _tile(chunk, channels, length, width)
    gate = tl.sigmoid(_load(q + base + at, mask, 0.0))
    dgate = _load(dy + base + at, mask, 0.0) * _load(means + base + at, mask, 0.0)
    tl.store(dq + base + at, dgate * gate * (1 - gate), mask)

    keys = _load(k + base + at, mask, LOW)
    values = _load(v + base + at, mask, 0.0)
    far_peak, far_first, far_second = _load_summary(running, sequence, chunk + reach + 1, channels, chunks, width)
    far = tl.exp(keys + far_peak)
    sum_of_g = far * far_first
    sum_of_g_mean = far * far_second
    for delay in range(tl.minimum(reach + 1, tl.cdiv(length, SIZE) - chunk)):
        target, pending = _tile(chunk + delay, channels, length, width)
        g = _load(dy + base + target, pending, 0.0) * tl.sigmoid(_load(q + base + target, pending, 0.0))
        mean = _load(means + base + target, pending, 0.0)
        log = _load(logs + base + target, pending, -LOW)
        block = _bias_offsets(chunk + delay, delay, bias_stride, reach)
        weights = tl.trans(tl.load(biases + block))
        dweights = tl.zeros((SIZE, SIZE), tl.float32)
        while tl.max(pending.to(tl.int32)) > 0:
            unit = tl.min(tl.where(pending, log, -LOW), 0, keep_dims=True)
            later = pending & (log > unit + SPAN)
            first = tl.where(pending != later, g * tl.exp(tl.minimum(unit - log, 0.0)), 0.0)
            second = first * mean
            shares = tl.exp(tl.minimum(keys - unit, SPAN + MOST_BIAS + 1))
            sum_of_g += shares * tl.dot(weights, first, input_precision=DOT)
            sum_of_g_mean += shares * tl.dot(weights, second, input_precision=DOT)
            if LEARNED:
                dweights = tl.dot(first, tl.trans(shares * values), dweights, input_precision=DOT)
                dweights = tl.dot(-second, tl.trans(shares), dweights, input_precision=DOT)
            pending = later
        if LEARNED:
            tl.atomic_add(dbiases + block, dweights, sem="relaxed")
    tl.store(dk + base + at, values * sum_of_g - sum_of_g_mean, mask)
    tl.store(dv + base + at, sum_of_g, mask)
