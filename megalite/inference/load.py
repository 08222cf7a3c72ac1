"""From a run's folder to its model, ready to use."""

from pathlib import Path
from typing import Any

import torch

from megalite.checkpoint.convert import read_weights, settings_in
from megalite.checkpoint.folder import require_result
from megalite.kernels.device import DTYPES, choose_precision, prepare_device, wants_gpu
from megalite.messages import UserError
from megalite.mpu.grid import Axis, get_grid


def load_model(run: str | Path, device: str = "auto", precision: str | None = None) -> Any:
    """The predictor that the model's spec names. `precision` is "fp32", "bf16" or "fp16"."""
    if get_grid().model.size * get_grid().context.size > 1:
        raise UserError("load_model runs in one process. Call mpu.destroy_model_parallel() first.")
    if precision not in (None, *DTYPES) or device not in ("auto", "cpu", "cuda"):
        raise UserError("load_model takes the device auto, cpu or cuda, and the precision fp32, bf16 or fp16.")
    checkpoint = require_result(Path(run), Axis())
    spec = checkpoint.spec
    if spec is None:
        raise UserError(
            f"{checkpoint.path} holds a model of a script's own. Load it with that script's --load, or register its "
            "ModelSpec first."
        )

    with torch.random.fork_rng(devices=[]):
        module = spec.stage(config=settings_in(checkpoint))
    for name in module.load_state_dict(read_weights(checkpoint), strict=False).missing_keys:
        part = name.partition(".")[0]
        if part not in module.optional_parts:
            raise UserError(f"{checkpoint.path} lacks {name}. Use another checkpoint.")
        setattr(module, part, None)  # an imported encoder may come without its heads

    place = torch.device("cuda" if wants_gpu(device) else "cpu")
    if place.type == "cuda":
        prepare_device(place)
    module.to(place, DTYPES[choose_precision(precision, place)])
    return spec.predictor(module.eval().requires_grad_(False), checkpoint)
