"""The update rules. Each names the state that it needs, which the store allocates, shards and saves for it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.config.groups import OptimizerSettings
from megalite.kernels.apex import import_apex
from megalite.mpu.data import to_device
from megalite.mpu.grid import get_grid
from megalite.mpu.shards import Shard
from megalite.optim.buckets import Bucket


class Controls(NamedTuple):
    """What an update depends on, as fp32 scalars on the device. A rule must not read them on the host."""

    lr: Tensor
    step: Tensor  # counted from 1
    divisor: Tensor  # what the gradients are still to be divided by, to unscale and to clip them
    skip: Tensor  # 1 if this update must change nothing, else 0


class UpdateRule:
    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self.buckets = buckets

    @staticmethod
    def name_state(shard: Shard) -> tuple[str, ...]:
        """The fp32 tensors of a parameter's shape that the rule keeps. They start at 0."""
        raise NotImplementedError

    def update(self, settings: OptimizerSettings, controls: Controls) -> None:
        """Change the buckets' master weights. The gradients' buffers may be overwritten."""
        raise NotImplementedError


def weight_decay_of(bucket: Bucket, settings: OptimizerSettings) -> float:
    return settings.weight_decay if bucket.holds_matrices else 0.0


class AdamW(UpdateRule):
    @staticmethod
    def name_state(shard: Shard) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def update(self, settings: OptimizerSettings, controls: Controls) -> None:
        for bucket in self.buckets:
            apply_adamw(bucket, settings, controls)


def apply_adamw(bucket: Bucket, settings: OptimizerSettings, controls: Controls) -> None:
    """The kernel behind `AdamW(fused=True)`. It also unscales, clips and skips, so the gradients are read once."""
    torch._fused_adamw_(
        [bucket.master],
        [bucket.own_grads],
        [bucket.state["exp_avg"]],
        [bucket.state["exp_avg_sq"]],
        [],
        [controls.step],
        lr=controls.lr,
        beta1=settings.adam_beta1,
        beta2=settings.adam_beta2,
        weight_decay=weight_decay_of(bucket, settings),
        eps=settings.adam_eps,
        amsgrad=False,
        maximize=False,
        grad_scale=controls.divisor,
        found_inf=controls.skip,
    )


class ApexAdamW(AdamW):
    """apex's FusedAdam on our own moments, so that a checkpoint loads with it or without.

    It takes its rate and its step from the host, so with it a step does wait for the device.
    """

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        super().__init__(buckets)
        self.adams = [import_apex("optimizers").FusedAdam([bucket.master], adam_w_mode=True) for bucket in buckets]
        for adam, bucket in zip(self.adams, buckets, strict=True):
            bucket.master.grad = bucket.own_grads
            adam.state[bucket.master] = bucket.state

    def update(self, settings: OptimizerSettings, controls: Controls) -> None:
        lr, step, divisor, skip = torch.stack(controls).tolist()
        if skip:
            return
        for adam, bucket in zip(self.adams, self.buckets, strict=True):
            bucket.own_grads.div_(divisor)
            adam.param_groups[0].update(
                lr=lr,
                step=int(step) - 1,  # it counts the step itself
                betas=(settings.adam_beta1, settings.adam_beta2),
                eps=settings.adam_eps,
                weight_decay=weight_decay_of(bucket, settings),
            )
            adam.step()


class LAMB(AdamW):
    """You et al. 2020: AdamW's update, scaled for each whole tensor by `|weights| / |update|`."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        super().__init__(buckets)
        grid = get_grid()
        self.pieces = [piece for bucket in buckets for piece in bucket.pieces]
        names = [piece.shard.name for piece in self.pieces]
        all_names = sorted({name for theirs in grid.world.gather_objects(names) for name in theirs})
        numbers = {name: number for number, name in enumerate(all_names)}
        self.tensor_count = len(all_names)
        self.numbers = to_device(torch.tensor([numbers[name] for name in names], dtype=torch.int64), grid.device)
        self.counted = to_device(torch.tensor([float(piece.primary) for piece in self.pieces]), grid.device)

    def update(self, settings: OptimizerSettings, controls: Controls) -> None:
        for bucket in self.buckets:
            _replace_gradient_by_adamw_update(bucket, settings, controls)
        weights = [piece.master for piece in self.pieces]
        updates = [piece.grad for piece in self.pieces]

        squares = torch.zeros(2, self.tensor_count, dtype=torch.float64, device=controls.lr.device)
        if self.pieces:
            own_squares = torch.stack([_squared_norms(weights), _squared_norms(updates)]) * self.counted
            squares.index_copy_(1, self.numbers, own_squares)
        weight_norms, update_norms = get_grid().world.all_reduce(squares).index_select(1, self.numbers).sqrt()
        trust = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1.0)
        rates = controls.lr * (1 - controls.skip) * trust.float()
        for weight, update, rate in zip(weights, updates, rates, strict=True):
            weight.addcmul_(update, rate, value=-1)


def _replace_gradient_by_adamw_update(bucket: Bucket, settings: OptimizerSettings, controls: Controls) -> None:
    mean = bucket.state["exp_avg"]
    square = bucket.state["exp_avg_sq"]
    grad = bucket.own_grads.div_(controls.divisor).masked_fill_(controls.skip > 0, 0)
    taken = 1 - controls.skip
    mean.lerp_(grad, (1 - settings.adam_beta1) * taken)
    square.lerp_(grad.square_(), (1 - settings.adam_beta2) * taken)

    step = controls.step.double()
    denominator = torch.div(square, 1 - settings.adam_beta2**step, out=grad).sqrt_().add_(settings.adam_eps)
    update = torch.div(mean, denominator.mul_(1 - settings.adam_beta1**step), out=grad)
    # With an epsilon of 0, the padding between parameters would be 0 / 0.
    update.nan_to_num_(0.0).add_(bucket.master, alpha=weight_decay_of(bucket, settings))


def _squared_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2, torch.float64)).square()
