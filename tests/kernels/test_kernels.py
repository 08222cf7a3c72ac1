import pytest
import torch

from megalite.config import Config
from megalite.kernels import compiler, tied_rows
from megalite.kernels.attention import attention, attention_reference, choose_backend
from megalite.kernels.dropout import keep_mask
from megalite.kernels.sequences import make_runs
from megalite.model import Dropout
from megalite.mpu.random import token_keys


def with_gradients(result, inputs):
    torch.manual_seed(1)
    return result, *torch.autograd.grad(result, inputs, torch.randn(result.shape).to(result))


@pytest.mark.parametrize("multiple", [1, 8])
@pytest.mark.parametrize("shapes", [[(5, 11)], [(1, 1)], [(3, 16), (1, 5), (7, 9)]], ids=str)
def test_tied_row_attention_is_the_formula(device, shapes, multiple, monkeypatch):
    monkeypatch.setattr(tied_rows, "column_multiple", lambda _: multiple)
    torch.manual_seed(0)
    sizes = [rows * columns for rows, columns in shapes]
    qkv = torch.randn(3, sum(sizes), 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    alignments = tied_rows.Alignments.of(shapes, [rows for rows, _ in shapes], torch.device(device))
    parts = [part.unflatten(1, shape[::-1]) for part, shape in zip(qkv.split(sizes, 1), shapes, strict=True)]
    expected = torch.cat([tied_rows.tied_row_attention_reference(*part).flatten(0, 1) for part in parts])
    ours = tied_rows.tied_row_attention(*qkv, alignments)[0]
    torch.testing.assert_close(with_gradients(ours, qkv), with_gradients(expected, qkv))


def test_gradients_hold_under_attention_dropout():
    alignments = tied_rows.Alignments.of([(2, 3)], [2], torch.device("cpu"))

    def attend(qkv):
        torch.manual_seed(0)
        rows = tied_rows.tied_row_attention(*qkv, alignments, 0.3)[0]
        return rows + attention(*qkv, make_runs([2, 4]), "sdpa", 0.3)

    assert torch.autograd.gradcheck(attend, [torch.randn(3, 6, 2, 2, dtype=torch.float64, requires_grad=True)])


@pytest.mark.parametrize("lengths", [[5, 5, 5], [1, 90, 33, 33, 70, 2]], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)], ids=str)
def test_attention_is_the_formula_on_each_backend(device, lengths, dtype, tolerance):
    torch.manual_seed(0)
    qkv = torch.randn(sum(lengths), 2, 3, 16).to(device, dtype).requires_grad_()
    expected = with_gradients(attention_reference(*qkv.float().unbind(2), lengths).to(dtype), qkv)
    best = choose_backend(torch.device(device), dtype, 16, 0.0)
    assert (best == "flash") == (device == "cuda" and dtype == torch.bfloat16)
    for backend in {best, "sdpa"}:
        ours = with_gradients(attention(*qkv.unbind(2), make_runs(lengths), backend), qkv)
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


def test_dropout_masks_have_their_rate_and_no_pattern(device):
    torch.manual_seed(0)
    keys = token_keys(0, [4096], torch.device(device))
    one, other = (keep_mask(keys, Dropout(Config(hidden_size=256)).channels.to(device), 0.1).float() for _ in range(2))
    assert one.mean().item() == pytest.approx(0.9, abs=0.002)
    assert (one.mean(0) - 0.9).abs().max() < 0.025 and (one.mean(1) - 0.9).abs().max() < 0.1
    correlations = torch.corrcoef(torch.cat([one, other, one.roll(1, 0)], 1).T).fill_diagonal_(0)
    assert correlations.abs().max() < 0.1  # 6.4 standard deviations


def test_without_a_working_compiler_the_layers_run_eagerly(monkeypatch, capsys):
    def broken(*_, **__):
        raise RuntimeError("no C++ compiler")

    compiler._compile.cache_clear()
    monkeypatch.setattr(torch, "compile", broken)
    assert not compiler.use_compiler(True, torch.device("cpu"))
    assert "run eagerly: no C++ compiler" in capsys.readouterr().out
