"""The update rules. Each changes this rank's pieces of the master weights, and keeps Adam's two moments."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from megalite.config import Config
from megalite.kernels.apex import from_apex
from megalite.mpu.grid import get_grid
from megalite.optim.buckets import Piece


class AdamW:
    def __init__(self, pieces: Sequence[Piece], config: Config) -> None:
        self.pieces, self.config = pieces, config
        self.means = [torch.zeros_like(piece.master) for piece in pieces]
        self.squares = [torch.zeros_like(piece.master) for piece in pieces]
        self.groups = []  # the weight decay; and the weights, gradients, means and squares that have it
        for decay, matrices in ((config.weight_decay, True), (0.0, False)):
            rows = zip(pieces, self.means, self.squares, strict=True)
            chosen = [(piece.master, piece.grad, *rest) for piece, *rest in rows if (piece.master.ndim > 1) == matrices]
            self.groups += [(decay, [list(column) for column in zip(*chosen, strict=True)])] if chosen else []

    def update(self, lr: float, step: int, divisor: float) -> None:
        """Step `step`, counted from 1. The gradients are still to be divided by `divisor`."""
        config = self.config
        scale, count = (torch.full((), float(value), device=get_grid().device) for value in (divisor, step))
        for decay, (weights, grads, means, squares) in self.groups:
            # The kernel behind AdamW(fused=True). It also unscales and clips, so the gradients are read once.
            torch._fused_adamw_(
                weights,
                grads,
                means,
                squares,
                [],
                [count] * len(weights),
                lr=lr,
                beta1=config.adam_beta1,
                beta2=config.adam_beta2,
                weight_decay=decay,
                eps=config.adam_eps,
                amsgrad=False,
                maximize=False,
                grad_scale=scale,
            )


class ApexAdamW(AdamW):
    """apex's FusedAdam on our own moments, so that a checkpoint loads with it or without."""

    def __init__(self, pieces: Sequence[Piece], config: Config) -> None:
        super().__init__(pieces, config)
        groups = [{"params": tensors[0], "weight_decay": decay} for decay, tensors in self.groups]
        betas, adam = (config.adam_beta1, config.adam_beta2), from_apex("optimizers", "FusedAdam")
        if groups:  # a stage may be frozen whole
            self.adam = adam(groups, betas=betas, eps=config.adam_eps, adam_w_mode=True)
        for piece, mean, square in zip(pieces, self.means, self.squares, strict=True):
            piece.master.grad, self.adam.state[piece.master] = piece.grad, {"exp_avg": mean, "exp_avg_sq": square}

    def update(self, lr: float, step: int, divisor: float) -> None:
        if self.pieces:
            torch._foreach_div_([piece.grad for piece in self.pieces], divisor)
            for group in self.adam.param_groups:
                group.update(lr=lr, step=step - 1)  # it counts the step itself
            self.adam.step()


class LAMB(AdamW):
    """You et al. 2020: AdamW's update, scaled for each whole tensor by `|weights| / |update|`."""

    def __init__(self, pieces: Sequence[Piece], config: Config) -> None:
        super().__init__(pieces, config)
        grid, names = get_grid(), [piece.shard.name for piece in pieces]
        places = {name: place for place, name in enumerate(sorted(set(chain(*grid.world.gather_objects(names)))))}
        self.tensors = len(places)
        self.places = torch.tensor([places[name] for name in names], dtype=torch.int64, device=grid.device)
        self.counted = torch.tensor([float(piece.primary) for piece in pieces], device=grid.device)

    def update(self, lr: float, step: int, divisor: float) -> None:
        beta1, beta2, grid = self.config.adam_beta1, self.config.adam_beta2, get_grid()
        for decay, (weights, grads, means, squares) in self.groups:  # the gradient's buffer becomes the update's
            torch._foreach_div_(grads, divisor)
            torch._foreach_lerp_(means, grads, 1 - beta1)
            torch._foreach_mul_(squares, beta2)
            torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)
            torch._foreach_copy_(grads, squares)
            torch._foreach_div_(grads, 1 - beta2**step)
            torch._foreach_sqrt_(grads)
            torch._foreach_add_(grads, self.config.adam_eps)
            torch._foreach_mul_(grads, 1 - beta1**step)
            torch._foreach_reciprocal_(grads)
            torch._foreach_mul_(grads, means)
            torch._foreach_add_(grads, weights, alpha=decay)
        weights, updates = [piece.master for piece in self.pieces], [piece.grad for piece in self.pieces]
        sums = torch.zeros(2, self.tensors, dtype=torch.float64, device=grid.device)
        if self.pieces:
            sums[:, self.places] = torch.stack([_squares(weights), _squares(updates)]) * self.counted
        of_weights, of_updates = grid.world.all_reduce(sums)[:, self.places].sqrt()
        rates = lr * torch.where((of_weights > 0) & (of_updates > 0), of_weights / of_updates, 1.0).float()
        for weight, update, rate in zip(weights, updates, rates, strict=True):
            weight.addcmul_(update, rate, value=-1)


def _squares(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2, torch.float64)).square()
