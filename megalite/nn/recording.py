"""Attention maps, which the layers make only on request."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from megalite.kernels.compiler import eagerly

maps: list[Tensor] | None = None  # a layer adds its own while this is a list


@contextmanager
def recording_attention() -> Iterator[list[Tensor]]:
    """The maps of the layers that run inside: for each layer and sample, `[this rank's heads, columns, columns]`."""
    global maps
    maps = []
    try:
        with eagerly():
            yield maps
    finally:
        maps = None
