"""Named values summed over all ranks in one all-reduce, which the host need not wait for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megalite.mpu.data import LateRead, to_device
from megalite.mpu.grid import get_grid

Value = Tensor | float  # a tensor is a float64 scalar on the device


@dataclass
class PendingSum:
    values: Mapping[str, Value]
    names: list[str]
    vector: Tensor  # each name's sum; how many ranks had each name; and how many had a name that is not among them
    copy: LateRead

    def on_device(self, name: str) -> Tensor:
        return self.vector[self.names.index(name)]


class JobSum:
    """A rank may lack any name. When one brings a new name, the ranks learn of it as they read, and sum again."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = list(names)

    def start(self, values: Mapping[str, Value]) -> PendingSum:
        grid = get_grid()
        row = [values.get(name, 0.0) for name in self.names]
        numbers = [0.0 if isinstance(value, Tensor) else value for value in row]
        marks = [*(name in values for name in self.names), not values.keys() <= set(self.names)]
        vector = to_device(torch.tensor(numbers + marks, dtype=torch.float64), grid.device)
        if row:
            zero = vector.new_zeros(())
            vector[: len(row)].add_(torch.stack([value if isinstance(value, Tensor) else zero for value in row]))
        grid.world.all_reduce(vector)
        return PendingSum(values, self.names, vector, LateRead(vector))

    def read(self, pending: PendingSum) -> dict[str, float]:
        """Every rank must read its sums in the same order."""
        *numbers, has_new_names = pending.copy.read()
        if has_new_names:
            names_by_rank = get_grid().world.gather_objects(list(pending.values))
            self.names = list(dict.fromkeys(name for names in (self.names, *names_by_rank) for name in names))
            return self(pending.values)
        sums = numbers[: len(pending.names)]
        holders = numbers[len(pending.names) :]
        return {name: total for name, total, held in zip(pending.names, sums, holders, strict=True) if held}

    def __call__(self, values: Mapping[str, Value]) -> dict[str, float]:
        return self.read(self.start(values))
