"""Transfers between neighbouring stages. A stage hands on a tuple of tensors, after a header with their shapes.

NCCL has no tags, and runs a pair of ranks' transfers in the order posted. So each process group carries one kind of
tensor in one direction.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megalite.messages import UserError
from megalite.mpu.data import MAX_DIMS
from megalite.mpu.grid import Axis, Grid

Activations = tuple[Tensor, ...]

_MAX_TENSORS = 4
_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool]
_HEADER_SHAPE = (_MAX_TENSORS, 3 + MAX_DIMS)  # a row for each tensor: its dtype, requires_grad, ndim and sizes
_ABSENT = -1


class Neighbour(NamedTuple):
    rank: int
    activations: Axis
    gradients: Axis


class Transfer(NamedTuple):
    """A send or a receive that is under way."""

    work: dist.Work | None  # None for an empty tensor
    tensor: Tensor
    requires_grad: bool = False

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.tensor


class Link:
    """The stages form a ring: with several chunks a rank, the last rank hands on to the first."""

    def __init__(self, grid: Grid, chunks: int = 1) -> None:
        self.stage = grid.pipeline.rank
        self.stages = grid.pipeline.size
        self.chunks = chunks
        self.device = grid.device
        # gloo sends and receives host memory only.
        self.wire = torch.device("cpu") if grid.pipeline.is_gloo else grid.device

        along = (grid.pipeline, grid.pipeline_back)
        around = (grid.ends, grid.ends_back)
        following = (self.stage + 1) % self.stages
        self.before = Neighbour(grid.pipeline.ranks[self.stage - 1], *(along if self.stage > 0 else around))
        self.after = Neighbour(grid.pipeline.ranks[following], *(along if following > 0 else around))

        # A send keeps its tensor alive until it is awaited, which it is once two newer ones of its kind are posted.
        self.sent_activations: deque[list[Transfer]] = deque()
        self.sent_gradients: deque[list[Transfer]] = deque()
        self._connect()

    def is_first(self, chunk: int) -> bool:
        return self.stage == 0 and chunk == 0

    def is_last(self, chunk: int) -> bool:
        return self.stage == self.stages - 1 and chunk == self.chunks - 1

    def _connect(self) -> None:
        """NCCL's first transfer between two ranks blocks both hosts. Here they come in an order that cannot jam."""
        token = torch.zeros(1, device=self.wire)
        edges = self.stages if self.chunks > 1 else self.stages - 1
        for edge in range(edges):
            if self.stage == edge:
                for axis in (self.after.activations, self.after.gradients):
                    _post(dist.isend, token, self.after.rank, axis.group).wait()
            if self.stage == (edge + 1) % self.stages:
                for axis in (self.before.activations, self.before.gradients):
                    _post(dist.irecv, token, self.before.rank, axis.group).wait()

    def send_activations(self, outputs: Activations) -> None:
        """The header goes over gloo, so that the receiver learns the shapes without waiting for its device."""
        peer, axis, _ = self.after
        payload = [self._to_wire(output) for output in outputs]
        transfers = [_post(dist.isend, _make_header(outputs), peer, axis.host)]
        transfers += [_post(dist.isend, tensor, peer, axis.group) for tensor in payload]
        _remember(self.sent_activations, transfers)

    def receive_activations(self) -> list[Transfer]:
        peer, axis, _ = self.before
        header = _post(dist.irecv, torch.empty(_HEADER_SHAPE, dtype=torch.int64), peer, axis.host).wait()
        transfers = []
        for dtype, requires_grad, ndim, *sizes in header.tolist():
            if dtype != _ABSENT:
                buffer = torch.empty(sizes[:ndim], dtype=_DTYPES[dtype], device=self.wire)
                transfer = _post(dist.irecv, buffer, peer, axis.group)
                transfers.append(transfer._replace(requires_grad=bool(requires_grad)))
        return transfers

    def send_gradients(self, inputs: Activations) -> None:
        """Those of the inputs that take one."""
        peer, _, axis = self.before
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        gradients = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in wanted]
        payload = [self._to_wire(gradient) for gradient in gradients]
        _remember(self.sent_gradients, [_post(dist.isend, tensor, peer, axis.group) for tensor in payload])

    def receive_gradients(self, outputs: Activations) -> list[Transfer]:
        peer, _, axis = self.after
        buffers = [torch.empty(output.shape, dtype=output.dtype, device=self.wire) for output in outputs]
        return [_post(dist.irecv, buffer, peer, axis.group) for buffer in buffers]

    def collect(self, receives: Sequence[Transfer]) -> Activations:
        """The tensors of posted receives, on the device."""
        return tuple(one.wait().to(self.device).requires_grad_(one.requires_grad) for one in receives)

    def flush(self) -> None:
        for sent in (self.sent_activations, self.sent_gradients):
            while sent:
                _wait_for(sent.popleft())

    def _to_wire(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.wire).contiguous()


def _make_header(outputs: Activations) -> Tensor:
    if len(outputs) > _MAX_TENSORS:
        raise UserError(f"a stage hands on {len(outputs)} tensors, and the limit is {_MAX_TENSORS}. Join some of them.")
    rows = [[_ABSENT] * _HEADER_SHAPE[1] for _ in range(_MAX_TENSORS)]
    for row, output in zip(rows, outputs, strict=False):
        requires_grad = output.requires_grad and torch.is_grad_enabled()
        row[: 3 + output.ndim] = [_DTYPES.index(output.dtype), requires_grad, output.ndim, *output.shape]
    return torch.tensor(rows)


def _post(
    operation: Callable[..., dist.Work | None], tensor: Tensor, peer: int, group: dist.ProcessGroup | None
) -> Transfer:
    return Transfer(operation(tensor, peer, group) if tensor.numel() else None, tensor)


def _remember(sent: deque[list[Transfer]], transfers: list[Transfer]) -> None:
    sent.append(transfers)
    if len(sent) > 2:
        _wait_for(sent.popleft())


def _wait_for(transfers: Sequence[Transfer]) -> None:
    for transfer in transfers:
        transfer.wait()
