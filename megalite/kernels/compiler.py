"""torch.compile for functions of flat `[tokens, ...]` tensors: one graph serves every shape of micro-batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from megalite.messages import notice

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

INDUCTOR_OPTIONS = {
    # Without this, LayerNorm's backward on CUDA gets guards on the number of tokens, and so compiles again.
    "triton.mix_order_reduction_non_strict_mode": True,
    # These repeat on the host, 80 times a layer, what the guards have checked. Our operators give contiguous results.
    "size_asserts": False,
    "alignment_asserts": False,
}
_GRAPHS_A_FUNCTION = 64  # training, evaluation, the last layer and frozen layers each have their own, for each model

_enabled = False


def use_compiler(wanted: bool, device: torch.device) -> bool:
    """Turn compilation on or off for this process. Where it cannot work, say so and stay eager."""
    global _enabled
    _enabled = wanted
    if wanted:
        torch._dynamo.config.recompile_limit = max(_GRAPHS_A_FUNCTION, torch._dynamo.config.recompile_limit)
        try:
            call_compiled(_probe, torch.ones(8, device=device))
        except Exception as error:  # no C++ compiler, no Triton, a GPU that is too old: each raises its own kind
            notice(f"torch.compile does not work here, so the layers run eagerly: {str(error).splitlines()[0]}")
            _enabled = False
    return _enabled


@contextmanager
def eagerly() -> Iterator[None]:
    """Inside, nothing is compiled."""
    global _enabled
    before = _enabled
    _enabled = False
    try:
        yield
    finally:
        _enabled = before


def call_compiled(
    function: Callable[Arguments, Result], *arguments: Arguments.args, **options: Arguments.kwargs
) -> Result:
    """Call `function`, compiled if that is turned on.

    The first dimension of each tensor among the arguments, or in a tuple or a dataclass there, may vary.
    """
    return compiled_for(function, *arguments)(*arguments, **options)


def compiled_for(function: Callable[Arguments, Result], *examples: object) -> Callable[Arguments, Result]:
    """The same for many calls, such as one for each layer. Their tensors are the examples, or a call's result."""
    if not _enabled:
        return function
    tensors = list(_tensors_in(examples))
    if any(tensor.shape[0] < 2 for tensor in tensors):  # a size of 0 or 1 would get a graph of its own
        return function
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compile(function)


@functools.cache
def _compile(function: Callable[..., Result]) -> Callable[..., Result]:
    known = torch._inductor.list_options()
    options = {name: value for name, value in INDUCTOR_OPTIONS.items() if name in known}
    return torch.compile(function, fullgraph=True, options=options)  # type: ignore[arg-type]


def _tensors_in(values: tuple[object, ...]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _tensors_in(value)
        elif dataclasses.is_dataclass(value):
            yield from _tensors_in(tuple(vars(value).values()))


def _probe(x: Tensor) -> Tensor:
    return x.sin() + 1
