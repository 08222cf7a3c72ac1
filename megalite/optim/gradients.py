"""Backward passes into the buckets. In a step's last one, each bucket is reduced as soon as it is full."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from megalite.messages import UserError
from megalite.mpu.grid import get_grid
from megalite.optim.buckets import Bucket


class Gradients:
    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self.buckets = buckets
        self.started = 0  # buckets whose reduction has begun; every replica begins them in the same order
        self.hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._note_delivery, bucket))
            for bucket in buckets
            for parameter in bucket.parameters
        ]

    def close(self) -> None:
        """Python's collector cannot see through the hooks, so without this a sweep would keep every run's buffers."""
        for hook in self.hooks:
            hook.remove()

    def backward(
        self, outputs: Sequence[Tensor], gradients: Sequence[Tensor] | None, is_last: bool, chunk: int = 0
    ) -> None:
        """`is_last` says that this is the step's last micro-batch."""
        for bucket in self.buckets:
            if bucket.chunk == chunk:
                bucket.missing = len(bucket.parameters)
                bucket.is_final = is_last
        if outputs:
            torch.autograd.backward(outputs, gradients)

    def _note_delivery(self, bucket: Bucket, _parameter: Tensor) -> None:
        if bucket.reduction is not None:
            raise UserError(
                "a parameter got a second gradient in one backward pass, after its bucket was sent. Pass "
                "use_reentrant=False to torch.utils.checkpoint."
            )
        bucket.missing -= 1
        if bucket.missing == 0:
            bucket.collect()
            for waiting in self.buckets[self.started :]:
                if not waiting.is_final or waiting.missing > 0:
                    break
                waiting.start_reduction()
                self.started += 1

    def reduce(self) -> Tensor:
        """Finish the step's sums. Over all ranks, the results add up to the squared norm of the whole gradient."""
        for bucket in self.buckets:
            if bucket.missing or bucket.is_stale:  # some parameter went unused, or this replica had no samples
                bucket.collect()
        for bucket in self.buckets[self.started :]:
            bucket.start_reduction()
        self.started = 0
        squares = torch.zeros((), dtype=torch.float64, device=get_grid().device)
        for bucket in self.buckets:
            bucket.finish_reduction()
            if bucket.primary:
                squares += bucket.own_grads.dot(bucket.own_grads)
        return squares
