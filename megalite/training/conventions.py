"""Megatron-LM's later way to write a script, from v2.5 on, as the earlier way that the loop calls."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from megalite.messages import UserError
from megalite.mpu.grid import is_pipeline_first_stage, is_pipeline_last_stage
from megalite.training.trainer import ForwardStep


def adapt_model_provider(provider: Callable[..., nn.Module]) -> Callable[[], nn.Module]:
    if not {"pre_process", "post_process"} <= inspect.signature(provider).parameters.keys():
        return provider
    return lambda: provider(pre_process=is_pipeline_first_stage(), post_process=is_pipeline_last_stage())


def adapt_forward_step(forward_step: Callable[..., Any]) -> ForwardStep:
    if _takes(forward_step, 3):
        return forward_step

    def step(data_iterator: object, model: Any, input_tensor: object) -> object:
        if hasattr(model, "set_input_tensor"):
            model.set_input_tensor(input_tensor)
        elif input_tensor is not None:
            raise UserError(
                "forward_step takes no input_tensor, and the model has no set_input_tensor, so a later stage cannot "
                "get its input. Add either."
            )
        result = forward_step(data_iterator, model)
        if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
            raise UserError("forward_step(data_iterator, model) must return (output, loss_func) on every stage.")
        output, loss_func = result
        return loss_func(output) if is_pipeline_last_stage() else output

    return step


def _takes(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True
