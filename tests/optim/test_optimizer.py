import copy
import math

import pytest
import torch
from torch import nn

from megalite.config import Config
from megalite.model import MSAModel
from megalite.optim.optimizer import Optimizer
from megalite.optim.schedule import Schedule
from tests.jobs import on_ranks


def test_steps_are_torch_s_adamw_with_clipping():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 3))
    theirs = copy.deepcopy(ours)
    config = Config(lr=0.01, lr_warmup_iters=0, lr_decay_style="constant", weight_decay=0.1, clip_grad=2.0)
    optimizer = Optimizer([ours], config, torch.float32)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in theirs.parameters()]
    peer = torch.optim.AdamW(groups, lr=0.01)
    for step in range(8):
        peer.zero_grad()
        for last, x in enumerate(torch.randn(2, 4, 5)):
            optimizer.gradients.backward(ours(x).square().mean() * 0.3 * (1 + step), None, bool(last))
            (theirs(x).square().mean() * 0.3 * (1 + step)).backward()
        norm = math.sqrt(optimizer.gradients.reduce())
        assert norm == pytest.approx(nn.utils.clip_grad_norm_(theirs.parameters(), 2.0).item(), rel=1e-5)
        optimizer.step(norm)
        peer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_updates_too_small_for_bf16_add_up_in_the_master_weights():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = Optimizer([model], Config(lr=1e-4, lr_warmup_iters=0, lr_decay_style="constant"), torch.bfloat16)
    for _ in range(200):
        optimizer.gradients.backward(model.weight.sum(), None, True)
        optimizer.step(math.sqrt(optimizer.gradients.reduce()))
    assert model.weight.dtype == torch.bfloat16 and model.weight.item() == pytest.approx(0.98, abs=0.003)


@pytest.mark.parametrize(
    ("style", "halfway", "after"),
    [("constant", 1, 1), ("linear", 0.55, 0.1), ("cosine", 0.55, 0.1), ("inverse-square-root", (10 / 61) ** 0.5, 0.2)],
)
def test_the_learning_rate_warms_up_and_decays(style, halfway, after):
    config = Config(lr=1.0, min_lr=0.1, lr_warmup_iters=10, train_iters=110, lr_decay_style=style)
    assert [Schedule().rate(config, step) for step in (1, 10, 61, 250)] == pytest.approx([0.1, 1, halfway, after])


def state_bytes():
    config = Config(hidden_size=128, use_distributed_optimizer=True)
    model = MSAModel(config=config)
    return Optimizer([model], config, torch.bfloat16).state_bytes / sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_the_sharded_optimizer_holds_its_share_of_twelve_bytes_a_parameter(ranks):
    assert max(on_ranks(state_bytes, data=ranks)) == pytest.approx(12 / ranks, rel=0.01)


def test_lamb_is_the_paper_s_formula():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7))  # the norm's shift starts at 0
    config = Config(
        optimizer="lamb", lr=0.1, lr_decay_style="constant", lr_warmup_iters=0, weight_decay=0.2, clip_grad=0
    )
    optimizer = Optimizer([model], config, torch.float32)
    states = [[p.detach().double(), 0, 0] for p in model.parameters()]
    for step in range(1, 6):
        grads = [torch.randn_like(p) for p in model.parameters()]
        optimizer.gradients.backward(
            sum((p * g).sum() for p, g in zip(model.parameters(), grads, strict=True)), None, True
        )
        optimizer.step(math.sqrt(optimizer.gradients.reduce()))
        for state, grad, parameter in zip(states, grads, model.parameters(), strict=True):
            w, m, v = state[0], 0.9 * state[1] + 0.1 * grad, 0.999 * state[2] + 0.001 * grad**2
            update = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8) + 0.2 * (w.ndim > 1) * w
            state[:] = w - 0.1 * (w.norm() / update.norm() if w.any() else 1) * update, m, v
            torch.testing.assert_close(parameter.data, state[0].float())


def test_the_rate_keeps_the_world_size_of_the_first_start():
    first, resumed = (
        Config(lr=1.0, lr_warmup_iters=0, scale_lr_by_world_size=True, world_size=size) for size in (4, 1)
    )
    optimizer = Optimizer([nn.Linear(1, 1)], resumed, torch.float32)
    optimizer.load_state(Optimizer([nn.Linear(1, 1)], first, torch.float32).state())
    assert optimizer.lr == 4
