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


def backward(optimizer, loss, is_last=True):
    optimizer.gradients.backward([loss], None, is_last)


def update(optimizer, config, loss=0.0):
    squares = optimizer.gradients.reduce()
    return optimizer.read_update(optimizer.start_update(config.freeze().optimizer, torch.tensor(loss), squares))


def test_steps_are_torch_s_adamw_with_clipping():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 3))
    theirs = copy.deepcopy(ours)
    config = Config(lr=0.01, lr_warmup_iters=0, lr_decay_style="constant", weight_decay=0.1, clip_grad=2.0)
    optimizer = Optimizer([ours], config.freeze())
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in theirs.parameters()]
    peer = torch.optim.AdamW(groups, lr=0.01)
    for step in range(8):
        peer.zero_grad()
        for last, x in enumerate(torch.randn(2, 4, 5)):
            backward(optimizer, ours(x).square().mean() * 0.3 * (1 + step), bool(last))
            (theirs(x).square().mean() * 0.3 * (1 + step)).backward()
        norm = update(optimizer, config).grad_norm
        assert norm == pytest.approx(nn.utils.clip_grad_norm_(theirs.parameters(), 2.0).item(), rel=1e-5)
        peer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_updates_too_small_for_bf16_add_up_in_the_master_weights():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    config = Config(lr=1e-4, lr_warmup_iters=0, lr_decay_style="constant", bf16=True)
    optimizer = Optimizer([model], config.freeze())
    for _ in range(200):
        backward(optimizer, model.weight.sum())
        update(optimizer, config)
    assert model.weight.dtype == torch.bfloat16 and model.weight.item() == pytest.approx(0.98, abs=0.003)


@pytest.mark.parametrize(
    ("style", "a_quarter_in", "after"),
    [
        ("constant", 1, 1),
        ("linear", 0.775, 0.1),
        ("cosine", 0.868198, 0.1),
        ("inverse-square-root", (10 / 36) ** 0.5, 0.2),
    ],
)
def test_the_learning_rate_warms_up_and_decays(style, a_quarter_in, after):
    config = Config(lr=1.0, min_lr=0.1, lr_warmup_iters=10, train_iters=110, lr_decay_style=style)
    assert [Schedule().rate(config.freeze().optimizer, step) for step in (1, 10, 36, 250)] == pytest.approx(
        [0.1, 1, a_quarter_in, after]
    )


def state_bytes():
    config = Config(hidden_size=128, use_distributed_optimizer=True, bf16=True)
    model = MSAModel(config=config)
    return Optimizer([model], config.freeze()).state_bytes / sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_the_sharded_optimizer_holds_its_share_of_twelve_bytes_a_parameter(ranks):
    assert max(on_ranks(state_bytes, data=ranks)) == pytest.approx(12 / ranks, rel=0.01)


def test_lamb_is_the_paper_s_formula():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7))  # the norm's shift starts at 0
    config = Config(
        optimizer="lamb", lr=0.1, lr_decay_style="constant", lr_warmup_iters=0, weight_decay=0.2, clip_grad=0
    )
    optimizer = Optimizer([model], config.freeze())
    states = [[p.detach().double(), 0, 0] for p in model.parameters()]
    for step in range(1, 6):
        grads = [torch.randn_like(p) for p in model.parameters()]
        backward(optimizer, sum((p * g).sum() for p, g in zip(model.parameters(), grads, strict=True)))
        update(optimizer, config)
        for state, grad, parameter in zip(states, grads, model.parameters(), strict=True):
            w, m, v = state[0], 0.9 * state[1] + 0.1 * grad, 0.999 * state[2] + 0.001 * grad**2
            change = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8) + 0.2 * (w.ndim > 1) * w
            state[:] = w - 0.1 * (w.norm() / change.norm() if w.any() else 1) * change, m, v
            torch.testing.assert_close(parameter.data, state[0].float())


def test_the_rate_keeps_the_world_size_of_the_first_start():
    first, resumed = (
        Config(lr=1.0, lr_warmup_iters=0, scale_lr_by_world_size=True, world_size=size) for size in (4, 1)
    )
    optimizer = Optimizer([nn.Linear(1, 1)], resumed.freeze())
    optimizer.load_state(Optimizer([nn.Linear(1, 1)], first.freeze()).state())
    assert update(optimizer, resumed).lr == 4


def test_updates_that_are_read_late_take_the_rates_of_those_read_at_once():
    config = Config(lr=1.0, lr_warmup_iters=10)
    optimizer = Optimizer([nn.Linear(1, 1)], config.freeze())
    reports = [
        optimizer.start_update(config.freeze().optimizer, torch.tensor(loss), optimizer.gradients.reduce())
        for loss in (0.0, math.nan, 0.0, 0.0)
    ]
    updates = [optimizer.read_update(report) for report in reports]
    assert [one.lr for one in updates] == pytest.approx([0.1, 0.2, 0.2, 0.3])
    assert [one.skipped for one in updates] == [False, True, False, False] and optimizer.steps == 3
