"""The order of a rank's forward and backward passes, and the points at which it posts its receives.

NCCL has a rule that is easy to miss: whenever the host waits for the whole device, every send and receive that it has
posted must be able to finish. `--profile` waits in that way, and so does the first load of any kernel. So a rank cannot
put off a receive until it needs the tensor, since its neighbour may be stuck behind the send.

All ranks therefore work out one timetable, in which every pass has a start and an end. A receive is posted before the
first pass that starts after the sender's pass did (for a gradient) or once that has ended (for an activation, whose
header blocks the host). A pass then depends only on passes that start earlier, so no cycle of waits can form.
"""

import functools
from collections import deque
from typing import NamedTuple

_FORWARD_TICKS = 1
_BACKWARD_TICKS = 2


class Pass(NamedTuple):
    forward: bool
    micro_batch: int
    chunk: int


class Turn(NamedTuple):
    """A pass, and the passes whose inputs the rank starts to receive just before it."""

    receives: tuple[Pass, ...]
    run: Pass


class _Span(NamedTuple):
    start: int
    end: int


_Placed = tuple[int, Pass]  # a pipeline rank, and one of its passes


def _rounds(count: int, stages: int, chunks: int, forward: bool) -> list[list[Pass]]:
    """As many micro-batches at a time as there are stages go through one chunk after another."""
    order = range(chunks) if forward else range(chunks)[::-1]
    groups = [range(start, min(start + stages, count)) for start in range(0, count, stages)]
    return [[Pass(forward, micro_batch, chunk) for chunk in order for micro_batch in group] for group in groups]


def forward_only(count: int, stages: int, chunks: int) -> list[Pass]:
    return [one for group in _rounds(count, stages, chunks, forward=True) for one in group]


def one_forward_one_backward(count: int, stage: int, stages: int, chunks: int) -> list[Pass]:
    """1F1B: a rank runs ahead until the pipeline is full and then alternates, which bounds its live activations.

    With several chunks this is the interleaved schedule (Narayanan et al. 2021). That needs whole rounds, so the
    short batch at the end of an epoch drains the pipeline after each round.
    """
    forward_rounds = _rounds(count, stages, chunks, forward=True)
    backward_rounds = _rounds(count, stages, chunks, forward=False)
    if chunks > 1 and count % stages:
        return [one for there, back in zip(forward_rounds, backward_rounds, strict=True) for one in there + back]

    later_stages = stages - stage - 1
    warm_up = later_stages if chunks == 1 else 2 * later_stages + (chunks - 1) * stages
    forwards = forward_only(count, stages, chunks)
    passes = forwards[:warm_up]
    remaining = deque(forwards[warm_up:])
    for group in backward_rounds:
        for backward in group:
            if remaining:
                passes.append(remaining.popleft())
            passes.append(backward)
    return passes


@functools.lru_cache(maxsize=64)
def make_schedule(count: int, stage: int, stages: int, chunks: int, train: bool) -> tuple[Turn, ...]:
    """What one pipeline rank does for `count` micro-batches."""
    if train:
        orders = [one_forward_one_backward(count, rank, stages, chunks) for rank in range(stages)]
    else:
        orders = [forward_only(count, stages, chunks)] * stages
    spans = _make_timetable(orders, chunks)

    due = []  # each pass that has a sender, after the tick from which its receive is posted
    for one in orders[stage]:
        sender = _sender_of(stage, one, stages, chunks)
        if sender is not None:
            tick = spans[sender].end if one.forward else spans[sender].start + 1
            due.append((tick, one))
    waiting = deque(sorted(due))

    turns = []
    for one in orders[stage]:
        receives = []
        while waiting and waiting[0][0] <= spans[stage, one].start:
            receives.append(waiting.popleft()[1])
        receives.sort(key=lambda receive: receive.forward)  # gradients first, since they do not block the host
        turns.append(Turn(tuple(receives), one))
    return tuple(turns)


def _sender_of(stage: int, one: Pass, stages: int, chunks: int) -> _Placed | None:
    """The pass that makes this one's input. The model's two ends have none."""
    place = one.chunk * stages + stage + (-1 if one.forward else 1)
    if not 0 <= place < chunks * stages:
        return None
    return place % stages, one._replace(chunk=place // stages)


def _make_timetable(orders: list[list[Pass]], chunks: int) -> dict[_Placed, _Span]:
    """Each pass starts as soon as its rank is free and its input is made."""
    spans: dict[_Placed, _Span] = {}
    queues = [deque(order) for order in orders]
    free_at = [0] * len(orders)
    while any(queues):
        placed_before = len(spans)
        for stage, queue in enumerate(queues):
            while queue:
                sender = _sender_of(stage, queue[0], len(orders), chunks)
                if sender is not None and sender not in spans:
                    break
                one = queue.popleft()
                start = max(free_at[stage], spans[sender].end if sender else 0)
                free_at[stage] = start + (_FORWARD_TICKS if one.forward else _BACKWARD_TICKS)
                spans[stage, one] = _Span(start, free_at[stage])
        assert len(spans) > placed_before, "the stages' orders wait for each other"
    return spans
