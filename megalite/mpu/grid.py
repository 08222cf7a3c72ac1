"""The grid of ranks. Every process group is a slice of it.

Tensor ranks are neighbours, since they talk the most; then come the context ranks, the replicas and the stages.
Until `initialize_model_parallel` is called, the grid is one rank and needs no process group.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")
Group = dist.ProcessGroup | None

# PyTorch 2.13 renamed these.
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one along one direction."""

    ranks: tuple[int, ...] = (0,)  # their ranks in the job
    rank: int = 0  # this one's place among them
    group: Group = None  # for tensors on the device
    host: Group = None  # gloo, for what the host needs without waiting for the device

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def is_gloo(self) -> bool:
        return self.group is self.host

    def share(self, total: int, rank: int | None = None) -> range:
        """A rank's run of `total` things. The first ranks take one more where they do not divide evenly."""
        rank = self.rank if rank is None else rank
        each, extra = divmod(total, self.size)
        return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))

    def all_reduce(self, tensor: torch.Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, op, self.group)
        return tensor

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """From the axis's first rank."""
        if self.size > 1:
            dist.broadcast(tensor, self.ranks[0], self.group if tensor.is_cuda else self.host)
        return tensor

    def all_to_all(self, tensor: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Rank `i` gets the next `sent[i]` rows of `tensor`, and gives `received[i]` rows of the result."""
        if self.size == 1:
            return tensor
        on_wire = (tensor.cpu() if self.is_gloo else tensor).contiguous()
        result = on_wire.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(result, on_wire, received, sent, self.group)
        return result.to(tensor.device)

    def gather_objects(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.host)
        return values

    def broadcast_object(self, value: Value) -> Value:
        """The first rank's value, on every rank."""
        return self.gather_objects(value)[0]

    def barrier(self) -> None:
        self.gather_objects(None)


@dataclass(frozen=True)
class Grid:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    world: Axis = Axis()
    tensor: Axis = Axis()
    context: Axis = Axis()  # they share each sample's rows
    data: Axis = Axis()  # they share the batch
    copies: Axis = Axis()  # data x context: they hold the same weights
    pipeline: Axis = Axis()  # carries activations
    pipeline_back: Axis = Axis()  # the same ranks, for gradients: NCCL has no tags to tell the two apart
    model: Axis = Axis()  # tensor x pipeline: together they hold each weight
    ends: Axis = Axis()  # the first and the last stage: the tied embedding, and activations that go round again
    ends_back: Axis = Axis()  # the same ranks, for those activations' gradients
    background: Axis = Axis()  # every rank, for the thread that saves checkpoints


_PIPELINE, _DATA, _CONTEXT, _TENSOR = _EVERY_DIMENSION = (0, 1, 2, 3)  # of the grid

_grid = Grid()
_chunk = (0, 1)  # which of how many of this rank's parts of an interleaved model is being built or run


def get_grid() -> Grid:
    return _grid


@contextmanager
def alone(grid: Grid | None = None) -> Iterator[None]:
    """Inside, this process is a job of its own, or pretends to have another place."""
    global _grid
    before = _grid
    _grid = grid or Grid()
    try:
        yield
    finally:
        _grid = before


@contextmanager
def in_chunk(chunk: int, chunks: int) -> Iterator[None]:
    global _chunk
    before = _chunk
    _chunk = (chunk, chunks)
    try:
        yield
    finally:
        _chunk = before


def stage_place() -> tuple[int, int]:
    """This stage's number and the number of stages, where each chunk counts as one."""
    chunk, chunks = _chunk
    return chunk * _grid.pipeline.size + _grid.pipeline.rank, chunks * _grid.pipeline.size


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start inside do not pre-empt others when they wake (Linux's SCHED_BATCH).

    Otherwise gloo's thread takes the core from the one that holds its lock, and spins for a whole time slice. On 2
    cores this cut a small all-reduce from 1.0 to 0.3 ms with 2 ranks, and from 21 to 3.6 ms with 8.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _make_axis(ranks: torch.Tensor, along: tuple[int, ...], timeout: timedelta | None) -> Axis:
    """Make the groups of every line through `ranks` along those dimensions, and give this rank's."""
    me = dist.get_rank()
    uses_nccl = dist.get_backend() == "nccl"
    lines = ranks.movedim(along, tuple(range(-len(along), 0))).flatten(-len(along))
    mine = Axis((me,))
    for line in lines.reshape(-1, lines.shape[-1]).tolist():
        with _patient_threads():
            host = dist.new_group(line, timeout, backend="gloo" if uses_nccl else None)
        group = dist.new_group(line, timeout) if uses_nccl else host
        if me in line:
            mine = Axis(tuple(line), line.index(me), group, host)
    return mine


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    *,
    context_parallel_size: int = 1,
    device: torch.device | None = None,
    timeout: timedelta | None = None,
) -> None:
    """Create the groups. Every rank calls this, after `torch.distributed.init_process_group`."""
    global _grid
    sizes = pipeline_model_parallel_size, -1, context_parallel_size, tensor_model_parallel_size
    ranks = torch.arange(dist.get_world_size()).view(sizes)
    ends = ranks[[0, -1]]
    if device is None:
        uses_nccl = dist.get_backend() == "nccl"
        device = torch.device("cuda", torch.cuda.current_device()) if uses_nccl else torch.device("cpu")

    make_axis = functools.partial(_make_axis, timeout=timeout)
    only_me = Axis((dist.get_rank(),))
    has_stages = pipeline_model_parallel_size > 1
    has_context = context_parallel_size > 1
    data = make_axis(ranks, (_DATA,))
    _grid = Grid(
        device,
        world=make_axis(ranks, _EVERY_DIMENSION),
        tensor=make_axis(ranks, (_TENSOR,)),
        context=make_axis(ranks, (_CONTEXT,)) if has_context else only_me,
        data=data,
        copies=make_axis(ranks, (_DATA, _CONTEXT)) if has_context else data,
        pipeline=make_axis(ranks, (_PIPELINE,)),
        pipeline_back=make_axis(ranks, (_PIPELINE,)) if has_stages else only_me,
        model=make_axis(ranks, (_PIPELINE, _TENSOR)),
        ends=make_axis(ends, (_PIPELINE,)) if has_stages else only_me,
        ends_back=make_axis(ends, (_PIPELINE,)) if has_stages else only_me,
        background=make_axis(ranks, _EVERY_DIMENSION),
    )


def destroy_model_parallel() -> None:
    """Go back to a grid of one rank, and close this one's groups."""
    global _grid
    axes = [axis for axis in vars(_grid).values() if isinstance(axis, Axis)]
    _grid = Grid()
    for group in dict.fromkeys(group for axis in axes for group in (axis.group, axis.host)):
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)


def get_tensor_model_parallel_group() -> Group:
    return _grid.tensor.group


def get_tensor_model_parallel_rank() -> int:
    return _grid.tensor.rank


def get_tensor_model_parallel_world_size() -> int:
    return _grid.tensor.size


def get_pipeline_model_parallel_group() -> Group:
    return _grid.pipeline.group


def get_pipeline_model_parallel_rank() -> int:
    return _grid.pipeline.rank


def get_pipeline_model_parallel_world_size() -> int:
    return _grid.pipeline.size


def get_data_parallel_group() -> Group:
    return _grid.data.group


def get_data_parallel_rank() -> int:
    return _grid.data.rank


def get_data_parallel_world_size() -> int:
    return _grid.data.size


def is_pipeline_first_stage() -> bool:
    place, _ = stage_place()
    return place == 0


def is_pipeline_last_stage() -> bool:
    place, stages = stage_place()
    return place == stages - 1
