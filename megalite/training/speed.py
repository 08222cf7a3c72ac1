"""Whole training steps as iterators, to be timed: ours, and those of a plain PyTorch model."""

from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import cycle, islice

import torch
from torch import Tensor, nn

from megalite.config.args import Config, set_args
from megalite.config.settings import Settings
from megalite.data.loader import Dataset, batch_ranges
from megalite.data.samples import Packed, Samples
from megalite.kernels.device import DTYPES
from megalite.mpu.grid import get_grid
from megalite.training.trainer import Step, Trainer, build_chunks

PLAIN_BATCHES = 24  # built beforehand, so the plain model pays nothing for its data


def make_trainer(script: str, settings: Settings) -> Trainer:
    """From the module of a training script, outside `pretrain`."""
    module = import_module(script)
    set_args(Config.of(settings))
    return Trainer(settings, build_chunks(module.model_provider, settings), module.forward_step)


def take_steps(trainer: Trainer, dataset: Dataset) -> Iterator[Step]:
    """The real loader and the real step, each read one step late as in the loop."""
    batches = trainer.batches(dataset, batch_ranges(trainer.settings.length))
    pending = trainer.start_step(1, dataset, batches)
    while True:
        following = trainer.start_step(pending.iteration + 1, dataset, batches)
        yield trainer.finish_step(pending)
        pending = following


def take_plain_steps(model: nn.Module, settings: Settings, samples: Samples, compiled: bool) -> Iterator[int]:
    """Each step's tokens. The model is called with `[samples, ...]` tokens, the places to score, and their labels.

    This is the best that ordinary PyTorch does: each of `model.layers` compiled whole, weights in the run's precision,
    one flat fp32 master, fused AdamW, and no wait for the device.
    """
    device = get_grid().device
    model.to(device, DTYPES[settings.speed.precision or "fp32"])
    batches = []
    for indices in islice(batch_ranges(settings.length), PLAIN_BATCHES):
        batches.append(_as_rectangle(samples.pack([samples.make_sample(index) for index in indices]).to(device)))
    if compiled:
        has_one_shape = len({tokens.shape for tokens, _, _ in batches}) == 1
        for layer in model.get_submodule("layers").children():
            layer.compile(dynamic=not has_one_shape)

    update = _make_flat_adamw(list(model.parameters()), settings)
    for tokens, scored, labels in cycle(batches):
        model(tokens, scored, labels).backward()
        update()
        yield tokens.numel()


def _as_rectangle(batch: Packed) -> tuple[Tensor, Tensor | None, Tensor]:
    return batch["tokens"].view(len(batch.shapes), *batch.shapes[0]), batch.tensors.get("scored"), batch["labels"]


def _make_flat_adamw(parameters: list[nn.Parameter], settings: Settings) -> Callable[[], None]:
    weights = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(weights, parameters)  # as views
    master = nn.Parameter(weights.to(torch.float32, copy=True))
    master.grad = torch.zeros_like(master)
    sizes = [parameter.numel() for parameter in parameters]
    gradient_views = [part.view(one.shape) for part, one in zip(master.grad.split(sizes), parameters, strict=True)]
    optimizer = torch.optim.AdamW([master], settings.optimizer.lr, fused=True)

    def update() -> None:
        torch._foreach_copy_(gradient_views, [one.grad for one in parameters if one.grad is not None])
        for parameter in parameters:
            parameter.grad = None
        nn.utils.clip_grad_norm_(master, settings.optimizer.clip_grad)
        optimizer.step()
        weights.copy_(master.data)

    return update
