"""The store: flat buffers that hold the weights, their fp32 gradient sums and masters, and the update rule's state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from megalite.mpu.grid import Axis, all_gather, get_grid, reduce_scatter
from megalite.mpu.shards import Member, Shard

BUCKET_SIZE = 1 << 25  # elements: enough to fill a link, and few enough for most reductions to overlap backward
_ALIGNMENT = 64  # elements; fast kernels need aligned weights
_MOST_GRAIN = 1 << 16

NameState = Callable[[Shard], tuple[str, ...]]  # the fp32 tensors that an update rule keeps for a parameter


@dataclass
class Piece:
    """The rows of a parameter that this rank updates, as views of its bucket's buffers."""

    shard: Shard
    primary: bool  # of all the ranks that hold these rows, this one counts and saves them
    master: Tensor
    grad: Tensor
    state: dict[str, Tensor]


class Bucket:
    """Parameters that are reduced and updated together.

    The buffer is cut into one equal segment for each owner. A parameter starts at a multiple of its row length and
    a segment's length is a multiple of them all, so every cut falls between rows: one reduce-scatter serves the
    bucket, and each owner's part of a parameter is still a rectangle.
    """

    def __init__(self, members: Sequence[Member], dtype: torch.dtype, owners: Axis, name_state: NameState) -> None:
        grid = get_grid()
        first = members[0].shard
        self.owners = owners
        self.tied = first.tied
        self.split = first.split
        self.partial = first.partial
        self.chunk = first.chunk
        self.holds_matrices = len(first.shape) > 1
        self.primary = first.primary and (owners.size > 1 or grid.copies.rank == 0)
        self.parameters = [member.tensor for member in members]
        self.starts, length = lay_out(members, owners.size)
        own = slice(owners.rank * length, (owners.rank + 1) * length)

        exact = torch.zeros(length * owners.size, device=grid.device)
        for view, parameter in zip(self._views(exact), self.parameters, strict=True):
            view.copy_(parameter.detach())
        grid.copies.broadcast(exact)  # a user's module may not have drawn the same numbers on every replica
        if not self.split:
            grid.tensor.broadcast(exact)

        self.weights = exact.to(dtype)
        self.own_weights = self.weights[own]
        self.master = self.own_weights if dtype == torch.float32 else exact[own].clone()
        self.grads = torch.zeros_like(exact)
        self.own_grads = self.grads[own]
        self.state = {name: torch.zeros_like(self.master) for name in name_state(first)}
        for view, parameter in zip(self._views(self.weights), self.parameters, strict=True):
            parameter.data = view
        self.sums = self._views(self.grads)
        self.pieces = self._cut_pieces(members, own)

        self.is_stale = True  # the sums still hold the last step's values
        self.missing = len(members)  # gradients that this backward pass has not delivered yet
        self.is_final = False  # that pass is the step's last for these parameters
        self.reduction: dist.Work | None = None

    def _views(self, buffer: Tensor) -> list[Tensor]:
        """Each parameter's place in a whole buffer."""
        places = zip(self.starts, self.parameters, strict=True)
        return [buffer[start : start + parameter.numel()].view(parameter.shape) for start, parameter in places]

    def _cut_pieces(self, members: Sequence[Member], own: slice) -> list[Piece]:
        pieces = []
        for start, (shard, parameter) in zip(self.starts, members, strict=True):
            begin = max(start, own.start)
            end = min(start + parameter.numel(), own.stop)
            if begin < end:
                row = math.prod(shard.sizes[1:])
                rows = shard.rows((begin - start) // row, (end - start) // row)
                span = slice(begin - own.start, end - own.start)
                master = self.master[span].view(rows.sizes)
                grad = self.own_grads[span].view(rows.sizes)
                state = {name: buffer[span].view(rows.sizes) for name, buffer in self.state.items()}
                pieces.append(Piece(rows, self.primary, master, grad, state))
        return pieces

    def collect(self) -> None:
        """Move the gradients that autograd made into the fp32 sums."""
        delivered = [parameter.grad for parameter in self.parameters]
        ready = {place: gradient for place, gradient in enumerate(delivered) if gradient is not None}
        gradients = list(ready.values())
        if self.is_stale and len(ready) < len(self.parameters):
            self.grads.zero_()
        if ready and self.is_stale:
            torch._foreach_copy_([self.sums[place] for place in ready], gradients)
        elif ready and self.weights.dtype == torch.float32:
            torch._foreach_add_([self.sums[place] for place in ready], gradients)
        elif ready:
            # Given two dtypes, _foreach_add_ would launch a kernel for each parameter.
            staged = torch.zeros_like(self.weights)
            views = self._views(staged)
            torch._foreach_copy_([views[place] for place in ready], gradients)
            self.grads.add_(staged)
        for parameter in self.parameters:
            parameter.grad = None
        self.is_stale = False

    def start_reduction(self) -> None:
        """A plain sum over the replicas: the loss was already divided by the whole batch's count."""
        copies = get_grid().copies
        if self.owners.size > 1:
            self.reduction = reduce_scatter(self.own_grads, self.grads, group=copies.group, async_op=True)
        elif copies.size > 1:
            self.reduction = dist.all_reduce(self.grads, group=copies.group, async_op=True)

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
        self.reduction = None
        self.is_stale = True
        self.is_final = False

    def publish(self) -> None:
        """Make the master weights the model's, on every replica."""
        if self.master is not self.own_weights:
            self.own_weights.copy_(self.master)
        if self.owners.size > 1:
            all_gather(self.weights, self.own_weights, group=self.owners.group)


def lay_out(members: Sequence[Member], owners: int) -> tuple[list[int], int]:
    """Where each parameter starts in a bucket's buffer, and the length of an owner's segment."""
    starts = []
    end = 0
    for member in members:
        starts.append(_round_up(end, _common_grain([member])))
        end = starts[-1] + member.tensor.numel()
    return starts, _round_up(end, owners * _common_grain(members)) // owners


def group_members(members: Sequence[Member], name_state: NameState) -> list[list[Member]]:
    """Each bucket's parameters, in the order in which backward fills the buckets.

    A tied parameter is alone in its bucket, so that both stages lay it out alike. The others share one only if they are
    of one chunk, and both the tensor ranks and the update rule treat them alike.
    """
    groups: list[list[Member]] = []
    filling: dict[object, list[Member]] = {}
    for member in reversed([member for member in members if not member.shard.tied]):
        shard = member.shard
        kind = shard.split, shard.partial, shard.chunk, len(shard.shape) > 1, name_state(shard)
        if kind not in filling or not _has_room(filling[kind], member):
            filling[kind] = []
            groups.append(filling[kind])
        filling[kind].append(member)

    places = {member.shard.name: place for place, member in enumerate(members)}
    groups.sort(key=lambda group: -places[group[-1].shard.name])
    tied = sorted((member for member in members if member.shard.tied), key=lambda member: member.shard.name)
    return groups + [[member] for member in tied]


def _has_room(group: Sequence[Member], member: Member) -> bool:
    return sum(one.tensor.numel() for one in group) < BUCKET_SIZE and _common_grain([*group, member]) <= _MOST_GRAIN


def _common_grain(members: Sequence[Member]) -> int:
    return math.lcm(_ALIGNMENT, *(math.prod(member.shard.sizes[1:]) for member in members))


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
