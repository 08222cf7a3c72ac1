"""NVIDIA's apex, for `--use-apex`. It is never required."""

from importlib import import_module
from types import ModuleType

from megalite.messages import UserError


def import_apex(module: str) -> ModuleType:
    try:
        for extension in ("amp_C", "fused_layer_norm_cuda"):
            import_module(extension)
        return import_module(f"apex.{module}")
    except ImportError:
        raise UserError(
            "--use-apex needs NVIDIA's apex with its CUDA extensions. Build it from github.com/NVIDIA/apex (`apex` on "
            "PyPI is another project), or drop the flag: PyTorch's fused operations do the same job."
        ) from None
