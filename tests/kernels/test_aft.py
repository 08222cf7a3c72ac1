"""Each form of AFT against the ten-line reference."""

import os
import subprocess
import sys

import pytest
import torch

from megalite.config import Config
from megalite.kernels.aft import CHUNK, aft, aft_reference, bias_blocks
from megalite.model import AFTModel
from tests.jobs import ROOT

WINDOWS = {"simple": 0, "local": 7, "wide local": 45, "full": 10**6}


def chunked(qkv, u, v, window):
    return aft(qkv, u, v, window, full=window == WINDOWS["full"])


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
    ours, theirs = form(*given, window), aft_reference(*exact, window)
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
        changed[:, place] += change
        after = form(changed, u, v, window)
        assert torch.equal(after[:, :place], before[:, :place]) and not torch.equal(after, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", WINDOWS)
def test_values_and_gradients_are_the_reference_s(device, variant, dtype):
    for length, spread in ((1, 0), (37, 200), (171, 0), (171, 200)):
        check(chunked, length, WINDOWS[variant], spread, dtype, device)


def test_the_summary_of_summaries_is_right():
    check(chunked, CHUNK * CHUNK + 77, 7, 20, torch.float32, width=1)


@pytest.mark.parametrize("variant", WINDOWS)
def test_a_later_token_never_changes_an_earlier_output(device, variant):
    check_causal(chunked, WINDOWS[variant], device)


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
    from megalite.kernels.aft_triton import fused_aft

    def fused(qkv, u, v, window):
        return fused_aft(qkv, bias_blocks(u, v, window, qkv.shape[1], CHUNK, qkv.device))

    for window in (0, 7, 45):
        check(fused, 101, window, 200, torch.float32)
        check(fused, 101, window, 0, torch.bfloat16)
    check(fused, 19, 7, 0, torch.float32, width=67)
    check_causal(fused, 7, length=99)


def compile_for_hopper():
    import triton
    from triton.backends.compiler import GPUTarget

    from megalite.kernels import aft_triton

    types = dict.fromkeys(("qkv", "y", "dy", "means", "dqkv"), "*bf16") | dict.fromkeys(
        ("length", "width", "stride"), "i32"
    )
    settings = {"BACKWARD": True, "REACH": 1, "DOT": "tf32", "LEARNED": True}
    for kernel in (aft_triton.summarize, aft_triton.scan, aft_triton.forward, aft_triton.backward):
        signature = {name: "constexpr" if name in settings else types.get(name, "*fp32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(
            kernel, signature, {name: settings[name] for name in settings if name in signature}
        )
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32))
        assert compiled.asm["cubin"] and compiled.metadata.shared < 100_000


@pytest.mark.parametrize(("function", "interpreted"), [("interpret", "1"), ("compile_for_hopper", "0")])
def test_the_triton_kernel_is_right_in_the_interpreter_and_compiles_for_sm_90(function, interpreted):
    pytest.importorskip("triton")
    program = f"from tests.kernels.test_aft import *; {function}()"
    subprocess.run(
        [sys.executable, "-c", program], check=True, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": interpreted}
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_gpu_the_fused_kernel_is_the_one_that_runs():
    assert "Fused" in aft(*inputs(40, 7, 0, torch.bfloat16, "cuda"), 7).grad_fn.name()
