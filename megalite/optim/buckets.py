"""Flat buffers that hold the weights, their fp32 gradient sums and their fp32 master copies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megalite.mpu.grid import Axis, all_gather, get_grid, reduce_scatter
from megalite.mpu.shards import Shard

BUCKET_SIZE = 1 << 25  # elements: enough to fill a link, and few enough for most reductions to overlap backward
_ALIGNMENT = 64  # elements; fast kernels need aligned weights
_MOST_GRAIN = 1 << 16

Member = tuple[Shard, Tensor]


@dataclass
class Piece:
    """The rows of a parameter that this rank updates."""

    shard: Shard
    primary: bool  # of all the ranks that hold these rows, this one counts and saves them
    master: Tensor
    grad: Tensor


class Bucket:
    """Parameters that are reduced together.

    The buffer is cut into one equal segment for each owner. A parameter starts at a multiple of its row length and
    a segment's length is a multiple of them all, so every cut falls between rows: one reduce-scatter serves the
    bucket, and each owner's part of a parameter is still a rectangle.
    """

    def __init__(self, members: Sequence[Member], dtype: torch.dtype, owners: Axis) -> None:
        grid, first = get_grid(), members[0][0]
        self.owners, self.tied, self.split = owners, first.tied, first.split
        self.partial, self.chunk = first.partial, first.chunk
        self.primary = first.primary and (owners.size > 1 or grid.copies.rank == 0)
        self.parameters = [parameter for _, parameter in members]
        starts, length = lay_out(members, owners.size)
        low, high = owners.rank * length, (owners.rank + 1) * length

        weights = torch.zeros(length * owners.size, device=grid.device)
        for start, parameter in zip(starts, self.parameters, strict=True):
            weights[start : start + parameter.numel()] = parameter.detach().flatten()
        grid.copies.broadcast(weights)  # a user's module may not have drawn the same numbers on every replica
        if not self.split:
            grid.tensor.broadcast(weights)
        self.weights, self.grads = weights.to(dtype), torch.zeros_like(weights)
        self.own_weights, self.own_grads = self.weights[low:high], self.grads[low:high]
        self.master = self.own_weights if dtype == torch.float32 else weights[low:high].clone()

        self.sums, self.pieces = [], []
        for start, (shard, parameter) in zip(starts, members, strict=True):
            stop, row = start + parameter.numel(), math.prod(shard.sizes[1:])
            parameter.data = self.weights[start:stop].view(parameter.shape)
            self.sums.append(self.grads[start:stop].view(parameter.shape))
            if (begin := max(start, low)) < (finish := min(stop, high)):
                rows = shard.rows((begin - start) // row, (finish - start) // row)
                master, grad = (flat[begin - low : finish - low] for flat in (self.master, self.own_grads))
                self.pieces.append(Piece(rows, self.primary, master.view(rows.sizes), grad.view(rows.sizes)))
        self.empty = True  # the sums still hold the last step's values
        self.missing = len(members)  # gradients that this backward pass has not delivered yet
        self.final = False  # that pass is the step's last for these parameters
        self.reduction: Any = None

    def collect(self) -> None:
        """Move the gradients that autograd made into the fp32 sums."""
        ready = [(total, p.grad) for total, p in zip(self.sums, self.parameters, strict=True) if p.grad is not None]
        if self.empty and len(ready) < len(self.sums):
            self.grads.zero_()
        if ready:
            totals, grads = zip(*ready, strict=True)
            (torch._foreach_copy_ if self.empty else torch._foreach_add_)(totals, grads)
        for parameter in self.parameters:
            parameter.grad = None
        self.empty = False

    def start_reduction(self) -> None:
        """A plain sum over the replicas: the loss was already divided by the whole batch's count."""
        data = get_grid().copies
        if self.owners.size > 1:
            self.reduction = reduce_scatter(self.own_grads, self.grads, group=data.group, async_op=True)
        elif data.size > 1:
            self.reduction = dist.all_reduce(self.grads, group=data.group, async_op=True)

    def finish_reduction(self) -> None:
        grid = get_grid()
        if self.reduction is not None:
            self.reduction.wait()
        if self.tied:
            grid.ends.all_reduce(self.own_grads)
        if self.partial:
            grid.tensor.all_reduce(self.own_grads)
        elif not self.split:
            grid.tensor.broadcast(self.own_grads)  # equal but for rounding, which would let the copies drift apart
        self.reduction, self.empty, self.final = None, True, False

    def publish(self) -> None:
        """Make the master weights the model's, on every replica."""
        if self.master is not self.own_weights:
            self.own_weights.copy_(self.master)
        if self.owners.size > 1:
            all_gather(self.weights, self.own_weights, group=self.owners.group)


def lay_out(members: Sequence[Member], owners: int) -> tuple[list[int], int]:
    """Where each parameter starts in a bucket's buffer, and the length of an owner's segment."""
    starts, end = [], 0
    for shard, parameter in members:
        starts.append(_round_up(end, _grain(shard)))
        end = starts[-1] + parameter.numel()
    return starts, _round_up(end, owners * math.lcm(*(_grain(shard) for shard, _ in members))) // owners


def group_members(members: Sequence[Member]) -> list[list[Member]]:
    """Each bucket's parameters, in the order in which backward fills them.

    A tied parameter is alone in its bucket, so that both stages lay it out alike. The others share one only if they are
    of one chunk, and the tensor ranks treat them alike.
    """
    groups: list[list[Member]] = []
    filling: dict[object, list[Member]] = {}
    for shard, parameter in reversed([member for member in members if not member[0].tied]):
        group = filling.get(kind := (shard.split, shard.partial, shard.chunk), [])
        grain = math.lcm(_grain(shard), *(_grain(other) for other, _ in group))
        if not group or grain > _MOST_GRAIN or sum(other.numel() for _, other in group) >= BUCKET_SIZE:
            groups.append(group := [])
            filling[kind] = group
        group.append((shard, parameter))
    place = {shard.name: index for index, (shard, _) in enumerate(members)}
    groups.sort(key=lambda group: -place[group[-1][0].name])
    groups += [[member] for member in sorted(members, key=lambda member: member[0].name) if member[0].tied]
    return groups


def _grain(shard: Shard) -> int:
    return math.lcm(math.prod(shard.sizes[1:]), _ALIGNMENT)


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
