"""Handing data to the device and to the other tensor ranks."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from megalite.messages import UserError
from megalite.mpu.grid import get_grid

MAX_DIMS = 8


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the device, which a copy from pageable memory would."""
    if device.type == "cuda" and not tensor.is_cuda:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def broadcast_data(keys: Sequence[str], data: Mapping[str, Tensor] | None, datatype: torch.dtype) -> dict[str, Tensor]:
    """`data[key]` from tensor rank 0, on every tensor rank's device. The other ranks pass None."""
    grid = get_grid()
    header = torch.zeros(len(keys), 1 + MAX_DIMS, dtype=torch.int64)
    if grid.tensor.rank == 0:
        for row, key in zip(header, keys, strict=True):
            if data is None or key not in data:
                raise UserError(f"broadcast_data: the batch has no {key!r}. Ask for some of {list(data or [])}.")
            if data[key].dtype != datatype:
                raise UserError(f"broadcast_data: {key!r} is {data[key].dtype}, not {datatype}. Send it apart.")
            row[: 1 + data[key].ndim] = torch.tensor([data[key].ndim, *data[key].shape])
    shapes = [sizes[:ndim] for ndim, *sizes in grid.tensor.broadcast(header).tolist()]
    counts = [math.prod(shape) for shape in shapes]
    if grid.tensor.rank == 0 and data is not None:
        flat = to_device(torch.cat([data[key].reshape(-1) for key in keys]), grid.device)
    else:
        flat = torch.empty(sum(counts), dtype=datatype, device=grid.device)
    parts = grid.tensor.broadcast(flat).split(counts)
    return {key: part.view(shape) for key, part, shape in zip(keys, parts, shapes, strict=True)}
