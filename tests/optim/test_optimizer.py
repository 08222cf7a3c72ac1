import copy
import math
from itertools import islice

import pytest
import torch
from torch import nn

from megalite.config import Config
from megalite.data.loader import batch_ranges
from megalite.model import MSAModel
from megalite.nn.blocks import Attention
from megalite.optim import muon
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


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Attention(Config(hidden_size=8).freeze().network), nn.Linear(8, 20)])
        self.head = nn.Linear(20, 3)


def newton_schulz(x):
    is_tall = len(x) > x.shape[1]
    x = (x.T if is_tall else x) / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.T if is_tall else x


def as_matrices(name, weight):
    """Q, K and V are stored head by head."""
    return [part.reshape(8, 8) for part in weight.view(4, 3, 2, 8).unbind(1)] if "qkv" in name else [weight]


def test_muon_is_the_formula_and_torch_s_and_leaves_the_rest_to_adamw():
    torch.manual_seed(0)
    model = Layered()
    config = Config(
        optimizer="muon", lr=0.02, lr_decay_style="constant", lr_warmup_iters=0, weight_decay=0.2, clip_grad=0
    )
    optimizer = Optimizer([model], config.freeze())
    names = [name for name, one in model.named_parameters() if name.startswith("layers") and one.ndim == 2]
    others = {name: one.detach().clone() for name, one in model.named_parameters() if name not in names}

    def matrices(tensors):
        return [part.detach().clone() for name in names for part in as_matrices(name, tensors[name])]

    first, torch_s = (matrices(model.state_dict()) for _ in range(2))
    formula = [(weight.double(), 0) for weight in first]
    peers = [
        torch.optim.Muon(torch_s, lr=0.02, weight_decay=0.2, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": [one], "weight_decay": 0.2 * (one.ndim > 1)} for one in others.values()], 0.02),
    ]
    for step in range(6):
        grads = {name: torch.randn_like(one) for name, one in model.named_parameters()}
        if step == 2:  # a skipped step changes nothing
            backward(optimizer, sum((one * math.nan).sum() for one in model.parameters()))
            assert update(optimizer, config).skipped
        backward(optimizer, sum((one * grads[name]).sum() for name, one in model.named_parameters()))
        update(optimizer, config)
        for place, grad in enumerate(matrices(grads)):
            weight, momentum = formula[place]
            momentum = 0.95 * momentum + grad.double()
            change = 0.2 * max(weight.shape) ** 0.5 * newton_schulz(grad + 0.95 * momentum)
            formula[place] = weight - 0.02 * (change + 0.2 * weight), momentum
            torch_s[place].grad = grad
        for name, one in others.items():
            one.grad = grads[name]
        for peer in peers:
            peer.step()

    ours = matrices(model.state_dict())
    torch.testing.assert_close(ours, [weight.float() for weight, _ in formula])
    torch.testing.assert_close({name: model.state_dict()[name] for name in others}, others)
    for start, mine, theirs in zip(first, ours, torch_s, strict=True):  # it iterates in bf16
        assert (mine - theirs).norm() < 0.03 * (mine - start).norm()


def count_orthogonalized():
    counts = []
    muon._orthogonalize_in_place = lambda batch, shard: counts.append(len(batch) * shard.matrices)
    config = Config(optimizer="muon", hidden_size=16, swiglu=True, use_distributed_optimizer=True)
    update(Optimizer([MSAModel(config=config)], config.freeze()), config)
    return counts


def test_each_matrix_is_orthogonalized_once_in_batches_and_the_ranks_share_the_work():
    counts = on_ranks(count_orthogonalized, tensor=2, data=2)
    assert [sum(own) for own in counts] == [4 + 4 + 3] * 4 and max(map(len, counts)) <= 4  # a layer's worth each


@pytest.mark.parametrize("style", ["linear", "cosine", "exponential", "minus_sqrt"])
def test_wsd_is_megatron_s(style):
    scheduler = pytest.importorskip("megatron.core.optimizer_param_scheduler").OptimizerParamScheduler
    peer = scheduler(
        torch.optim.SGD([torch.zeros(1)]),
        0,
        1.0,
        0.1,
        5,
        50,
        "WSD",
        0,
        0,
        1,
        "constant",
        wsd_decay_steps=20,
        lr_wsd_decay_style=style,
    )
    flags = {"lr_decay_style": "WSD", "lr_wsd_decay_iters": 20, "lr_wsd_decay_style": style}
    settings = Config(lr=1.0, min_lr=0.1, lr_warmup_iters=5, train_iters=50, **flags).freeze().optimizer
    for peer.num_steps in range(5, 60):
        assert Schedule().rate(settings, peer.num_steps + 1) == pytest.approx(peer.get_lr({}))


def test_a_growing_batch_is_megatron_s_and_the_rate_follows_the_samples():
    calculators = pytest.importorskip("megatron.core.num_microbatches_calculator")
    peer = calculators.RampupBatchsizeNumMicroBatchesCalculator(16, 2, 1, False, 0, 4, 4, 100)
    lengths = {"train_samples": 300, "lr_warmup_samples": 60, "lr_decay_samples": 272}
    settings = Config(global_batch_size=16, rampup_batch_size=[4, 4, 100], lr=1.0, **lengths).freeze()
    optimizer = Optimizer([nn.Linear(1, 1)], settings)
    for step, samples in enumerate(islice(batch_ranges(settings.length), settings.length.train_iters), 1):
        peer.update(samples.start, False)
        assert len(samples) == peer.get_current_global_batch_size()
        expected = samples.stop / 60 if samples.stop <= 60 else max(0, 1 - (samples.start - 60) / (272 - 60))
        assert optimizer.rate(settings.optimizer, step) == pytest.approx(expected, abs=0.04)
    assert 300 - 16 < samples.stop <= 300
