"""The order of a rank's forward and backward passes, and the one function that follows such an order."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.pipeline.link import Link, Transfer


class Pass(NamedTuple):
    forward: bool
    micro_batch: int
    chunk: int


def _rounds(count: int, stages: int, chunks: int, forward: bool) -> list[list[Pass]]:
    """As many micro-batches at a time as there are stages go through one chunk after another."""
    order = range(chunks) if forward else range(chunks)[::-1]
    groups = [range(start, min(start + stages, count)) for start in range(0, count, stages)]
    return [[Pass(forward, i, chunk) for chunk in order for i in group] for group in groups]


def forward_only(count: int, stages: int = 1, chunks: int = 1) -> list[Pass]:
    return [one for group in _rounds(count, stages, chunks, True) for one in group]


def one_forward_one_backward(count: int, stage: int, stages: int, chunks: int = 1) -> list[Pass]:
    """1F1B: a rank runs ahead until the pipeline is full and then alternates, which bounds its live activations.

    With several chunks this is the interleaved schedule (Narayanan et al. 2021). That needs whole rounds, so the
    short batch at the end of an epoch drains the pipeline after each.
    """
    rounds = _rounds(count, stages, chunks, True), _rounds(count, stages, chunks, False)
    if chunks > 1 and count % stages:
        return [one for pair in zip(*rounds, strict=True) for group in pair for one in group]
    forwards, backwards = ([one for group in side for one in group] for side in rounds)
    ahead = stages - stage - 1 if chunks == 1 else 2 * (stages - stage - 1) + (chunks - 1) * stages
    passes = forwards[:ahead]
    for number, backward in enumerate(backwards):
        passes += [*forwards[ahead + number : ahead + number + 1], backward]
    return passes


def run_schedule(
    passes: Sequence[Pass],
    link: Link,
    forward: Callable[[Pass, Tensor | None], Tensor],
    backward: Callable[[Pass, Tensor, Tensor | None], None],
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    """`forward(pass, input)` gives the stage's output or the loss; `backward(pass, output, its gradient)`."""
    live: dict[tuple[int, ...], tuple[Tensor | None, Tensor]] = {}
    expected: Transfer | None = None

    def expect(one: Pass | None) -> Transfer | None:
        if one is None or one.forward or one[1:] not in live or link.is_last(one.chunk):
            return None
        output = live[one[1:]][1]
        return link.expect_gradient(output) if output.requires_grad else None

    for one, following in zip(passes, [*passes[1:], None], strict=False):
        if one.forward:
            with waiting():
                given = None if link.is_first(one.chunk) else link.receive_activation()
            expected = expect(following)  # so that it arrives during this pass
            output = forward(one, given)
            if not link.is_last(one.chunk):
                link.send_activation(output)
            if torch.is_grad_enabled():
                live[one[1:]] = given, output
        else:
            transfer, (given, output), expected = expected or expect(one), live.pop(one[1:]), None
            with waiting():
                gradient = transfer.wait().to(link.device) if transfer else None
            backward(one, output, gradient)
            if given is not None and given.requires_grad:
                link.send_gradient(given)
    link.flush()
