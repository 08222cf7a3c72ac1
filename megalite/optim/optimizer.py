"""The optimizer: it owns the model's weights, and updates this rank's pieces of them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from megalite.config import Config
from megalite.mpu.grid import Axis, get_grid
from megalite.mpu.shards import Held, model_shards
from megalite.optim.buckets import Bucket, group_members
from megalite.optim.gradients import Gradients
from megalite.optim.loss_scale import LossScale
from megalite.optim.rules import LAMB, AdamW, ApexAdamW
from megalite.optim.schedule import Schedule


class Optimizer:
    """Works on fp32 master weights. Building it moves the model's chunks to the device and to `dtype`."""

    def __init__(self, chunks: Sequence[nn.Module], config: Config, dtype: torch.dtype) -> None:
        grid, members = get_grid(), model_shards(chunks)
        owners = grid.copies if config.use_distributed_optimizer else Axis()
        self.config = config
        groups = group_members([member for member in members if member[1].requires_grad])
        self.buckets = [Bucket(group, dtype, owners) for group in groups]
        fixed = [member for member in members if not member[1].requires_grad]  # frozen weights, and buffers
        # A frozen weight keeps its fp32 self on the host, so that a checkpoint does not get it rounded.
        self.fixed = [
            (shard, tensor, tensor.data if isinstance(tensor, nn.Parameter) and tensor.dtype != dtype else tensor)
            for shard, tensor in fixed
        ]
        for tensor in [*(buffer for chunk in chunks for buffer in chunk.buffers()), *(tensor for _, tensor in fixed)]:
            tensor.data = tensor.data.to(grid.device, dtype if tensor.is_floating_point() else None)
        self.gradients = Gradients(self.buckets)
        self.pieces = [piece for bucket in self.buckets for piece in bucket.pieces]
        rule = LAMB if config.optimizer == "lamb" else ApexAdamW if config.use_apex else AdamW
        self.rule = rule(self.pieces, config)
        self.steps = 0  # that changed the weights: the schedule waits for a skipped one
        self.schedule, self.loss_scale = Schedule(config.data_parallel_size), LossScale.for_dtype(dtype, config)

    @property
    def lr(self) -> float:
        """The rate of the next step."""
        return self.schedule.rate(self.config, self.steps + 1)

    def step(self, grad_norm: float) -> None:
        """`grad_norm` is that of the whole unscaled gradient."""
        clipping = max(1.0, (grad_norm + 1e-6) / self.config.clip_grad) if self.config.clip_grad else 1.0
        self.rule.update(self.lr, self.steps + 1, self.loss_scale.value * clipping)
        self.steps += 1
        for bucket in self.buckets:
            bucket.publish()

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
        for piece, mean, square in zip(self.pieces, self.rule.means, self.rule.squares, strict=True):
            kinds = {"model": piece.master} | ({} if weights_only else {"exp_avg": mean, "exp_avg_sq": square})
            for kind, tensor in kinds.items():
                yield Held(piece.shard.under(kind), tensor, piece.primary)

    @property
    def state_bytes(self) -> int:
        """This rank's memory for the master weights and the two moments."""
        masters = [bucket.master for bucket in self.buckets]
        return sum(tensor.nbytes for tensor in [*masters, *self.rule.means, *self.rule.squares])

    def state(self) -> dict[str, Any]:
        schedule = dataclasses.asdict(self.schedule)
        return {"steps": self.steps, "loss_scale": self.loss_scale.state(), "schedule": schedule}

    def load_state(self, state: dict[str, Any]) -> None:
        self.steps, self.schedule = state["steps"], Schedule(**state["schedule"])
        self.loss_scale.load_state(state["loss_scale"])
