"""Tied row attention (Rao et al. 2021): one map for each head and alignment, with logits summed over the rows.

The alignments lie end to end, each column by column. So once a head's channels are together, an alignment's Q is a
`[columns, rows * head size]` matrix as it stands. Only the batched matmuls depend on the list of shapes. The maps of
all the alignments share one `[heads, all columns, widest]` tensor, on which the compiler fuses the mask and softmax.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.kernels.reorder import NOWHERE, Reordering
from megalite.mpu.data import to_device
from megalite.mpu.opaque import opaque
from megalite.mpu.saved import Saved


def tied_row_attention_reference(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """For one alignment. Each is `[columns, rows, heads, head size]`, and `bias` is `[heads, 2 * reach + 1]`."""
    columns, rows, _, size = q.shape
    logits = torch.einsum("irhd,jrhd->hij", q, k) / (size * rows) ** 0.5
    if bias is not None:
        reach = bias.shape[1] // 2
        places = torch.arange(columns, device=q.device)
        logits = logits + bias[:, (places - places[:, None]).clamp(-reach, reach) + reach]
    return torch.einsum("hij,jrhd->irhd", logits.softmax(-1), v)


def column_multiple(device: torch.device) -> int:
    """On a GPU, a matmul whose width is no multiple of 8 falls to slow kernels."""
    return 8 if device.type == "cuda" else 1


@dataclass(frozen=True)
class Alignments:
    """The shapes of a micro-batch's alignments, as tensors whose values a compiled call does not look at."""

    sizes: Tensor  # on the host, flat: each alignment's padded columns, its rows here, and its rows on all ranks
    widths: Tensor  # for each padded column, how many real columns its alignment has
    query_columns: Tensor  # and its own number there
    key_columns: Tensor  # from 0 up to the widest alignment's padded columns
    padding: Reordering | None  # from tokens to the places of the padded alignments

    @classmethod
    def of(cls, shapes: Sequence[tuple[int, ...]], depths: Sequence[int], device: torch.device) -> "Alignments":
        """`shapes` are (rows, columns). `depths` count the rows that other ranks hold too."""
        multiple = column_multiple(device)
        rows, columns = np.array(shapes).T
        padded = columns + -columns % multiple
        padding = None
        if multiple > 1:
            is_real = np.concatenate([np.arange(r * p) < r * c for r, c, p in zip(rows, columns, padded, strict=True)])
            sources = np.where(is_real, is_real.cumsum() - 1, NOWHERE)
            padding = Reordering.of(sources, int(rows @ columns), device)
        return cls(
            sizes=torch.from_numpy(np.stack([padded, rows, np.array(depths)], 1).ravel()),
            widths=to_device(np.repeat(columns, padded), device),
            query_columns=to_device(np.concatenate(list(map(np.arange, padded))), device),
            key_columns=torch.arange(int(padded.max()), device=device),
            padding=padding,
        )

    def split_maps(self, maps: Tensor, columns: Sequence[int]) -> list[Tensor]:
        """Each alignment's `[heads, columns, columns]`."""
        parts = maps.split(self.sizes[::3].tolist(), 1)
        return [part[:, :width, :width] for part, width in zip(parts, columns, strict=True)]


def tied_row_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alignments: Alignments,
    dropout: float = 0.0,
    sum_over_ranks: Callable[[Tensor], Tensor] | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """From `[tokens, heads, head size]` each, the result in that shape, and the maps.

    Where other ranks hold some of the rows, `sum_over_ranks` adds up their logits.
    """
    padding = alignments.padding

    def by_head(x: Tensor) -> Tensor:
        return (padding.apply(x) if padding else x).transpose(0, 1).contiguous()

    is_real = alignments.key_columns < alignments.widths[:, None]
    logits = _Logits.apply(by_head(q), by_head(k), alignments.sizes, *is_real.shape)
    if sum_over_ranks:
        logits = sum_over_ranks(logits)
    if bias is not None:
        distances = alignments.key_columns - alignments.query_columns[:, None]
        logits = logits + _DistanceBias.apply(bias, distances, alignments.sizes)
    maps = torch.where(is_real, logits, -torch.inf).softmax(-1)
    kept = F.dropout(maps, dropout) if dropout else maps
    mixed = _Mix.apply(kept, by_head(v), alignments.sizes).transpose(0, 1)
    return padding.undo(mixed) if padding else mixed, maps


