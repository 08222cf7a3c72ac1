"""The shard record: which rectangle of which whole tensor a rank holds.

Gradient norms, the sharded optimizer and checkpoints all read this one record.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from megalite.messages import UserError
from megalite.mpu.grid import get_grid


@dataclass(frozen=True)
class Shard:
    name: str  # the same on every layout
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    tied: bool = False  # the first and the last stage both hold it
    partial: bool = False  # every tensor rank holds it whole, and computes a part of its gradient
    chunk: int = 0  # of this rank's parts of an interleaved model
    # A layer's linear map has its rows in the order `[groups, matrices, rest]`: QKV is three matrices, head by head.
    matrices: int = 0  # 0 for any other tensor
    groups: int = 1

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...]) -> "Shard":
        return cls(name, shape, (0,) * len(shape), shape)

    def under(self, prefix: str) -> "Shard":
        return dataclasses.replace(self, name=f"{prefix}.{self.name}")

    @property
    def split(self) -> bool:
        """Whether the tensor ranks hold different parts of it. Ask before `rows`."""
        return self.sizes != self.shape

    @property
    def primary(self) -> bool:
        """Whether this is the copy that counts, of those that one replica's ranks hold. Ask before `rows`."""
        grid = get_grid()
        return (self.split or grid.tensor.rank == 0) and (not self.tied or grid.pipeline.rank == 0)

    @property
    def index(self) -> tuple[slice, ...]:
        """`whole[shard.index]` is the rectangle."""
        return tuple(slice(offset, offset + size) for offset, size in zip(self.offsets, self.sizes, strict=True))

    def rows(self, start: int, stop: int) -> "Shard":
        offsets = (self.offsets[0] + start, *self.offsets[1:])
        sizes = (stop - start, *self.sizes[1:])
        return dataclasses.replace(self, offsets=offsets, sizes=sizes)


class Member(NamedTuple):
    """A parameter or a buffer of the model, and its record."""

    shard: Shard
    tensor: Tensor


class Held(NamedTuple):
    """A rectangle of a checkpoint, and this rank's tensor for it."""

    shard: Shard
    tensor: Tensor
    primary: bool = True  # of the ranks that hold it, this is the one that saves it


def split_parameter(whole: Tensor, dim: int) -> nn.Parameter:
    """This tensor rank's share of `whole` along `dim`, as a parameter that knows its place."""
    axis = get_grid().tensor
    if whole.shape[dim] < axis.size:
        raise UserError(
            f"a weight of shape {list(whole.shape)} cannot be split {axis.size} ways. Lower "
            "--tensor-model-parallel-size."
        )
    mine = axis.share(whole.shape[dim])
    parameter = nn.Parameter(whole.narrow(dim, mine.start, len(mine)).clone())
    offsets = tuple(mine.start if d == dim else 0 for d in range(whole.ndim))
    parameter.shard = Shard("", tuple(whole.shape), offsets, tuple(parameter.shape))  # type: ignore[attr-defined]
    return parameter


def mark_partial(parameter: nn.Parameter) -> nn.Parameter:
    """Have its gradient summed over the tensor ranks, unless each holds a part of its own."""
    parameter.partial = not hasattr(parameter, "shard")  # type: ignore[attr-defined]
    return parameter


def mark_interleaved(parameter: nn.Parameter, groups: int, matrices: int) -> None:
    """Say that a split weight is several matrices, as `Shard` describes."""
    shard = parameter.shard  # type: ignore[attr-defined]
    parameter.shard = dataclasses.replace(shard, groups=groups, matrices=matrices)  # type: ignore[attr-defined]


def model_shards(chunks: Sequence[nn.Module]) -> list[Member]:
    """The record of each of this rank's parameters and lasting buffers. Every stage calls this together.

    A `Stage` names its parts alike on any layout. In another module, two stages may use one name for different
    things, so there the name says which stage it is on.
    """
    pipeline = get_grid().pipeline
    members = []
    for chunk, model in enumerate(chunks):
        prefix = ""
        if pipeline.size > 1 and not getattr(model, "has_global_names", False):
            prefix = f"stage{chunk * pipeline.size + pipeline.rank}of{len(chunks) * pipeline.size}."
        lasting = model.state_dict(keep_vars=True)
        buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in lasting]
        for name, tensor in [*model.named_parameters(), *buffers]:
            shard = getattr(tensor, "shard", None) or Shard.whole("", tuple(tensor.shape) or (1,))
            shard = dataclasses.replace(shard, name=prefix + name, partial=getattr(tensor, "partial", False))
            matrices = (shard.matrices or 1) if _is_linear_map_of_a_layer(model, name, tensor) else 0
            members.append(Member(dataclasses.replace(shard, chunk=chunk, matrices=matrices), tensor))

    names_by_stage = pipeline.gather_objects({shard.name for shard, _ in members})
    return mark_tied(members, names_by_stage[0] & names_by_stage[-1] if pipeline.size > 1 else set())


def _is_linear_map_of_a_layer(model: nn.Module, name: str, tensor: Tensor) -> bool:
    path, _, last = name.rpartition(".")
    is_matrix = last == "weight" and tensor.ndim == 2 and not hasattr(model.get_submodule(path), "num_embeddings")
    return is_matrix and "layers" in path.split(".")


def mark_tied(members: Sequence[Member], names: set[str]) -> list[Member]:
    return [Member(dataclasses.replace(shard, tied=shard.name in names), tensor) for shard, tensor in members]
