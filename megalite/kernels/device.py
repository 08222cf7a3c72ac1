"""What the device can do: its precisions and its speed."""

import ctypes
import os
import platform
import time

import torch

from megalite.messages import UserError, notice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Dense 16-bit TFLOP/s, by a part of the device's name. The first match counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 990, "H200": 990, "A100": 312, "V100": 125}
_M_TRIM_THRESHOLD = -1  # glibc's names for the settings of mallopt
_M_MMAP_MAX = -4


def wants_gpu(choice: str) -> bool:
    if choice == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda, but PyTorch sees no GPU. Check the driver and the build, or use --device cpu.")
    return choice != "cpu" and torch.cuda.is_available()


def prepare_device(device: torch.device) -> None:
    """The settings of the process that training and inference both need."""
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and ours keep changing
    elif platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        # glibc would return each large tensor's pages to the system, and the next step would fault them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(_M_MMAP_MAX, 0)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def choose_precision(wanted: str | None, device: torch.device) -> str:
    """A key of `DTYPES`. A CPU defaults to fp32, where layouts agree to 1e-4."""
    if wanted == "bf16" and not has_bf16(device):
        notice("this device has no bf16 arithmetic, so --bf16 will be several times slower than the default.")
    if wanted:
        return wanted
    if device.type == "cpu":
        return "fp32"
    return "bf16" if has_bf16(device) else "fp16"


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU is a share of: the maker's figure for a GPU that we know, else this rank's best matmul rate."""
    if device.type == "cuda" and dtype != torch.float32:
        name = torch.cuda.get_device_name(device)
        for part, peak in _PEAKS.items():
            if part in name:
                return peak * 1e12
    return measure_matmul_flops(device, dtype)


def measure_matmul_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.05) -> float:
    """From the quickest of many products, and on a CPU from one thread: other load would lower a mean, or a team."""
    size = 4096 if device.type == "cuda" else 384
    x = torch.rand(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    durations: list[float] = []
    clock = time.thread_time if device.type == "cpu" else lambda: read_clock(device)
    while len(durations) < 3 or sum(durations) < seconds:
        started = clock()
        torch.mm(x, x)
        durations.append(clock() - started)
    torch.set_num_threads(before)
    return threads * 2 * size**3 / min(durations)


def read_clock(device: torch.device) -> float:
    """The time, once the device has done all its work."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
