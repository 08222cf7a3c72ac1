"""Helpers that Megatron-style scripts import."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megalite.formats.proteins import PAD
from megalite.mpu.grid import get_grid
from megalite.mpu.random import current_micro_batch

__all__ = ["average_losses_across_data_parallel_group", "get_msa_masks_and_position_ids"]


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    """The mean of each loss over the replicas.

    At the ragged end of a dataset some replicas have no micro-batch to take part with. There each keeps its own
    value, and the loop, which weights what is reported by the number of samples, still finds the right mean.
    """
    grid = get_grid()
    micro_batch = current_micro_batch()
    values = torch.stack([torch.as_tensor(loss, device=grid.device).detach().float().reshape(()) for loss in losses])
    if micro_batch is not None and not micro_batch.in_step:
        return values
    return grid.data.all_reduce(values) / grid.data.size


def get_msa_masks_and_position_ids(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """For `[rows, columns]` tokens: the mask (1 for a real token, 0 for `[PAD]`), and positions counted from 0."""
    return (tokens != PAD).long(), torch.arange(tokens.shape[-1], device=tokens.device).expand_as(tokens)
