"""What the device can do: its precisions and its speed."""

import ctypes
import os
import platform
import time
from typing import Any

import torch

from megalite.messages import UserError, notice

# Dense 16-bit TFLOP/s, by a part of the device's name. The first match counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 990, "H200": 990, "A100": 312, "V100": 125}


def wants_gpu(choice: str) -> bool:
    if choice == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda, but PyTorch sees no GPU. Check the driver and the build, or use --device cpu.")
    return choice != "cpu" and torch.cuda.is_available()


def keep_freed_memory() -> None:
    """glibc returns each large tensor's pages to the system, and the next step faults them in again, zeroed."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, most_mappings = -1, -4
        for setting, value in ((trim_threshold, 1 << 30), (most_mappings, 0)):
            ctypes.CDLL(None).mallopt(setting, value)


def choose_dtype(flags: Any, device: torch.device) -> torch.dtype:
    """From `flags.bf16`, `.fp16` and `.fp32`. A CPU defaults to fp32, where layouts agree to 1e-4."""
    on_gpu = device.type == "cuda"
    has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8 if on_gpu else _cpu_has_bf16()
    if flags.bf16 and not has_bf16:
        notice("this device has no bf16 arithmetic, so --bf16 will be several times slower than the default.")
    if flags.fp16 or flags.bf16:
        return torch.float16 if flags.fp16 else torch.bfloat16
    return torch.float32 if flags.fp32 or not on_gpu else torch.bfloat16 if has_bf16 else torch.float16


def _cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU is a share of: the maker's figure for a GPU that we know, else this rank's measured matmul rate."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype != torch.float32 else ""
    return next((peak * 1e12 for part, peak in _PEAKS.items() if part in name), 0.0) or matmul_flops(device, dtype)


def matmul_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.1) -> float:
    size = 4096 if device.type == "cuda" else 512
    x = torch.rand(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    (x @ x)[0, 0].item()
    start, products = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        [x @ x for _ in range(4)][-1][0, 0].item()
        products += 4
    return products * 2 * size**3 / elapsed
