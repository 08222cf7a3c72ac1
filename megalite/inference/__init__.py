"""What a trained model is for. Everything here runs in one process, from a checkpoint of any layout."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from megalite.checkpoint.convert import config_of, is_head, read_weights
from megalite.checkpoint.folder import require_checkpoint
from megalite.inference.encoder import Classifier, Encoder
from megalite.inference.generation import Generator
from megalite.inference.msa import MSAPredictor, read_alignment
from megalite.kernels.device import choose_dtype, wants_gpu
from megalite.messages import UserError
from megalite.model import STAGES
from megalite.mpu.grid import Axis, get_grid

__all__ = ["Classifier", "Encoder", "Generator", "MSAPredictor", "load_model", "read_alignment"]

_PREDICTORS = {"msa": MSAPredictor, "bert": Encoder, "aft": Generator, "classifier": Classifier}


def load_model(run: str | Path, device: str = "auto", precision: str | None = None) -> Any:
    """An `MSAPredictor`, `Encoder`, `Generator` or `Classifier`. `precision` is "fp32", "bf16" or "fp16"."""
    if get_grid().model.size * get_grid().context.size > 1:
        raise UserError("load_model runs in one process. Call mpu.destroy_model_parallel() first.")
    if precision not in (None, "fp32", "bf16", "fp16") or device not in ("auto", "cpu", "cuda"):
        raise UserError("load_model takes the device auto, cpu or cuda, and the precision fp32, bf16 or fp16.")
    checkpoint = require_checkpoint(Path(run), Axis(), as_result=True)
    config, place = config_of(checkpoint), torch.device("cuda" if wants_gpu(device) else "cpu")
    dtype = choose_dtype(SimpleNamespace(**{name: name == precision for name in ("fp32", "bf16", "fp16")}), place)
    with torch.random.fork_rng(devices=[]):
        module = STAGES[kind := config.model_type or ""](config=config)
    missing = module.load_state_dict(read_weights(checkpoint), strict=False).missing_keys
    if wrong := [name for name in missing if not is_head(name)]:
        raise UserError(f"{checkpoint.path} lacks {wrong[0]}. Use another checkpoint.")
    for part in {name.split(".")[0] for name in missing}:  # an imported encoder may come without its heads
        setattr(module, part, None)
    return _PREDICTORS[kind](module.to(place, dtype).eval().requires_grad_(False), checkpoint)
