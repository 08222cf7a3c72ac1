"""Functions that a compiled layer calls without looking inside them.

Work that depends on a micro-batch's list of shapes, and the collectives, must stay within the layer's one compiled
call and yet cause no recompile. So each is registered as a PyTorch operator. An eager layer calls the same function
directly.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# torch.library.custom_op would add an autograd layer in Python to each call. Our autograd functions are traced away.
_library = torch.library.Library("megalite", "FRAGMENT")


def opaque(
    allocate: Callable[..., object], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`allocate` takes the function's arguments, and gives empty results with the right shapes and strides."""

    def register(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name = function.__name__.lstrip("_")
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _library.impl(name, function, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"megalite::{name}", allocate, lib=_library)
        operator = getattr(torch.ops.megalite, name).default

        def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            if torch.compiler.is_compiling():
                return operator(*arguments, **options)
            return function(*arguments, **options)

        return call

    return register


def as_length(number: int) -> Tensor:
    """A tensor with no data whose length is `number`. A compiled call would take a plain integer for a constant."""
    return torch.empty(number, 0, device="cpu")
