"""A way into a compiled layer for mixing that has no backward kernel of its own, and depends on the lengths.

Compiled, such a function runs without autograd, and runs again under autograd in the backward pass. That costs one
more forward pass of it. An eager layer just calls it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from megalite.mpu.opaque import opaque
from megalite.mpu.saved import Saved

# From differentiable inputs, the `runs` and one setting, to a result with the first input's shape and type.
Mixing = Callable[[Sequence[Tensor], Tensor, float], Tensor]

_functions: dict[str, Mixing] = {}


def replayed(function: Mixing) -> Mixing:
    name = function.__name__
    _functions[name] = function

    def call(inputs: Sequence[Tensor], runs: Tensor, setting: float) -> Tensor:
        if torch.compiler.is_compiling():
            return _Replay.apply(name, runs, setting, *inputs)
        return function(inputs, runs, setting)

    return call


@contextmanager
def _seeded(seed: Tensor, device: torch.device) -> Iterator[None]:
    """Both passes must draw the same dropout masks."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        generator.manual_seed(int(seed))
        yield


def _empty_result(name: str, runs: Tensor, setting: float, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    return inputs[0].new_empty(inputs[0].shape), runs.new_empty(1)


@opaque(_empty_result)
def _replay_forward(name: str, runs: Tensor, setting: float, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    seed = torch.randint(2**62, (1,), device="cpu")
    with torch.no_grad(), _seeded(seed, inputs[0].device):
        return _functions[name](inputs, runs, setting).contiguous(), seed


@opaque(lambda name, runs, setting, inputs, seed, grad: [one.new_empty(one.shape) for one in inputs])
def _replay_backward(
    name: str, runs: Tensor, setting: float, inputs: list[Tensor], seed: Tensor, grad: Tensor
) -> list[Tensor]:
    # PyTorch may have switched autograd off on its way into this operator.
    with_autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with with_autograd, torch.enable_grad(), _seeded(seed, grad.device):
        leaves = [one.detach().requires_grad_() for one in inputs]
        gradients = torch.autograd.grad(_functions[name](leaves, runs, setting), leaves, grad)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(saved: Saved, name: str, runs: Tensor, setting: float, *inputs: Tensor) -> Tensor:
        result, seed = _replay_forward(name, runs, setting, list(inputs))
        saved.save_for_backward(runs, seed, *inputs)
        saved.name = name
        saved.setting = setting
        return result

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor | None, ...]:
        runs, seed, *inputs = saved.saved_tensors
        return None, None, None, *_replay_backward(saved.name, runs, saved.setting, inputs, seed, grad)
