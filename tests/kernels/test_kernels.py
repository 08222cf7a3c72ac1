import pytest
import torch

from megalite.config import Config
from megalite.kernels import compiler
from megalite.kernels.axial import column_attention, tied_row_attention, tied_row_attention_reference
from megalite.kernels.flat import keep_mask
from megalite.model import Dropout, MSAModel
from megalite.mpu.random import token_keys


@pytest.mark.parametrize(("rows", "columns", "multiple"), [(5, 11, 1), (5, 11, 8), (1, 1, 8), (3, 16, 8)])
def test_tied_row_attention_is_the_formula(device, rows, columns, multiple):
    torch.manual_seed(0)
    shapes = (rows, columns, 12), (36, 12), (36,), (12, 12)
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    ours, theirs = tied_row_attention(*inputs, 3, 0.0, multiple)[0], tied_row_attention_reference(*inputs, 3)
    seed = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, seed), torch.autograd.grad(theirs, inputs, seed))


def test_tied_row_attention_s_gradient_holds_under_dropout():
    def attend(*inputs):
        torch.manual_seed(0)
        return tied_row_attention(*inputs, 2, 0.3)[0]

    shapes = (2, 3, 4), (12, 4), (12,), (4, 4)
    assert torch.autograd.gradcheck(attend, [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes])


def test_column_attention_is_the_formula(device):
    qkv = torch.randn(5, 7, 2 * 3 * 8, device=device)
    q, k, v = qkv.view(5, 7, 2, 3, 8).unbind(3)
    weights = (torch.einsum("ichd,jchd->chij", q, k) / 8**0.5).softmax(-1)
    expected = torch.einsum("chij,jchd->ichd", weights, v).reshape(35, 16)
    torch.testing.assert_close(column_attention(qkv, 2), expected, atol=1e-4, rtol=0)


def test_dropout_masks_have_their_rate_and_no_pattern(device):
    torch.manual_seed(0)
    keys = token_keys(0, [4096], torch.device(device))
    one, other = (keep_mask(keys, Dropout(Config(hidden_size=256)).channels.to(device), 0.1).float() for _ in range(2))
    assert one.mean().item() == pytest.approx(0.9, abs=0.002)
    assert (one.mean(0) - 0.9).abs().max() < 0.025 and (one.mean(1) - 0.9).abs().max() < 0.1
    correlations = torch.corrcoef(torch.cat([one, other, one.roll(1, 0)], 1).T).fill_diagonal_(0)
    assert correlations.abs().max() < 0.1  # 6.4 standard deviations


@pytest.fixture
def compiling(device):
    assert compiler.use_compiler(True, torch.device(device))
    yield
    compiler.use_compiler(False, torch.device(device))


def test_compiled_layers_drop_the_same_values_and_take_new_shapes_as_they_are(device, compiling):
    model = MSAModel(config=Config(num_layers=1, hidden_size=32)).to(device)

    def gradients(*shape):
        torch.manual_seed(0)
        tokens = torch.randint(32, shape, device=device)
        loss = model(tokens, lm_labels=tokens.where(tokens % 3 == 0, -1))[0].sum()
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    gradients(5, 9)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled = [gradients(*shape) for shape in [(1, 32), (17, 40), (6, 7)]]
    compiler.use_compiler(False, torch.device(device))
    torch.testing.assert_close(compiled[1], gradients(17, 40), atol=1e-3, rtol=1e-4)


def test_without_a_working_compiler_the_layers_run_eagerly(monkeypatch, capsys):
    def broken(_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(compiler, "_probe", broken)
    assert not compiler.use_compiler(True, torch.device("cpu"))
    assert "run eagerly: no C++ compiler" in capsys.readouterr().out
