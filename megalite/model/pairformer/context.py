"""Where a micro-batch's residues and pairs lie inside the layers.

`m` holds each alignment row by row, without `[CLS]`, and `z` each alignment's pairs of columns. Under context
parallelism a rank holds its own rows, and all of `z`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalite.kernels.ragged import Ragged
from megalite.kernels.reorder import Reordering
from megalite.model.msa.context import number_tokens
from megalite.mpu.data import to_device
from megalite.mpu.grid import get_grid
from megalite.nn.context import Context


class Tracks(NamedTuple):
    m: Tensor  # `[residues, hidden]`
    z: Tensor  # `[pairs, pair size]`


@dataclass(kw_only=True)
class PairContext(Context):
    ragged: Ragged
    residues: Reordering  # from the batch's tokens to this rank's
    rows: Reordering  # from all the rows to this rank's
    is_query: Tensor  # for each of this rank's rows, as are the next two
    depths: Tensor  # of its alignment
    widths: Tensor

    @classmethod
    def of(cls, shapes: Sequence[tuple[int, ...]], device: torch.device) -> "PairContext":
        """The `shapes` count `[CLS]`."""
        axis = get_grid().context
        all_depths = [depth for depth, _ in shapes]
        all_widths = [columns - 1 for _, columns in shapes]
        shares = [axis.share(depth) for depth in all_depths]
        counts = [len(share) for share in shares]
        residues = [tokens[share, 1:].ravel() for tokens, share in zip(number_tokens(shapes), shares, strict=True)]
        numbers = np.concatenate([np.array(share, np.int64) for share in shares])
        first_rows = np.repeat(list(accumulate(all_depths[:-1], initial=0)), counts)
        return cls(
            shapes=shapes,
            keys=None,
            device=device,
            ragged=Ragged.of(list(zip(counts, all_depths, all_widths, strict=True))),
            residues=Reordering.of(np.concatenate(residues), sum(rows * columns for rows, columns in shapes), device),
            rows=Reordering.of(first_rows + numbers, sum(all_depths), device),
            is_query=to_device(numbers == 0, device),
            depths=to_device(np.repeat(all_depths, counts), device),
            widths=to_device(np.repeat(all_widths, counts), device),
        )
