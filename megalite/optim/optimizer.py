"""The optimizer: it owns the model's weights, and updates this rank's pieces of them without waiting for the device."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from megalite.config import Settings
from megalite.config.groups import OptimizerSettings
from megalite.kernels.device import DTYPES
from megalite.mpu.data import LateRead, to_device
from megalite.mpu.grid import Axis, get_grid
from megalite.mpu.shards import Held, Shard, model_shards
from megalite.optim.buckets import Bucket, group_members
from megalite.optim.gradients import Gradients
from megalite.optim.loss_scale import LossScale
from megalite.optim.muon import Muon
from megalite.optim.rules import LAMB, AdamW, ApexAdamW, Controls, UpdateRule
from megalite.optim.schedule import Schedule


class OptimizerState(TypedDict):
    """What a checkpoint keeps beside the tensors."""

    steps: int
    loss_scale: dict[str, float] | None
    schedule: dict[str, Any]


class Update(NamedTuple):
    """What an update came to."""

    grad_norm: float
    lr: float
    skipped: bool
    overflowed: bool  # it was skipped only because fp16 is finding its loss scale
    loss_scale: float | None  # after it


class _Fixed(NamedTuple):
    """A frozen weight, or a buffer."""

    shard: Shard
    tensor: Tensor
    exact: Tensor  # a frozen weight keeps its fp32 self on the host, so that a checkpoint does not get it rounded


def choose_rule(settings: Settings) -> type[UpdateRule]:
    adam = ApexAdamW if settings.speed.use_apex else AdamW
    return {"adam": adam, "lamb": LAMB, "muon": Muon}[settings.optimizer.optimizer]


class Optimizer:
    """Works on fp32 master weights. Building it moves the model's chunks to the device and to the run's precision."""

    def __init__(self, chunks: Sequence[nn.Module], settings: Settings) -> None:
        grid = get_grid()
        speed = settings.speed
        self.dtype = DTYPES[speed.precision or "fp32"]
        rule = choose_rule(settings)
        members = model_shards(chunks)
        owners = grid.copies if settings.layout.use_distributed_optimizer else Axis()
        groups = group_members([member for member in members if member.tensor.requires_grad], rule.name_state)
        self.buckets = [Bucket(group, self.dtype, owners, rule.name_state) for group in groups]

        self.fixed = []
        for shard, tensor in members:
            if not tensor.requires_grad:
                is_rounded = isinstance(tensor, nn.Parameter) and tensor.dtype != self.dtype
                self.fixed.append(_Fixed(shard, tensor, tensor.data if is_rounded else tensor))
        buffers = [buffer for chunk in chunks for buffer in chunk.buffers()]
        for tensor in buffers + [one.tensor for one in self.fixed]:
            tensor.data = tensor.data.to(grid.device, self.dtype if tensor.is_floating_point() else None)

        self.gradients = Gradients(self.buckets)
        self.rule = rule(self.buckets)
        self.schedule = Schedule(settings.layout.data_parallel_size)
        self.clock = settings.length.batch_sizes.count_samples if settings.length.rampup_batch_size else int
        self.loss_scale = None
        if self.dtype == torch.float16:
            self.loss_scale = LossScale(speed.initial_loss_scale, speed.loss_scale_window, grid.device)
        # Updates that changed the weights: the schedule waits for a skipped one. The device knows the count. The host
        # knows it up to the last update that it has read.
        self.steps_on_device = torch.zeros((), dtype=torch.int64, device=grid.device)
        self.steps = 0
        self.unread = 0

    def rate(self, settings: OptimizerSettings, step: int) -> float:
        return self.schedule.rate(settings, step, self.clock)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss * self.loss_scale.value if self.loss_scale else loss

    def start_update(self, settings: OptimizerSettings, loss: Tensor, grad_squares: Tensor) -> LateRead:
        """From the whole job's loss and squared gradient norm, on the device. Hand the result to `read_update`."""
        device = loss.device
        scale = self.loss_scale.value if self.loss_scale else torch.ones((), device=device)
        grad_norm = grad_squares.sqrt() / scale
        clipping = ((grad_norm + 1e-6) / settings.clip_grad).clamp(min=1) if settings.clip_grad else 1.0
        loss_is_finite = loss.isfinite()
        gradient_is_finite = grad_norm.isfinite()
        applied = loss_is_finite & gradient_is_finite

        # Any of the unread updates may have been skipped, so the device picks this one's rate from those possible.
        rates = [self.rate(settings, self.steps + 1 + more) for more in range(self.unread + 1)]
        candidates = to_device(torch.tensor(rates, dtype=torch.float64), device)
        lr = candidates.gather(0, self.steps_on_device - self.steps)

        step = self.steps_on_device + 1
        self.rule.update(settings, Controls(lr.float(), step.float(), (scale * clipping).float(), (~applied).float()))
        self.steps_on_device += applied
        self.unread += 1
        for bucket in self.buckets:
            bucket.publish()

        overflowed = torch.zeros_like(applied)
        if self.loss_scale:
            overflowed = self.loss_scale.update(loss_is_finite, gradient_is_finite)
            scale = self.loss_scale.value
        return LateRead(torch.stack([grad_norm, lr, applied.double(), overflowed.double(), scale.double()]))

    def read_update(self, report: LateRead) -> Update:
        """Updates are read in the order in which they were started."""
        grad_norm, lr, applied, overflowed, scale = report.read()
        self.steps += int(applied)
        self.unread -= 1
        return Update(grad_norm, lr, not applied, bool(overflowed), scale if self.loss_scale else None)

    def publish(self) -> None:
        """After a load into `tensors`."""
        for bucket in self.buckets:
            bucket.publish()
        for _, tensor, exact in self.fixed:
            tensor.data.copy_(exact)

    def tensors(self, weights_only: bool = False) -> Iterator[Held]:
        """What this rank holds of a checkpoint, to save or to load into."""
        for shard, _, exact in self.fixed:
            primary = shard.primary and get_grid().copies.rank == 0
            yield Held(shard.under("model"), exact.detach().view(shard.sizes), primary)
        for bucket in self.buckets:
            for piece in bucket.pieces:
                kinds = {"model": piece.master} if weights_only else {"model": piece.master, **piece.state}
                for kind, tensor in kinds.items():
                    yield Held(piece.shard.under(kind), tensor, piece.primary)

    @property
    def state_bytes(self) -> int:
        """This rank's memory for the master weights and the rule's state."""
        return sum(tensor.nbytes for bucket in self.buckets for tensor in (bucket.master, *bucket.state.values()))

    def state(self) -> OptimizerState:
        assert not self.unread
        return {
            "steps": self.steps,
            "loss_scale": self.loss_scale.state() if self.loss_scale else None,
            "schedule": dataclasses.asdict(self.schedule),
        }

    def load_state(self, state: OptimizerState) -> None:
        self.steps = state["steps"]
        self.steps_on_device.fill_(self.steps)
        self.schedule = Schedule(**state["schedule"])
        if self.loss_scale and state["loss_scale"]:  # a run may change its precision when it resumes
            self.loss_scale.load_state(state["loss_scale"])
