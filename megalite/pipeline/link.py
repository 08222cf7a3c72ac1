"""Transfers between neighbouring stages. Shapes change with every micro-batch, so a header goes first."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megalite.mpu.data import MAX_DIMS
from megalite.mpu.grid import Grid

_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool]


class Link:
    """On the first and the last stage, the calls that have no neighbour move nothing."""

    def __init__(self, grid: Grid) -> None:
        self.ahead, self.back, self.device = grid.pipeline, grid.pipeline_back, grid.device
        ranks, stage = grid.pipeline.ranks, grid.pipeline.rank
        self.before = ranks[stage - 1] if stage > 0 else None
        self.after = ranks[stage + 1] if stage + 1 < len(ranks) else None
        on_gloo = self.ahead.group is self.ahead.host  # which sends from host memory only
        self.wire = torch.device("cpu") if on_gloo else grid.device
        self.in_flight: list[tuple[Any, Tensor]] = []

    def send_activation(self, output: Tensor) -> None:
        if self.after is not None:
            wants_gradient = output.requires_grad and torch.is_grad_enabled()
            header = [_DTYPES.index(output.dtype), wants_gradient, output.ndim, *output.shape]
            # Over gloo, so that the receiver learns the shape without waiting for its device.
            self._post(dist.isend, torch.tensor(header + [0] * (MAX_DIMS - output.ndim)), self.after, self.ahead.host)
            self._post(dist.isend, output.detach().to(self.wire).contiguous(), self.after, self.ahead.group)

    def receive_activation(self) -> Tensor | None:
        if self.before is None:
            self.wait()
            return None
        header = torch.empty(3 + MAX_DIMS, dtype=torch.int64)
        dist.recv(header, self.before, self.ahead.host)
        dtype, wants_gradient, ndim, *sizes = header.tolist()
        activation = self._receive(sizes[:ndim], _DTYPES[dtype], self.before, self.ahead.group)
        return activation.requires_grad_(bool(wants_gradient))

    def send_gradient(self, given: Tensor | None) -> None:
        if self.before is not None and given is not None and given.requires_grad:
            gradient = torch.zeros_like(given) if given.grad is None else given.grad
            self._post(dist.isend, gradient.to(self.wire).contiguous(), self.before, self.back.group)

    def receive_gradient(self, output: Tensor) -> Tensor | None:
        if self.after is None or not output.requires_grad:
            self.wait()
            return None
        return self._receive(output.shape, output.dtype, self.after, self.back.group)

    def wait(self) -> None:
        for work, _ in self.in_flight:
            work.wait()
        self.in_flight.clear()

    def _receive(self, shape: Any, dtype: torch.dtype, peer: int, group: Any) -> Tensor:
        buffer = torch.empty(shape, dtype=dtype, device=self.wire)
        self._post(dist.irecv, buffer, peer, group)
        self.wait()
        return buffer.to(self.device)

    def _post(self, operation: Any, tensor: Tensor, peer: int, group: Any) -> None:
        if tensor.numel():
            self.in_flight.append((operation(tensor, peer, group), tensor))
