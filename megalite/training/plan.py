"""What a layout costs, worked out without running it: memory a rank, bytes sent a step, and idle time."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megalite.config import Settings
from megalite.mpu.grid import Axis, Grid, alone, in_chunk
from megalite.mpu.shards import Member, mark_tied, model_shards
from megalite.nn.footprint import FP32_BYTES, Footprint, ring_bytes
from megalite.nn.stage import Stage
from megalite.optim.buckets import group_members, lay_out
from megalite.optim.optimizer import choose_rule
from megalite.pipeline.schedules import one_forward_one_backward
from megalite.specs import ModelSpec


@dataclass(frozen=True)
class Cost:
    memory: int  # bytes of tensors at the peak, on the fullest rank
    sent: dict[str, int]  # bytes a step by each kind of parallelism, from the rank that sends the most
    idle: float  # the pipeline's share of a step
    flops: float  # a step, on the busiest rank
    layer_calls: int  # a step, on that rank


def estimate_cost(spec: ModelSpec, settings: Settings, stages: Sequence[int] = ()) -> Cost:
    """Every sample is taken to be as large as the flags allow. The ends and their neighbours stand for the stages."""
    depth = settings.layout.pipeline_model_parallel_size
    ranks = [_Rank(spec, settings, stage) for stage in stages or sorted({0, min(1, depth - 1), depth - 1})]
    bubbles = (depth - 1) / settings.count_chunks()
    return Cost(
        memory=max(rank.peak_memory() for rank in ranks),
        sent=max((rank.bytes_sent() for rank in ranks), key=lambda sent: sum(sent.values())),
        idle=bubbles / (bubbles + len(ranks[0].micro_batches)),
        flops=max(rank.flops() for rank in ranks),
        layer_calls=max(rank.layers * len(rank.micro_batches) for rank in ranks),
    )


def count_parameters(spec: ModelSpec, settings: Settings) -> int:
    with alone(), torch.device("meta"):
        return sum(parameter.numel() for parameter in spec.stage(config=settings).parameters())


def _build_chunks(spec: ModelSpec, settings: Settings, stage: int) -> tuple[list[Stage], list[Member]]:
    layout = settings.layout
    tensor = Axis(tuple(range(layout.tensor_model_parallel_size)))
    grid = Grid(tensor=tensor, pipeline=Axis(tuple(range(layout.pipeline_model_parallel_size)), stage))
    count = settings.count_chunks()
    chunks = []
    for chunk in range(count):
        with torch.device("meta"), alone(grid), in_chunk(chunk, count):
            chunks.append(spec.stage(config=settings))
    with alone(dataclasses.replace(grid, pipeline=Axis())):
        return chunks, model_shards(chunks)


class _Rank:
    """The first tensor and context rank of a stage, which hold the larger shares."""

    def __init__(self, spec: ModelSpec, settings: Settings, stage: int) -> None:
        layout = settings.layout
        self.settings = settings
        self.stage = stage
        self.tensor = layout.tensor_model_parallel_size
        self.context = layout.context_parallel_size
        self.depth = layout.pipeline_model_parallel_size
        self.copies = layout.data_parallel_size * self.context
        self.owners = self.copies if layout.use_distributed_optimizer else 1

        self.chunks, members = _build_chunks(spec, settings, stage)
        if self.depth > 1 and stage in (0, self.depth - 1):
            _, other_end = _build_chunks(spec, settings, self.depth - 1 - stage)
            members = mark_tied(members, {member.shard.name for member in other_end})
        self.name_state = choose_rule(settings).name_state
        self.frozen = sum(member.tensor.numel() for member in members if not member.tensor.requires_grad)
        members = [member for member in members if member.tensor.requires_grad]
        groups = group_members(members, self.name_state)
        self.buckets = [(group[0].shard, lay_out(group, self.owners)[1]) for group in groups]  # and a segment's length
        gathered = [shard for shard, _ in members if "momentum" in self.name_state(shard)]
        # The elements of the whole matrices that this rank owns, on average.
        self.whole_matrices = sum(math.prod(shard.shape) for shard in gathered) / (self.tensor * self.copies)
        self.layers = sum(len(chunk.layers) for chunk in self.chunks)

        self.costs = spec.costs(self.chunks[0].settings)
        self.item_size = FP32_BYTES if settings.speed.fp32 else 2

        samples = settings.length.global_batch_size // layout.data_parallel_size
        size = settings.length.micro_batch_size
        self.micro_batches = [min(size, samples - start) for start in range(0, samples, size)]

    def bytes_sent(self) -> dict[str, int]:
        """All but the scalars that a step reports, and the headers that carry shapes."""
        sent = dict.fromkeys(("tensor", "context", "pipeline", "data"), 0)
        for shard, segment in self.buckets:
            whole = segment * self.owners
            way_back = self.item_size if self.owners > 1 else FP32_BYTES  # the new weights, or the summed gradients
            sent["data"] += ring_bytes(FP32_BYTES * whole, self.copies) + ring_bytes(way_back * whole, self.copies)
            size = FP32_BYTES * segment
            if shard.tied:
                sent["pipeline"] += size
            if self.tensor > 1 and not shard.split:
                sent["tensor"] += 2 * ring_bytes(size, self.tensor) if shard.partial else size
        sent["data"] += self._sent_for_whole_matrices()
        for footprint in self._list_footprints():
            sent["tensor"] += footprint.sent_over_tensor()
            sent["context"] += footprint.sent_over_context() if self.context > 1 else 0
            sent["pipeline"] += footprint.sent_over_pipeline()
        return sent

    def _list_footprints(self) -> list[Footprint]:
        return [self.costs.footprint(chunk, samples) for samples in self.micro_batches for chunk in self.chunks]

    def _sent_for_whole_matrices(self) -> int:
        """On average: a piece goes to its owner unless that has a copy, and comes back to each other holder."""
        ranks = self.tensor * self.copies
        pieces = self.tensor * self.owners
        there = (pieces - 1) / pieces
        back = ranks / pieces - 1 / pieces
        return int(self.item_size * self.whole_matrices * (there + back))

    def peak_memory(self) -> int:
        state = self.item_size * (self.whole_matrices + self.frozen)
        for shard, segment in self.buckets:
            own_copies = len(self.name_state(shard)) + (1 if self.item_size < FP32_BYTES else 0)  # and the masters
            state += segment * (self.owners * (self.item_size + FP32_BYTES) + own_copies * FP32_BYTES)
        return int(state + self.item_size * self._peak_elements())

    def _peak_elements(self) -> float:
        """Of activations, as the schedule's passes make and free them."""
        footprints = [self.costs.footprint(chunk, self.micro_batches[0]) for chunk in self.chunks]
        sizes = [footprint.kept() for footprint in footprints]
        peak = live = 0.0
        for one in one_forward_one_backward(len(self.micro_batches), self.stage, self.depth, len(self.chunks)):
            live += sizes[one.chunk] if one.forward else -sizes[one.chunk]
            peak = max(peak, live)
        passing = max(footprint.passing() for footprint in footprints)
        largest_bucket = max((segment for _, segment in self.buckets), default=0) * self.owners
        return passing + max(peak, peak / 2 + largest_bucket)  # whose gradients wait to be summed

    def flops(self) -> float:
        return 2 * sum(footprint.products() for footprint in self._list_footprints())
