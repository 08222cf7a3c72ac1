"""Where a micro-batch's tokens lie inside the layers.

A batch holds each alignment row by row. The layers hold it column by column: column attention then sees ordinary
sequences that lie end to end, and row attention needs no copy that depends on the shapes. Under context parallelism a
rank holds only its own rows of each alignment.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from megalite.kernels.attention import Backend
from megalite.kernels.reorder import Reordering
from megalite.kernels.rotary import Rotation
from megalite.kernels.sequences import make_runs
from megalite.kernels.tied_rows import Alignments
from megalite.mpu.data import to_device
from megalite.mpu.grid import Axis, get_grid
from megalite.mpu.mappings import exchange_over_context
from megalite.nn.context import Context

Shapes = Sequence[tuple[int, ...]]  # each alignment's rows and columns


@dataclass(frozen=True)
class ColumnTrade:
    """Between the context ranks: some rows of all the columns, for all the rows of some columns."""

    by_receiver: Reordering
    sent: Tensor  # on the host: the tokens for each rank
    received: Tensor
    by_column: Reordering

    @classmethod
    def of(cls, shapes: Shapes, axis: Axis, device: torch.device) -> "ColumnTrade":
        ranks = range(axis.size)
        held = number_tokens([(columns, len(axis.share(rows))) for rows, columns in shapes])
        outgoing = [np.concatenate([one[axis.share(len(one), rank)].ravel() for one in held]) for rank in ranks]
        wanted = number_tokens([(len(axis.share(columns)), rows) for rows, columns in shapes])
        incoming = [
            np.concatenate([one[:, axis.share(one.shape[1], rank)].ravel() for one in wanted]) for rank in ranks
        ]
        sent = [len(part) for part in outgoing]
        received = [len(part) for part in incoming]
        return cls(
            by_receiver=Reordering.of(np.concatenate(outgoing), sum(sent), device),
            sent=torch.tensor(sent, device="cpu"),
            received=torch.tensor(received, device="cpu"),
            by_column=Reordering.of(np.argsort(np.concatenate(incoming)), sum(received), device),
        )

    def to_columns(self, x: Tensor) -> Tensor:
        total = self.by_column.sources.shape[0]
        return self.by_column.apply(exchange_over_context(self.by_receiver.apply(x), self.sent, self.received, total))

    def to_rows(self, x: Tensor) -> Tensor:
        total = self.by_receiver.sources.shape[0]
        return self.by_receiver.undo(exchange_over_context(self.by_column.undo(x), self.received, self.sent, total))


@dataclass(kw_only=True)
class AlignmentContext(Context):
    order: Reordering  # from the batch's tokens to this rank's, column by column
    alignments: Alignments  # for row attention
    columns: Tensor  # for column attention: the `runs` of the columns that this rank attends over
    trade: ColumnTrade | None
    backend: Backend
    rotation: Rotation | None  # by column, for row attention

    @classmethod
    def of(
        cls,
        shapes: Shapes,
        keys: Tensor | None,
        device: torch.device,
        backend: Backend,
        frequencies: Sequence[float] | None = None,
    ) -> "AlignmentContext":
        axis = get_grid().context
        own_parts = [tokens[axis.share(len(tokens))] for tokens in number_tokens(shapes)]
        total = sum(rows * columns for rows, columns in shapes)
        order = Reordering.of(np.concatenate([part.T.ravel() for part in own_parts]), total, device)
        rotation = None
        if frequencies:
            positions = np.concatenate([np.arange(part.shape[1]).repeat(len(part)) for part in own_parts])
            rotation = Rotation.of(to_device(positions, device), frequencies)
        return cls(
            shapes=shapes,
            keys=None if keys is None else keys.index_select(0, order.sources),
            device=device,
            order=order,
            alignments=Alignments.of([part.shape for part in own_parts], [rows for rows, _ in shapes], device),
            columns=make_runs(rows for rows, columns in shapes for _ in axis.share(columns)),
            trade=ColumnTrade.of(shapes, axis, device) if axis.size > 1 else None,
            backend=backend,
            rotation=rotation,
        )


def number_tokens(shapes: Shapes) -> list[np.ndarray]:
    """Arrays of those shapes, which count from 0 through all of them."""
    bounds = pairwise(accumulate(map(math.prod, shapes), initial=0))
    return [np.arange(start, stop).reshape(shape) for (start, stop), shape in zip(bounds, shapes, strict=True)]
