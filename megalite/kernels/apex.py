"""NVIDIA's apex, for `--use-apex`. It is never required."""

from importlib import import_module
from typing import Any

from megalite.messages import UserError


def from_apex(module: str, name: str) -> Any:
    try:
        for extension in ("amp_C", "fused_layer_norm_cuda"):
            import_module(extension)
        return getattr(import_module(f"apex.{module}"), name)
    except ImportError:
        raise UserError(
            "--use-apex needs NVIDIA's apex with its CUDA extensions. Build it from github.com/NVIDIA/apex (`apex` on "
            "PyPI is another project), or drop the flag: PyTorch's fused operations do the same job."
        ) from None
