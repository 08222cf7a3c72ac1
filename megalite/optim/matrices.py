"""Whole matrices from the pieces that the ranks hold, each on one rank, and the way back.

Each weight has an owner among the ranks of its pipeline stage, chosen so that all have as much work. One all-to-all
brings the pieces to their owners, and another takes the results to every rank that holds a piece.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.mpu.grid import get_grid
from megalite.mpu.shards import Shard


class Holding(NamedTuple):
    rank: int  # in the job
    place: int  # among that rank's pieces
    shard: Shard


class Route(NamedTuple):
    """The tensors that go to each rank in turn, or that come from it."""

    tensors: list[Tensor]
    counts: list[int]  # of the elements, by rank


def choose_owners(shards: Sequence[Shard], ranks: Sequence[int]) -> dict[str, int]:
    """The costliest weights go first, each to the rank with the least work."""

    def cost(shard: Shard) -> int:
        return math.prod(shard.shape) * min(shard.shape[0] // shard.matrices, shard.shape[1])

    loads = dict.fromkeys(ranks, 0)
    owners = {}
    for shard in sorted(shards, key=lambda shard: (-cost(shard), shard.name)):
        owners[shard.name] = min(loads, key=loads.__getitem__)
        loads[owners[shard.name]] += cost(shard)
    return owners


class MatrixExchange:
    """Every rank of the job builds one, and calls its two methods."""

    def __init__(self, shards: Sequence[Shard], tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
        """`tensors` are this rank's pieces, which `gather` reads and `scatter` writes. They travel as `dtype`."""
        grid = get_grid()
        me = grid.world.rank
        everyones = grid.world.gather_objects((grid.pipeline.rank, list(shards)))
        ranks = [rank for rank, (stage, _) in enumerate(everyones) if stage == grid.pipeline.rank]
        holdings = [Holding(rank, place, shard) for rank in ranks for place, shard in enumerate(everyones[rank][1])]
        weights = {one.shard.name: one.shard for one in holdings}
        owners = choose_owners(list(weights.values()), ranks)
        self.dtype = dtype
        self.is_needed = any(theirs for _, theirs in everyones)

        by_kind = defaultdict(list)
        for name, shard in weights.items():
            if owners[name] == me:
                by_kind[shard.shape, shard.groups, shard.matrices].append(shard)
        self.batches: list[tuple[Shard, Tensor]] = []  # `[weights, rows, columns]`, and the record of one of them
        wholes: dict[str, Tensor] = {}
        for alike in by_kind.values():
            batch = torch.empty(len(alike), *alike[0].shape, dtype=dtype, device=grid.device)
            self.batches.append((alike[0], batch))
            wholes |= {shard.name: whole for shard, whole in zip(alike, batch, strict=True)}

        def route_to_owners(moved: Sequence[Holding]) -> tuple[Route, Route]:
            mine = [(owners[one.shard.name], tensors[one.place]) for one in moved if one.rank == me]
            owned = [(one.rank, wholes[one.shard.name][one.shard.index]) for one in moved if one.shard.name in wholes]
            return _make_route(mine), _make_route(owned)

        self.inward = route_to_owners(_choose_senders(holdings, owners))
        self.outward = route_to_owners(holdings)[::-1]

    def gather(self) -> None:
        """Fill `batches` from the pieces."""
        self._move(*self.inward)

    def scatter(self) -> None:
        """Write `batches` over the pieces."""
        self._move(*self.outward)

    def _move(self, source: Route, target: Route) -> None:
        grid = get_grid()
        parts = source.tensors
        if grid.world.size > 1:
            outgoing = torch.empty(sum(source.counts), dtype=self.dtype, device=grid.device)
            _copy(_views_like(outgoing, source.tensors), source.tensors)
            parts = _views_like(grid.world.all_to_all(outgoing, source.counts, target.counts), target.tensors)
        _copy(target.tensors, parts)


def _choose_senders(holdings: Sequence[Holding], owners: dict[str, int]) -> list[Holding]:
    """Where replicas hold the same piece, the one nearest to its owner sends it."""
    copies = defaultdict(list)
    for one in holdings:
        copies[one.shard.name, one.shard.offsets].append(one)
    return [min(same, key=lambda one: abs(one.rank - owners[name])) for (name, _), same in copies.items()]


def _make_route(ranks_and_tensors: list[tuple[int, Tensor]]) -> Route:
    ordered = sorted(ranks_and_tensors, key=lambda pair: pair[0])
    counts = [0] * get_grid().world.size
    for rank, tensor in ordered:
        counts[rank] += tensor.numel()
    return Route([tensor for _, tensor in ordered], counts)


def _views_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors]) if tensors else ()
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
