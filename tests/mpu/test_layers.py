"""Each parallel layer against the ordinary one, on three ranks, which divide none of the sizes."""

import pytest
import torch
import torch.nn.functional as F

from megalite import mpu
from megalite.mpu import cross_entropy
from tests.jobs import on_ranks


def same(ours, theirs, pairs):
    """Equal values, and equal gradients for each pair of inputs. A split parameter has its rectangle of the whole."""
    torch.testing.assert_close(ours, theirs)
    seed = torch.randn_like(theirs)
    mine, whole = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(ours, mine, seed), torch.autograd.grad(theirs, whole, seed)
    for tensor, got, expected in zip(mine, *gradients, strict=True):
        torch.testing.assert_close(got, expected[tensor.shard.index] if hasattr(tensor, "shard") else expected)


def check_layers(device):
    torch.manual_seed(0)
    weight, x = (torch.randn(shape, device=device, requires_grad=True) for shape in [(11, 7), (2, 5, 7)])
    bias, ids = torch.zeros(11, device=device, requires_grad=True), torch.randint(11, (2, 5), device=device)

    def init(tensor):
        tensor.copy_(weight.detach())

    for kind in (mpu.ColumnParallelLinear, mpu.RowParallelLinear):
        layer = kind(7, 11, init_method=init).to(device)
        same(layer(x)[0], F.linear(x, weight, bias), [(x, x), (layer.weight, weight), (layer.bias, bias)])
    table = mpu.VocabParallelEmbedding(11, 7, init).to(device)
    same(table(ids), F.embedding(ids, weight), [(table.weight, weight)])

    logits = (100 * torch.randn(2, 5, 11, device=device)).requires_grad_()
    ids[0] = logits[0].argmax(-1)
    mine = mpu.scatter_to_tensor_model_parallel_region(logits)
    expected = F.cross_entropy(logits.mT, ids, reduction="none")
    same(mpu.vocab_parallel_cross_entropy(mine, ids), expected, [(logits, logits)])
    for cross_entropy._MOST_LOGITS in (12, 1 << 28):  # in chunks, and whole
        states, logits = mpu.copy_to_tensor_model_parallel_region(x).flatten(0, 1), F.linear(x, weight).flatten(0, 1)
        targets = torch.cat([logits[:5].argmax(1), ids[1]])
        losses, hits = cross_entropy.linear_cross_entropy(states, table.weight, None, targets, table.ids.start)
        same(losses, F.cross_entropy(logits, targets, reduction="none"), [(x, x), (table.weight, weight)])
        assert torch.equal(hits.bool(), logits.argmax(1) == targets)

    data = {"a": torch.arange(6).view(1, 2, 3), "b": torch.tensor(7)}
    got = mpu.broadcast_data(["b", "a"], None if mpu.get_tensor_model_parallel_rank() else data, torch.int64)
    assert all(got[key].device.type == device and torch.equal(got[key].cpu(), data[key]) for key in data)
    return len(table.weight)


def test_parallel_layers_are_the_ordinary_ones(device):
    assert on_ranks(check_layers, device, tensor=3, device=device) == [4, 4, 3]


@pytest.mark.parametrize("device", ["cpu"], scope="session")
def test_one_process_needs_no_set_up(device):
    assert check_layers(device) == 11


def groups():
    names = "tensor_model", "data", "pipeline_model"
    return [torch.distributed.get_process_group_ranks(getattr(mpu, f"get_{name}_parallel_group")()) for name in names]


def test_tensor_ranks_are_neighbours_and_stages_are_furthest_apart():
    assert on_ranks(groups, tensor=2, pipeline=2, data=2)[5] == [[4, 5], [5, 7], [1, 5]]
