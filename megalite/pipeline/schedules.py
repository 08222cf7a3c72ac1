"""The order of a stage's forward and backward passes, and the one function that follows such an order."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from megalite.pipeline.link import Link

Pass = tuple[Literal["forward", "backward"], int]  # and the micro-batch


def forward_only(count: int) -> list[Pass]:
    return [("forward", i) for i in range(count)]


def one_forward_one_backward(count: int, stage: int, stages: int) -> list[Pass]:
    """1F1B: a stage runs ahead until the pipeline is full and then alternates, which bounds its live activations."""
    ahead = min(stages - stage - 1, count)
    passes = forward_only(ahead)
    for i in range(count):
        if i + ahead < count:
            passes.append(("forward", i + ahead))
        passes.append(("backward", i))
    return passes


def run_schedule(
    passes: Sequence[Pass],
    link: Link,
    forward: Callable[[int, Tensor | None], Tensor],
    backward: Callable[[Tensor, Tensor | None, bool], None],
) -> None:
    """`forward(i, input)` gives the stage's output or the loss; `backward(output, its gradient, is the last one)`.

    A pass's send stays in flight until the next pass's receive is posted, and then both are awaited. So two
    neighbours that send to each other at once cannot block, even where a send lasts until it is received.
    """
    live: dict[int, tuple[Tensor | None, Tensor]] = {}
    for number, (direction, i) in enumerate(passes, 1):
        if direction == "forward":
            given = link.receive_activation()
            output = forward(i, given)
            link.send_activation(output)
            if torch.is_grad_enabled():
                live[i] = given, output
        else:
            given, output = live.pop(i)
            backward(output, link.receive_gradient(output), number == len(passes))
            link.send_gradient(given)
    link.wait()
