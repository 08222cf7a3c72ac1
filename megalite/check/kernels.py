"""Each kernel against its plain reference in fp64, in values and in gradients, on this rank's device."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.check.runner import expect
from megalite.kernels import attention, dropout, tied_rows
from megalite.kernels.aft import mixing
from megalite.kernels.device import has_bf16
from megalite.kernels.sequences import make_runs
from megalite.mpu.cross_entropy import linear_cross_entropy
from megalite.mpu.grid import Grid, alone, get_grid

Kernel = Callable[..., Tensor]

_LENGTHS = [70, 1, 33, 33, 150]
_TOKENS = sum(_LENGTHS)
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 3e-2}  # of the largest value


def check_attention() -> str:
    device = get_grid().device
    backends = set()

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        backend = attention.choose_backend(device, q.dtype, q.shape[-1], dropout=0.0)
        backends.add(backend)
        return attention.attention(q, k, v, make_runs(_LENGTHS), backend)

    result = _compare(kernel, lambda q, k, v: attention.attention_reference(q, k, v, _LENGTHS), [(_TOKENS, 2, 64)] * 3)
    return f"{result}, by the backend {' and '.join(sorted(backends))}"


def check_tied_row_attention() -> str:
    shapes = [(5, 11), (1, 3), (16, 24)]
    sizes = [rows * columns for rows, columns in shapes]
    alignments = tied_rows.Alignments.of(shapes, [rows for rows, _ in shapes], get_grid().device)

    def reference(*qkv: Tensor) -> Tensor:
        results = []
        for (rows, columns), *parts in zip(shapes, *(x.split(sizes) for x in qkv), strict=True):
            results.append(tied_rows.tied_row_attention_reference(*(x.unflatten(0, (columns, rows)) for x in parts)))
        return torch.cat([result.flatten(0, 1) for result in results])

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return tied_rows.tied_row_attention(q, k, v, alignments)[0]

    return _compare(kernel, reference, [(sum(sizes), 2, 16)] * 3)


def check_attention_free_mixing() -> str:
    fused = mixing.has_fused_kernel(get_grid().device)
    window = 20

    def kernel(q: Tensor, k: Tensor, v: Tensor, *factors: Tensor) -> Tensor:
        return mixing.aft(q, k, v, (factors[0], factors[1]), window, make_runs(_LENGTHS), fused)

    def reference(q: Tensor, k: Tensor, v: Tensor, *factors: Tensor) -> Tensor:
        parts = zip(q.split(_LENGTHS), k.split(_LENGTHS), v.split(_LENGTHS), strict=True)
        return torch.cat([mixing.aft_reference(*qkv, (factors[0], factors[1]), window) for qkv in parts])

    result = _compare(kernel, reference, [(_TOKENS, 80)] * 3 + [(max(_LENGTHS), 2)] * 2)
    return f"{result}, in {'Triton' if fused else 'plain PyTorch'}"


def check_loss() -> str:
    device = get_grid().device
    labels = torch.arange(_TOKENS, device=device) % 37

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return linear_cross_entropy(x, weight, bias, labels, 0)[0]

    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight, bias), labels, reduction="none")

    with alone(Grid(device)):
        return _compare(kernel, reference, [(_TOKENS, 8), (37, 8), (37,)])


def check_dropout() -> str:
    generator = torch.Generator().manual_seed(0)
    keys, *channels = torch.randint(-(2**31), 2**31, (3, 512), generator=generator).int()
    odd_keys = torch.stack(channels) | 1
    device = get_grid().device
    mask = dropout.keep_mask(keys.to(device), odd_keys.to(device), 0.1).cpu()
    expect(mask.equal(dropout.keep_mask(keys, odd_keys, 0.1)), "this device's masks are not the CPU's.")
    dropped = 1 - mask.float().mean().item()
    expect(abs(dropped - 0.1) < 0.005, f"it drops {dropped:.1%}, not 10%.")
    return f"the CPU's masks, which drop {dropped:.1%} for 10%"


def _compare(kernel: Kernel, reference: Kernel, shapes: Sequence[tuple[int, ...]]) -> str:
    device = get_grid().device
    generator = torch.Generator().manual_seed(0)
    findings = []
    for dtype, tolerance in _TOLERANCES.items():
        if dtype == torch.bfloat16 and not has_bf16(device):
            continue
        inputs = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
        exact_inputs = [x.detach().double().requires_grad_() for x in inputs]
        result = kernel(*inputs)
        exact = reference(*exact_inputs)
        seed = torch.randn(result.shape, generator=generator).to(result)
        ours = [result, *torch.autograd.grad(result, inputs, seed)]
        theirs = [exact, *torch.autograd.grad(exact, exact_inputs, seed.double())]
        errors = [(one - other).abs().max() / other.abs().max() for one, other in zip(ours, theirs, strict=True)]
        error = torch.stack(errors).max().item()
        name = str(dtype).removeprefix("torch.")
        expect(
            error < tolerance, f"in {name} it is off by {error:.1e} of the largest value, and may be by {tolerance}."
        )
        findings.append(f"{error:.0e} in {name}")
    return f"within {' and '.join(findings)}"
