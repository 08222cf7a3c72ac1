"""The one function that follows a schedule."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from megalite.pipeline.link import Activations, Link, Transfer
from megalite.pipeline.schedules import Pass, Turn

Forward = Callable[[Pass, Activations], Activations]
Backward = Callable[[Pass, Activations, Activations | None], None]


def run_schedule(
    turns: Sequence[Turn],
    link: Link,
    forward: Forward,
    backward: Backward | None = None,
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    """Run one rank's passes, and the transfers between them.

    `forward(pass, inputs)` gives the stage's outputs, or on the last stage the loss. The first stage's inputs are
    empty. `backward(pass, outputs, gradients)` gets those outputs that require a gradient, and on the last stage None
    for their gradients. The waits for other stages happen inside `waiting()`.
    """
    inputs_of: dict[Pass, Activations] = {}  # by backward pass, as is the next
    outputs_of: dict[Pass, Activations] = {}
    arriving: dict[Pass, list[Transfer]] = {}

    for receives, one in turns:
        with waiting():
            for later in receives:
                if later.forward:
                    arriving[later] = link.receive_activations()
                else:
                    arriving[later] = link.receive_gradients(outputs_of[later])
            received = link.collect(arriving.pop(one)) if one in arriving else None

        if one.forward:
            outputs = forward(one, received or ())
            if not link.is_last(one.chunk):
                link.send_activations(outputs)
            if torch.is_grad_enabled():
                mirror = one._replace(forward=False)
                inputs_of[mirror] = received or ()
                outputs_of[mirror] = tuple(output for output in outputs if output.requires_grad)
        else:
            assert backward is not None
            backward(one, outputs_of.pop(one), received)
            link.send_gradients(inputs_of.pop(one))
    link.flush()
