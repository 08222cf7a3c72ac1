"""Handing data to the device and to the other tensor ranks."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from megalite.messages import UserError
from megalite.mpu.grid import get_grid

MAX_DIMS = 8


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy without waiting for the device, which a copy from pageable memory would."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and not tensor.is_cuda:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


class LateRead:
    """A tensor on its way to the host. Reading it waits for the work before the copy, and for none after it."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy = tensor.to("cpu", non_blocking=True)  # from a GPU, into pinned memory
        self.copied = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def read(self) -> list[float]:
        if self.copied is not None:
            self.copied.synchronize()
        return self.copy.tolist()


def broadcast_data(keys: Sequence[str], data: Mapping[str, Tensor] | None, datatype: torch.dtype) -> dict[str, Tensor]:
    """`data[key]` from tensor rank 0, on every tensor rank's device. The other ranks pass None."""
    grid = get_grid()
    header = torch.zeros(len(keys), 1 + MAX_DIMS, dtype=torch.int64)
    tensors = [_checked(data, key, datatype) for key in keys] if grid.tensor.rank == 0 else []
    for row, tensor in zip(header, tensors, strict=False):
        row[: 1 + tensor.ndim] = torch.tensor([tensor.ndim, *tensor.shape])
    shapes = [sizes[:ndim] for ndim, *sizes in grid.tensor.broadcast(header).tolist()]

    counts = [math.prod(shape) for shape in shapes]
    if tensors:
        flat = to_device(torch.cat([tensor.reshape(-1) for tensor in tensors]), grid.device)
    else:
        flat = torch.empty(sum(counts), dtype=datatype, device=grid.device)
    parts = grid.tensor.broadcast(flat).split(counts)
    return {key: part.view(shape) for key, part, shape in zip(keys, parts, shapes, strict=True)}


def _checked(data: Mapping[str, Tensor] | None, key: str, datatype: torch.dtype) -> Tensor:
    if data is None or key not in data:
        raise UserError(f"broadcast_data: the batch has no {key!r}. Ask for some of {list(data or [])}.")
    if data[key].dtype != datatype:
        raise UserError(f"broadcast_data: {key!r} is {data[key].dtype}, not {datatype}. Send it apart.")
    return data[key]
