"""The launches of the Triton kernels, which are imported on first use."""

import math

import torch
from torch import Tensor

from megalite.kernels.aft.biases import CHUNK
from megalite.kernels.sequences import Sequences
from megalite.mpu.opaque import opaque
from megalite.mpu.saved import Saved

# Each kernel's channels a program, and its warps. With these, none spills registers on an H100.
TUNING = {
    "summarize": {"BLOCK": 64, "num_warps": 4},
    "scan": {"BLOCK": 64, "num_warps": 2},
    "forward": {"BLOCK": 32, "num_warps": 4},
    "backward": {"BLOCK": 32, "num_warps": 4},
}


def fused_aft(q: Tensor, k: Tensor, v: Tensor, biases: Tensor, runs: Tensor) -> Tensor:
    """`q`, `k` and `v` are `[tokens, channels]`, and `biases` come from `bias_blocks`."""
    return _FusedAFT.apply(q.contiguous(), k.contiguous(), v.contiguous(), biases.float().contiguous(), runs)


class _Launcher:
    """The sizes that the kernels share."""

    def __init__(self, q: Tensor, biases: Tensor, runs: Tensor) -> None:
        self.sequences = Sequences.of(runs, q.device)
        self.chunks = math.ceil(self.sequences.longest / CHUNK)  # for each sequence; a short one leaves some idle
        self.width = q.shape[1]
        self.bias_layout = {
            "bias_stride": biases.stride(0) if len(biases) > 1 else 0,
            "reach": biases.shape[2] // CHUNK - 1,
            "DOT": "ieee" if q.dtype == torch.float32 else "tf32",
        }

    def launch(self, name: str, *tensors: Tensor, **options: object) -> None:
        from megalite.kernels.aft import triton_kernels

        programs = len(self.sequences) * (1 if name == "scan" else self.chunks)
        grid = programs, math.ceil(self.width / TUNING[name]["BLOCK"])
        kernel = getattr(triton_kernels, name)[grid]
        kernel(*tensors, self.sequences.bounds, self.chunks, self.width, **options, **TUNING[name])

    def make_running_summaries(self, keys: Tensor, first: Tensor, second: Tensor, q: Tensor, backward: bool) -> Tensor:
        shape = len(self.sequences), self.chunks, 3, self.width
        summaries = q.new_empty(shape, dtype=torch.float32)
        running = torch.empty_like(summaries)
        self.launch("summarize", keys, first, second, q, summaries, BACKWARD=backward)
        self.launch("scan", summaries, running, BACKWARD=backward)
        return running


def _empty_results(q: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(q), torch.empty_like(q), torch.empty_like(q, dtype=torch.float32)


@opaque(_empty_results)
def _aft_forward(q: Tensor, k: Tensor, v: Tensor, biases: Tensor, runs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    launcher = _Launcher(q, biases, runs)
    y, means, logs = _empty_results(q)
    running = launcher.make_running_summaries(k, v, v, q, backward=False)
    launcher.launch("forward", q, k, v, biases, running, y, means, logs, **launcher.bias_layout)
    return y, means, logs


@opaque(lambda dy, q, k, v, biases, *_: [torch.empty_like(x) for x in (q, k, v, biases)])
def _aft_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: Tensor,
    means: Tensor,
    logs: Tensor,
    runs: Tensor,
    learned: bool,
) -> list[Tensor]:
    launcher = _Launcher(q, biases, runs)
    gradients = [torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), torch.zeros_like(biases)]
    running = launcher.make_running_summaries(logs, dy, means, q, backward=True)
    inputs = q, k, v, biases, running, dy, means, logs
    launcher.launch("backward", *inputs, *gradients, LEARNED=learned, **launcher.bias_layout)
    return gradients


class _FusedAFT(torch.autograd.Function):
    @staticmethod
    def forward(saved: Saved, q: Tensor, k: Tensor, v: Tensor, biases: Tensor, runs: Tensor) -> Tensor:
        y, means, logs = _aft_forward(q, k, v, biases, runs)
        saved.save_for_backward(q, k, v, biases, means, logs, runs)
        return y

    @staticmethod
    def backward(saved: Saved, dy: Tensor) -> tuple[Tensor | None, ...]:
        learned = saved.needs_input_grad[3]
        q, k, v, biases, means, logs, runs = saved.saved_tensors
        dq, dk, dv, dbiases = _aft_backward(dy.contiguous(), q, k, v, biases, means, logs, runs, learned)
        return dq, dk, dv, dbiases if learned else None, None
