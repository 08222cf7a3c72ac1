"""Each form of AFT against the ten-line reference."""

import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch

from megalite.config import Config
from megalite.kernels.aft.biases import CHUNK
from megalite.kernels.aft.mixing import aft, aft_reference, has_fused_kernel
from megalite.kernels.sequences import make_runs
from megalite.model import AFTModel
from tests.jobs import ROOT

WINDOWS = {"simple": 0, "local": 7, "wide local": 45, "full": 10**6}


def mix(qkv, u, v, window, fused=None):
    """Two sequences, of which the second is cut to two thirds. On a GPU this is the Triton kernel."""
    lengths = [qkv.shape[1], -(-2 * qkv.shape[1] // 3)]
    flat = qkv.flatten(0, 1)[: sum(lengths)]
    fused = has_fused_kernel(qkv.device) if fused is None else fused
    window = min(window, len(u)) if window else 0
    return aft(*flat.unbind(1), (u, v) if window else None, window, make_runs(lengths), fused)


def reference(qkv, u, v, window):
    sequences = qkv[0], qkv[1, : -(-2 * qkv.shape[1] // 3)]
    return torch.cat([aft_reference(*one.unbind(1), (u, v) if window else None, window) for one in sequences])


def inputs(length, window, spread, dtype, device="cpu", width=5):
    """`spread` is how far some keys lie from the others, at the start, inside a chunk and at the end."""
    torch.manual_seed(length)
    qkv = torch.randn(2, length, 3, width)
    qkv[:, :, 1] += spread * (torch.rand(2, length, width) < 0.05) * torch.randn(2, length, width).sign()
    qkv[0, :, 1, 0] += spread * torch.arange(length) / 8  # and keys that rise without end
    u, v = (0.7 * torch.randn(length + 3, 4) if window else None for _ in range(2))
    return [None if one is None else one.to(device, dtype).requires_grad_() for one in (qkv, u, v)]


def check(form, length, window, spread, dtype, device="cpu", width=5):
    given = inputs(length, window, spread, dtype, device, width)
    exact = [None if one is None else one.detach().double().requires_grad_() for one in given]
    ours, theirs = form(*given, window), reference(*exact, window)
    seed = torch.randn_like(ours)
    ours, theirs = (
        (y, *torch.autograd.grad(y, [one for one in leaves if one is not None], seed.to(y.dtype)))
        for y, leaves in ((ours, given), (theirs, exact))
    )
    for got, expected in zip(ours, theirs, strict=True):
        limit = (3e-4 if dtype == torch.float32 else 2e-2) * max(1.0, expected.abs().max().item())
        assert got.dtype == dtype and (got - expected).abs().max() < limit


def check_causal(form, window, device="cpu", length=171):
    qkv, u, v = inputs(length, window, 0, torch.float32, device)
    before = form(qkv, u, v, window)
    for place, change in ((length - 30, 1.0), (45, 500.0), (3, -500.0)):
        changed = qkv.detach().clone()
        changed[0, place] += change
        after = form(changed, u, v, window)
        assert torch.equal(after[:place], before[:place]) and torch.equal(after[length:], before[length:])
        assert not torch.equal(after, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", WINDOWS)
def test_values_and_gradients_are_the_reference_s(device, variant, dtype):
    for length, spread in ((1, 0), (37, 200), (171, 0), (171, 200)):
        check(mix, length, WINDOWS[variant], spread, dtype, device)


def test_the_summary_of_summaries_is_right():
    check(mix, CHUNK * CHUNK + 77, 7, 20, torch.float32, width=1)


@pytest.mark.parametrize("variant", WINDOWS)
def test_a_later_token_never_changes_an_earlier_output(device, variant):
    check_causal(mix, WINDOWS[variant], device)


@pytest.mark.parametrize("variant", ["simple", "local", "full"])
def test_decoding_step_by_step_is_the_full_pass(device, variant):
    config = Config(model_type="aft", num_layers=2, hidden_size=16, seq_length=140, padded_vocab_size=11, aft_window=6)
    config.aft_variant, config.init_method_std = variant, 1.0
    model, states = AFTModel(config=config).to(device).eval().requires_grad_(False), {}
    tokens = torch.randint(11, (140,), device=device)
    steps = torch.stack([model.decode(token, place, states) for place, token in enumerate(tokens.tolist())])
    torch.testing.assert_close(steps, model(tokens[None])[0], atol=1e-3, rtol=1e-4)
    assert {state.shape[1] for state in states.values()} == {{"simple": 1, "local": 6, "full": 140}[variant]}


def interpret():
    fused = partial(mix, fused=True)
    for window in (0, 7, 45):
        check(fused, 101, window, 200, torch.float32)
        check(fused, 101, window, 0, torch.bfloat16)
    check(fused, 19, 7, 0, torch.float32, width=67)
    check_causal(fused, 7, length=99)


def compile_for_hopper():
    """With the arguments that a real launch has, and the specialisations that Triton would make of them."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas

    from megalite.kernels.aft import fused, triton_kernels

    types = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}
    spills = {}

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return self.compile

        def compile(self, *arguments, num_warps, **options):
            kernel = self.kernel
            values = dict(zip(kernel.arg_names, arguments, strict=False)) | options
            constants = {name: value for name, value in values.items() if name.isupper()}
            signature = {name: "constexpr" if name in constants else "i32" for name in kernel.arg_names}
            signature |= {name: types[value.dtype] for name, value in values.items() if torch.is_tensor(value)}
            aligned = [
                (place,)
                for place, (name, parameter) in enumerate(zip(kernel.arg_names, kernel.params, strict=True))
                if name not in constants
                and not parameter.do_not_specialize
                and (torch.is_tensor(values[name]) or values[name] % 16 == 0)
            ]
            attributes = {place: [["tt.divisibility", 16]] for place in aligned}
            source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
            compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps})
            assert compiled.metadata.shared < 100_000
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "kernel.ptx").write_text(compiled.asm["ptx"])
                command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
                report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
            print(kernel.__name__, constants, *re.findall(r"\d+ registers|\d+ bytes spill \w+", report.stderr))
            spills[kernel.__name__, str(constants)] = sum(map(int, re.findall(r"(\d+) bytes spill", report.stderr)))

    for name in fused.TUNING:
        setattr(triton_kernels, name, Compiling(getattr(triton_kernels, name)))
    mix(*inputs(128, 32, 0, torch.bfloat16, width=256), 32, fused=True).sum().backward()
    assert len(spills) == 6 and not any(spills.values()), spills


@pytest.mark.parametrize(("function", "interpreted"), [("interpret", "1"), ("compile_for_hopper", "0")])
def test_the_triton_kernel_is_right_in_the_interpreter_and_spills_nothing_on_sm_90(function, interpreted):
    pytest.importorskip("triton")
    program = f"from tests.kernels.test_aft import *; {function}()"
    subprocess.run(
        [sys.executable, "-c", program], check=True, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": interpreted}
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_gpu_the_fused_kernel_is_the_one_that_runs():
    assert "Fused" in mix(*inputs(40, 7, 0, torch.bfloat16, "cuda"), 7).grad_fn.name()
