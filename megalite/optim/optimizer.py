"""The optimizer: it owns the model's weights, and updates this rank's pieces of them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from megalite.config import Config
from megalite.mpu.grid import Axis, get_grid
from megalite.mpu.shards import Held, model_shards
from megalite.optim.buckets import make_buckets
from megalite.optim.gradients import Gradients
from megalite.optim.loss_scale import LossScale
from megalite.optim.schedule import learning_rate


class Optimizer:
    """AdamW on fp32 master weights. Building it moves the model to the device and to `dtype`."""

    def __init__(self, model: nn.Module, config: Config, dtype: torch.dtype) -> None:
        grid, members = get_grid(), model_shards(model)
        owners = grid.data if config.use_distributed_optimizer else Axis()
        self.config = config
        self.buckets = make_buckets([member for member in members if member[1].requires_grad], dtype, owners)
        self.fixed = [member for member in members if not member[1].requires_grad]  # frozen weights, and buffers
        for tensor in [*model.buffers(), *(tensor for _, tensor in self.fixed)]:
            tensor.data = tensor.data.to(grid.device, dtype if tensor.is_floating_point() else None)
        self.gradients = Gradients(self.buckets)
        self.pieces = [piece for bucket in self.buckets for piece in bucket.pieces]
        self.means = [torch.zeros_like(piece.master) for piece in self.pieces]
        self.squares = [torch.zeros_like(piece.master) for piece in self.pieces]
        self.steps = 0  # that changed the weights: the schedule waits for a skipped one
        self.loss_scale = LossScale.for_dtype(dtype, config)

    @property
    def lr(self) -> float:
        """The rate of the next step."""
        return learning_rate(self.config, self.steps + 1)

    def step(self, grad_norm: float) -> None:
        """`grad_norm` is that of the whole unscaled gradient."""
        config, device = self.config, get_grid().device
        clipping = max(1.0, (grad_norm + 1e-6) / config.clip_grad) if config.clip_grad else 1.0
        divisor = torch.full((), self.loss_scale.value * clipping, device=device)
        count = torch.full((), float(self.steps + 1), device=device)
        for decay, matrices in ((config.weight_decay, True), (0.0, False)):
            chosen = [i for i, piece in enumerate(self.pieces) if (piece.master.ndim > 1) == matrices]
            if chosen:
                # The kernel behind AdamW(fused=True). It also unscales and clips, so the gradients are read once.
                torch._fused_adamw_(
                    [self.pieces[i].master for i in chosen],
                    [self.pieces[i].grad for i in chosen],
                    [self.means[i] for i in chosen],
                    [self.squares[i] for i in chosen],
                    [],
                    [count] * len(chosen),
                    lr=self.lr,
                    beta1=config.adam_beta1,
                    beta2=config.adam_beta2,
                    weight_decay=decay,
                    eps=config.adam_eps,
                    amsgrad=False,
                    maximize=False,
                    grad_scale=divisor,
                )
        self.steps += 1
        self.publish()

    def publish(self) -> None:
        for bucket in self.buckets:
            bucket.publish()

    def tensors(self, weights_only: bool = False) -> Iterator[Held]:
        """What this rank holds of a checkpoint, to save or to load into."""
        for shard, tensor in self.fixed:
            primary = shard.primary and get_grid().data.rank == 0
            yield Held(
                dataclasses.replace(shard, name=f"model.{shard.name}"), tensor.detach().view(shard.sizes), primary
            )
        for piece, mean, square in zip(self.pieces, self.means, self.squares, strict=True):
            kinds = {"model": piece.master} | ({} if weights_only else {"exp_avg": mean, "exp_avg_sq": square})
            for kind, tensor in kinds.items():
                yield Held(dataclasses.replace(piece.shard, name=f"{kind}.{piece.shard.name}"), tensor, piece.primary)

    @property
    def state_bytes(self) -> int:
        """This rank's memory for the master weights and the two moments."""
        return sum(
            tensor.nbytes for tensor in [*(bucket.master for bucket in self.buckets), *self.means, *self.squares]
        )

    def state(self) -> dict[str, Any]:
        return {"steps": self.steps, "loss_scale": self.loss_scale.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.loss_scale.load_state(state["loss_scale"])
