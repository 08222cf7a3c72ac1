"""What `forward_step` returns, turned into a loss and into sums that add up over micro-batches, ranks and steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from megalite.data.loader import Batch, MicroBatch
from megalite.data.samples import Packed
from megalite.messages import UserError
from megalite.mpu.data import to_device
from megalite.mpu.grid import get_grid

Value = Tensor | float


@dataclass
class Sums:
    """The last stage's result for a packed micro-batch.

    The loop divides each sum by the count of that name over the whole global batch, so the result does not depend on
    how the batch was cut. It minimises the total of `losses`, and reports those and the `metrics`. `outputs`
    has a row for each sample, which evaluation gathers.
    """

    losses: dict[str, Tensor]
    metrics: dict[str, Tensor] = field(default_factory=dict)
    outputs: Tensor | None = None


class Scores:
    """One global batch's, on the last stage. `totals` has a `sum/NAME` and a `count/NAME` for each name."""

    def __init__(self, batch: Batch, loss_names: Sequence[str]) -> None:
        grid = get_grid()
        self.batch_size = len(batch.samples)
        self.totals: dict[str, Value] = defaultdict(float)
        self.losses: list[tuple[MicroBatch, Tensor]] = []
        self.outputs: list[tuple[Sequence[int], Tensor]] = []
        self.denominators: dict[str, Tensor] = {}
        if loss_names:
            counts = [sum(micro.data.counts[name] for micro in batch.micro_batches) for name in loss_names]
            whole = grid.data.all_reduce(to_device(torch.tensor(counts), grid.device)).clamp(min=1)
            self.denominators = dict(zip(loss_names, whole, strict=True))

    def add(self, micro: MicroBatch, result: Any) -> Tensor:
        """Take a micro-batch's result, and give its part of the global batch's loss."""
        if isinstance(result, Sums) and isinstance(micro.data, Packed):
            loss = torch.stack([total / self.denominators[name] for name, total in result.losses.items()]).sum()
            for name, total in (result.losses | result.metrics).items():
                self._note(name, total, micro.data.counts[name])
            if result.outputs is not None:
                self.outputs.append((micro.samples, result.outputs.detach()))
        elif isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping):
            size = len(micro.samples)
            loss = torch.as_tensor(result[0]).reshape(()) * (size / self.batch_size)
            for name, mean in result[1].items():
                self._note(name, mean, size, weight=size)
        else:
            raise UserError(
                f'on the last stage, forward_step returned a {type(result).__name__}. Return (loss, {{"lm loss": '
                "value}), or Sums for a packed dataset."
            )
        self.losses.append((micro, loss.detach()))
        self.totals["loss"] += loss.detach().to(get_grid().device, torch.float64)
        return loss

    def _note(self, name: str, value: Value, count: int, weight: int = 1) -> None:
        if isinstance(value, Tensor):
            value = value.detach().to(get_grid().device, torch.float64).reshape(())
        self.totals[f"sum/{name}"] += value * weight
        self.totals[f"count/{name}"] += count


def means(totals: Mapping[str, float]) -> dict[str, float]:
    """Each name's sum over its count, losses first. With nothing to score, the mean is 0."""
    names = [key.removeprefix("sum/") for key in totals if key.startswith("sum/")]
    names.sort(key=lambda name: (name != "lm loss", "loss" not in name))
    return {name: totals[f"sum/{name}"] / max(1.0, totals[f"count/{name}"]) for name in names}


class JobSum:
    """Sums named values over all ranks, in one all-reduce and one wait for the device.

    A rank may lack any name. When one brings a new name, the ranks share it and sum again.
    """

    def __init__(self) -> None:
        self.names: list[str] = []

    def __call__(self, values: Mapping[str, Value]) -> dict[str, float]:
        grid = get_grid()
        row = [values.get(name, 0.0) for name in self.names]
        marks = [*(name in values for name in self.names), not values.keys() <= set(self.names)]
        numbers = [0.0 if isinstance(value, Tensor) else value for value in row]
        vector = to_device(torch.tensor(numbers + marks, dtype=torch.float64), grid.device)
        for place, value in enumerate(row):
            if isinstance(value, Tensor):
                vector[place] = value
        *sums, news = grid.world.all_reduce(vector).tolist()
        if news:
            self.names = list(dict.fromkeys(chain(self.names, *grid.world.gather_objects(list(values)))))
            return self(values)
        return {name: sums[place] for place, name in enumerate(self.names) if sums[len(row) + place]}
