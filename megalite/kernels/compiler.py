"""torch.compile for functions of flat `[tokens, ...]` tensors: one graph serves every number of tokens."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from megalite.messages import notice

Function = TypeVar("Function", bound=Callable[..., Any])
_enabled = False


def fused(token_arguments: int) -> Callable[[Function], Function]:
    """Compile a function where that is turned on. Its first `token_arguments` are `[tokens, ...]`, or None."""

    def decorate(function: Function) -> Function:
        compiled = functools.cache(lambda: torch.compile(function, fullgraph=True))

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if not _enabled or len(arguments[0]) < 2:  # a size of 0 or 1 would get a graph of its own
                return function(*arguments)
            for tensor in arguments[:token_arguments]:
                if tensor is not None:
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return compiled()(*arguments)

        return cast(Function, call)

    return decorate


@fused(token_arguments=1)
def _probe(x: Tensor) -> Tensor:
    return x.sin() + 1


def use_compiler(wanted: bool, device: torch.device) -> bool:
    """Turn compilation on or off for this process. Where it cannot work, say so and stay eager."""
    global _enabled
    _enabled = wanted
    if wanted:
        # Training, evaluation and the first layer (whose input may take no gradient) each have their own graph.
        torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
        try:
            _probe(torch.ones(8, device=device))
        except Exception as error:  # no C++ compiler, no Triton, a GPU that is too old: each raises its own kind
            notice(f"torch.compile does not work here, so the layers run eagerly: {str(error).splitlines()[0]}")
            _enabled = False
    return _enabled
