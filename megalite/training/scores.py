"""What `forward_step` returns, turned into a loss and into sums that add up over micro-batches, ranks and steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megalite.data.loader import Batch, MicroBatch
from megalite.data.samples import Packed
from megalite.messages import UserError
from megalite.mpu.data import to_device
from megalite.mpu.grid import get_grid
from megalite.training.job_sum import Value


@dataclass
class Sums:
    """The last stage's result for a packed micro-batch.

    The loop divides each sum by the count of that name over the whole global batch, so the result does not depend on
    how the batch was cut. It minimises the total of `losses`, and reports those and the `metrics`. `outputs`
    has a row or a tensor for each sample, which evaluation gathers.
    """

    losses: dict[str, Tensor]
    metrics: dict[str, Tensor] = field(default_factory=dict)
    outputs: Tensor | Sequence[Tensor] | None = None


class Scores:
    """One global batch's, on the last stage. `totals` has a `sum/NAME` and a `count/NAME` for each name."""

    def __init__(self, batch: Batch, loss_names: Sequence[str]) -> None:
        grid = get_grid()
        self.batch_size = len(batch.samples)
        self.totals: dict[str, Value] = {}
        self.losses: list[tuple[MicroBatch, Tensor]] = []
        self.outputs: list[tuple[Sequence[int], Tensor | Sequence[Tensor]]] = []
        self.denominators: dict[str, Tensor] = {}
        if loss_names:
            counts = [sum(micro.data.counts[name] for micro in batch.micro_batches) for name in loss_names]
            whole = grid.data.all_reduce(to_device(torch.tensor(counts), grid.device)).clamp(min=1)
            self.denominators = dict(zip(loss_names, whole, strict=True))

    def add(self, micro: MicroBatch, result: object) -> Tensor:
        """Take a micro-batch's result, and give its part of the global batch's loss."""
        if isinstance(result, Sums) and isinstance(micro.data, Packed):
            loss = self._add_sums(micro, result)
        elif isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping):
            loss = self._add_means(micro, *result)
        else:
            raise UserError(
                f'on the last stage, forward_step returned a {type(result).__name__}. Return (loss, {{"lm loss": '
                "value}), or Sums for a packed dataset."
            )
        self.losses.append((micro, loss.detach()))
        self._add_total("loss", loss)
        return loss

    def _add_sums(self, micro: MicroBatch, sums: Sums) -> Tensor:
        for name, total in (sums.losses | sums.metrics).items():
            self._add_total(f"sum/{name}", total)
            self._add_total(f"count/{name}", micro.data.counts[name])
        if sums.outputs is not None and not torch.is_grad_enabled():
            self.outputs.append((micro.samples, sums.outputs))
        first, *others = (total / self.denominators[name] for name, total in sums.losses.items())
        return sum(others, first)

    def _add_means(self, micro: MicroBatch, loss: Value, metrics: Mapping[str, Value]) -> Tensor:
        size = len(micro.samples)
        for name, mean in metrics.items():
            self._add_total(f"sum/{name}", _as_total(mean) * size)
            self._add_total(f"count/{name}", size)
        return torch.as_tensor(loss).reshape(()) * (size / self.batch_size)

    def _add_total(self, key: str, value: Value) -> None:
        value = _as_total(value)
        self.totals[key] = self.totals[key] + value if key in self.totals else value


def _as_total(value: Value) -> Value:
    if isinstance(value, Tensor):
        return to_device(value.detach().double().reshape(()), get_grid().device)
    return value


def means(totals: Mapping[str, float]) -> dict[str, float]:
    """Each name's sum over its count, losses first. With nothing to score, the mean is 0."""
    names = [key.removeprefix("sum/") for key in totals if key.startswith("sum/")]
    names.sort(key=lambda name: (name != "lm loss", "loss" not in name))
    return {name: totals[f"sum/{name}"] / max(1.0, totals[f"count/{name}"]) for name in names}