class _Block(NamedTuple):
    """Where one alignment lies."""

    first_place: int
    first_column: int
    columns: int
    rows: int
    depth: int

    def matrix(self, x: Tensor, transposed: bool = False) -> Tensor:
        """Its `[heads, columns, rows * head size]` of a contiguous `[heads, places, head size]`."""
        heads, places, size = x.shape
        width = self.rows * size
        start = x.storage_offset() + self.first_place * size
        if transposed:
            return x.as_strided((heads, width, self.columns), (places * size, 1, width), start)
        return x.as_strided((heads, self.columns, width), (places * size, width, 1), start)

    def map(self, maps: Tensor, transposed: bool = False) -> Tensor:
        """Its `[heads, columns, columns]` of `[heads, all columns, widest]`."""
        if maps.shape[1] == self.columns and not transposed:  # it is the only one
            return maps
        head, row, column = maps.stride()
        strides = (head, column, row) if transposed else (head, row, column)
        shape = maps.shape[0], self.columns, self.columns
        return maps.as_strided(shape, strides, maps.storage_offset() + self.first_column * row)

    def scale(self, head_size: int) -> float:
        return (head_size * self.depth) ** -0.5


def _blocks(sizes: Tensor) -> list[_Block]:
    return _lay_out_blocks(*sizes.tolist())


@functools.lru_cache(maxsize=64)  # every layer asks again, six times
def _lay_out_blocks(*sizes: int) -> list[_Block]:
    blocks = []
    place = column = 0
    for columns, rows, depth in zip(sizes[::3], sizes[1::3], sizes[2::3], strict=True):
        blocks.append(_Block(place, column, columns, rows, depth))
        place += columns * rows
        column += columns
    return blocks


@opaque(lambda a, b, sizes, scaled, columns, widest: a.new_empty(a.shape[0], columns, widest))
def _compare_columns(a: Tensor, b: Tensor, sizes: Tensor, scaled: bool, columns: int, widest: int) -> Tensor:
    """`a @ b^T` for each alignment. Beside a narrow alignment's map there are zeros."""
    allocate = a.new_empty if columns == widest else a.new_zeros
    maps = allocate(a.shape[0], columns, widest)
    for block in _blocks(sizes):
        scale = block.scale(a.shape[-1]) if scaled else 1.0
        block.map(maps).baddbmm_(block.matrix(a), block.matrix(b, transposed=True), beta=0, alpha=scale)
    return maps


@opaque(lambda maps, x, sizes, scaled, transposed: x.new_empty(x.shape))
def _mix_columns(maps: Tensor, x: Tensor, sizes: Tensor, scaled: bool, transposed: bool) -> Tensor:
    """`map @ x` for each alignment."""
    mixed = torch.empty_like(x)
    for block in _blocks(sizes):
        scale = block.scale(x.shape[-1]) if scaled else 1.0
        block.matrix(mixed).baddbmm_(block.map(maps, transposed), block.matrix(x), beta=0, alpha=scale)
    return mixed


@opaque(lambda maps, sizes, reach: maps.new_empty(maps.shape[0], 2 * reach + 1))
def _sum_by_distance(maps: Tensor, sizes: Tensor, reach: int) -> Tensor:
    """The sum of each diagonal, with those beyond `reach` in the outermost. Unlike a scatter, it repeats exactly."""
    heads, _, widest = maps.shape
    middle = max(widest, reach + 1)
    skewed = maps.new_zeros(heads, widest, 2 * middle + 1, dtype=torch.promote_types(maps.dtype, torch.float32))
    # Each row of this view starts one place further left, so a column of `skewed` holds one distance.
    view = skewed.as_strided((heads, widest, widest), (skewed.stride(0), 2 * middle, 1), middle)
    for block in _blocks(sizes):
        view[:, : block.columns, : block.columns] += block.map(maps)
    before, near, after = skewed.sum(1).tensor_split([middle - reach + 1, middle + reach], 1)
    return torch.cat([before.sum(1, keepdim=True), near, after.sum(1, keepdim=True)], 1).to(maps.dtype)


class _DistanceBias(torch.autograd.Function):
    @staticmethod
    def forward(saved: Saved, bias: Tensor, distances: Tensor, sizes: Tensor) -> Tensor:
        saved.save_for_backward(sizes)
        saved.reach = reach = bias.shape[1] // 2
        return bias[:, distances.clamp(-reach, reach) + reach]

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor, None, None]:
        (sizes,) = saved.saved_tensors
        return _sum_by_distance(grad, sizes, saved.reach), None, None


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(saved: Saved, q: Tensor, k: Tensor, sizes: Tensor, columns: int, widest: int) -> Tensor:
        saved.save_for_backward(q, k, sizes)
        return _compare_columns(q, k, sizes, True, columns, widest)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        q, k, sizes = saved.saved_tensors
        dq = _mix_columns(grad, k, sizes, scaled=True, transposed=False)
        dk = _mix_columns(grad, q, sizes, scaled=True, transposed=True)
        return dq, dk, None, None, None


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(saved: Saved, maps: Tensor, v: Tensor, sizes: Tensor) -> Tensor:
        saved.save_for_backward(maps, v, sizes)
        return _mix_columns(maps, v, sizes, scaled=False, transposed=False)

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        maps, v, sizes = saved.saved_tensors
        grad = grad.contiguous()
        dmaps = _compare_columns(grad, v, sizes, False, maps.shape[1], maps.shape[2])
        dv = _mix_columns(maps, grad, sizes, scaled=False, transposed=True)
        return dmaps, dv, None
