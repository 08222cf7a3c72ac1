"""Transfers between neighbouring stages. Shapes change with every micro-batch, so a header goes first.

NCCL has no tags, and runs a pair of ranks' transfers in the order posted. So each group carries one kind of tensor in
one direction, and a send is awaited only once `window` newer ones of its kind are under way.
"""

from collections import deque
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megalite.mpu.data import MAX_DIMS
from megalite.mpu.grid import Axis, Grid

_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool]


class Neighbour(NamedTuple):
    rank: int
    activations: Axis
    gradients: Axis


class Transfer(NamedTuple):
    work: Any  # None for an empty tensor
    tensor: Tensor

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.tensor


class Link:
    """The stages form a ring: with several chunks a rank, the last rank hands on to the first."""

    def __init__(self, grid: Grid, chunks: int = 1) -> None:
        ranks, self.stage, self.stages = grid.pipeline.ranks, grid.pipeline.rank, grid.pipeline.size
        along, around = (grid.pipeline, grid.pipeline_back), (grid.ends, grid.ends_back)
        self.before = Neighbour(ranks[self.stage - 1], *(along if self.stage > 0 else around))
        following = (self.stage + 1) % self.stages
        self.after = Neighbour(ranks[following], *(along if following > 0 else around))
        self.chunks, self.device = chunks, grid.device
        self.wire = torch.device("cpu") if grid.pipeline.group is grid.pipeline.host else grid.device  # gloo's limit
        self.window = 2 if chunks == 1 else self.stages + 1
        self.sent = {kind: deque[Transfer]() for kind in ("header", "activation", "gradient")}
        self._connect()

    def is_first(self, chunk: int) -> bool:
        return self.stage == 0 and chunk == 0

    def is_last(self, chunk: int) -> bool:
        return self.stage == self.stages - 1 and chunk == self.chunks - 1

    def _connect(self) -> None:
        """NCCL's first transfer between two ranks blocks both hosts. Here they come in an order that cannot jam."""
        token = torch.zeros(1, device=self.wire)
        for edge in range(self.stages - (self.chunks == 1)):
            for operation, peer, stage in ((dist.isend, self.after, edge), (dist.irecv, self.before, edge + 1)):
                for axis in peer[1:] if stage % self.stages == self.stage else ():
                    _post(operation, token, peer.rank, axis.group).wait()

    def send_activation(self, output: Tensor) -> None:
        header = [_DTYPES.index(output.dtype), output.requires_grad and torch.is_grad_enabled(), output.ndim]
        peer, axis, _ = self.after
        # Over gloo, so that the receiver learns the shape without waiting for its device.
        self._send("header", torch.tensor([*header, *output.shape] + [0] * (MAX_DIMS - output.ndim)), peer, axis.host)
        self._send("activation", output.detach().to(self.wire), peer, axis.group)

    def receive_activation(self) -> Tensor:
        peer, axis, _ = self.before
        header = _post(dist.irecv, torch.empty(3 + MAX_DIMS, dtype=torch.int64), peer, axis.host).wait()
        dtype, wants_gradient, ndim, *sizes = header.tolist()
        activation = torch.empty(sizes[:ndim], dtype=_DTYPES[dtype], device=self.wire)
        _post(dist.irecv, activation, peer, axis.group).wait()
        return activation.to(self.device).requires_grad_(bool(wants_gradient))

    def send_gradient(self, given: Tensor) -> None:
        gradient = torch.zeros_like(given) if given.grad is None else given.grad
        self._send("gradient", gradient.to(self.wire), self.before.rank, self.before.gradients.group)

    def expect_gradient(self, output: Tensor) -> Transfer:
        buffer = torch.empty(output.shape, dtype=output.dtype, device=self.wire)
        return _post(dist.irecv, buffer, self.after.rank, self.after.gradients.group)

    def _send(self, kind: str, tensor: Tensor, peer: int, group: Any) -> None:
        self.sent[kind].append(_post(dist.isend, tensor.contiguous(), peer, group))
        if len(self.sent[kind]) > self.window:
            self.sent[kind].popleft().wait()

    def flush(self) -> None:
        for transfers in self.sent.values():
            while transfers:
                transfers.popleft().wait()


def _post(operation: Any, tensor: Tensor, peer: int, group: Any) -> Transfer:
    return Transfer(operation(tensor, peer, group) if tensor.numel() else None, tensor)
