"""Muon (Jordan 2024), scaled as by Liu et al. 2025, so that AdamW's rate and weight decay carry over."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megalite.config.groups import OptimizerSettings
from megalite.messages import UserError
from megalite.mpu.grid import get_grid
from megalite.mpu.shards import Shard
from megalite.optim.buckets import Bucket
from megalite.optim.matrices import MatrixExchange
from megalite.optim.rules import AdamW, Controls, UpdateRule, apply_adamw

_A, _B, _C = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_RMS = 0.2  # the usual size of an element of AdamW's update


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of each of `[matrices, rows, columns]` near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


class Muon(UpdateRule):
    """For the linear maps of the layers. Embeddings, heads, norms and biases stay with AdamW."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        super().__init__(buckets)
        pieces = [piece for bucket in buckets if "momentum" in bucket.state for piece in bucket.pieces]
        # In an fp32 run, bf16's rounding would part the layouts.
        is_bf16 = any(bucket.weights.dtype == torch.bfloat16 for bucket in buckets)
        is_bf16 = any(get_grid().world.gather_objects(is_bf16))  # a frozen stage has no buckets
        dtype = torch.bfloat16 if is_bf16 else torch.float32
        self.exchange = MatrixExchange([one.shard for one in pieces], [one.grad for one in pieces], dtype)
        if not self.exchange.is_needed:
            raise UserError(
                "--optimizer muon finds no matrix to train: it takes the linear maps in a module named layers, unless "
                "they are frozen. Use --optimizer adam."
            )

    @staticmethod
    def name_state(shard: Shard) -> tuple[str, ...]:
        return ("momentum",) if shard.matrices else AdamW.name_state(shard)

    def update(self, settings: OptimizerSettings, controls: Controls) -> None:
        taken = 1 - controls.skip
        own_buckets = [bucket for bucket in self.buckets if "momentum" in bucket.state]
        for bucket in self.buckets:
            if "momentum" not in bucket.state:
                apply_adamw(bucket, settings, controls)

        for bucket in own_buckets:
            grad = bucket.own_grads.div_(controls.divisor).masked_fill_(controls.skip > 0, 0)
            momentum = bucket.state["momentum"].lerp_(grad, (1 - settings.muon_momentum) * taken)
            grad.lerp_(momentum, settings.muon_momentum)  # Nesterov's
        self.exchange.gather()
        for shard, batch in self.exchange.batches:
            _orthogonalize_in_place(batch, shard)
        self.exchange.scatter()

        for bucket in own_buckets:
            update = bucket.own_grads.add_(bucket.master, alpha=settings.weight_decay)
            bucket.master.addcmul_(update, controls.lr * taken, value=-1)


def _orthogonalize_in_place(batch: Tensor, shard: Shard) -> None:
    by_matrix = batch.unflatten(1, (shard.groups, shard.matrices, -1)).transpose(1, 2)
    matrices = by_matrix.flatten(2, 3).flatten(0, 1)
    scale = _ADAMW_RMS * max(matrices.shape[1:]) ** 0.5
    torch.mul(orthogonalize(matrices).reshape(by_matrix.shape), scale, out=by_matrix)
