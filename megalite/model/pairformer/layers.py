"""A layer: the pairs mix each row's residues, the rows' outer product updates the pairs, and triangles refine them.

The tensor ranks split the averaging's heads, the transitions' width and the triangles' channels. Each computes the
whole outer product and the triangles' last gate.
"""

import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite.config import Settings
from megalite.config.groups import NetworkSettings
from megalite.model.pairformer.context import PairContext, Tracks
from megalite.model.pairformer.settings import PAIR_EXPANSION, PairformerSettings
from megalite.mpu.layers import draw_split_weight
from megalite.mpu.mappings import reduce_from_tensor_model_parallel_region, sum_over_context
from megalite.mpu.saved import Saved
from megalite.mpu.shards import split_parameter
from megalite.nn import recording
from megalite.nn.blocks import MLP, Norm, count_local_heads
from megalite.nn.context import select
from megalite.nn.linear import InputProjection, OutputProjection, normal_init


def describe_tracks(settings: Settings) -> tuple[NetworkSettings, NetworkSettings]:
    """The settings from which the shared blocks build the parts of `m`, and those of `z`."""
    residues = dataclasses.replace(settings.network, swiglu=True, disable_bias_linear=True)
    size = settings[PairformerSettings].pair_size
    spread = residues.init_method_std * (residues.hidden_size / size) ** 0.5
    pairs = dataclasses.replace(
        residues, hidden_size=size, ffn_hidden_size=PAIR_EXPANSION * size, init_method_std=spread
    )
    return residues, pairs


def _make_whole(network: NetworkSettings, inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    """A linear map that every tensor rank holds."""
    layer = nn.Linear(inputs, outputs, bias)
    normal_init(network)(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class _SplitWeight(nn.Module):
    """The weight of a linear map whose results, or whose inputs, lie channel by channel. It takes no adapter."""

    def __init__(self, network: NetworkSettings, rows: int, dim: int = 0, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = draw_split_weight(rows, network.hidden_size, normal_init(network, scale), dim)


class Transition(nn.Module):
    def __init__(self, network: NetworkSettings) -> None:
        super().__init__()
        self.norm = Norm(network)
        self.mlp = MLP(network)

    def forward(self, x: Tensor, context: PairContext) -> Tensor:
        return x + self.mlp(self.norm(x), context)


class PairWeightedAveraging(nn.Module):
    def __init__(self, residues: NetworkSettings, pairs: NetworkSettings) -> None:
        super().__init__()
        self.heads = count_local_heads(pairs, "--pair-size")
        self.norm = Norm(residues)
        self.values = InputProjection(residues, pairs.hidden_size)
        self.gates = InputProjection(residues, pairs.hidden_size)
        self.out = OutputProjection(residues, pairs.hidden_size)
        self.pair_norm = Norm(pairs)
        self.logits = _SplitWeight(pairs, pairs.num_attention_heads)

    def forward(self, m: Tensor, z: Tensor, context: PairContext, keep: Tensor | None) -> Tensor:
        ragged = context.ragged
        maps = ragged.softmax("h(ij)", self.logits.weight @ context.enter(self.pair_norm(z)).T)
        if recording.maps is not None:
            recording.maps.extend(ragged.split("h(ij)", maps))
        x = context.enter(self.norm(m))
        mixed = ragged.product("h(ij),(rj)hd->(ri)hd", maps, self.values(x).unflatten(1, (self.heads, -1)))
        gated = select(keep, mixed.flatten(1)) * self.gates(select(keep, x)).sigmoid()
        return select(keep, m) + self.out(gated, context)


class ResidueUpdate(nn.Module):
    def __init__(self, residues: NetworkSettings, pairs: NetworkSettings) -> None:
        super().__init__()
        self.averaging = PairWeightedAveraging(residues, pairs)
        self.transition = Transition(residues)

    def forward(self, m: Tensor, z: Tensor, context: PairContext, keep: Tensor | None = None) -> Tensor:
        """After the averaging, only the residues in `keep` go on."""
        return self.transition(self.averaging(m, z, context, keep), context)


def _exp_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() * b.float()).sum().exp()


class QueryBias(nn.Module):
    """Each row's weight, from the difference of two scores against the query."""

    start: Tensor

    def __init__(self, residues: NetworkSettings, size: int, layer: int) -> None:
        super().__init__()
        self.size = size
        self.queries = _make_whole(residues, residues.hidden_size, 2 * size)
        self.keys = _make_whole(residues, residues.hidden_size, 2 * size)
        self.query_norm = Norm(residues, size)
        self.key_norm = Norm(residues, size)
        self.lambda_q1 = nn.Parameter(0.1 * torch.randn(size))
        self.lambda_k1 = nn.Parameter(0.1 * torch.randn(size))
        self.lambda_q2 = nn.Parameter(0.1 * torch.randn(size))
        self.lambda_k2 = nn.Parameter(0.1 * torch.randn(size))
        # Rounded as the published model's is. A tensor, so that all layers share one compiled graph.
        self.register_buffer("start", torch.tensor(0.8 - 0.6 * math.exp(-0.3 * layer)).bfloat16().float(), False)

    def forward(self, x: Tensor, context: PairContext) -> Tensor:
        ragged = context.ragged
        query = sum_over_context(ragged.product("(r),(ri)h->(i)h", context.is_query.to(x.dtype), x))
        queries = self.query_norm(self.queries(query).unflatten(1, (2, self.size)))
        keys = self.key_norm(self.keys(x).unflatten(1, (2, self.size)))
        sums = ragged.product("(i)sd,(ri)sd->s(r)", queries * self.size**-0.5, keys)
        first, second = (sums.float() / context.widths).unbind()
        learned = _exp_dot(self.lambda_q1, self.lambda_k1) - _exp_dot(self.lambda_q2, self.lambda_k2)
        scores = first - (learned + self.start) * second
        return context.rows.apply(ragged.softmax("(R)", sum_over_context(context.rows.undo(scores))))


class OuterProduct(nn.Module):
    def __init__(self, residues: NetworkSettings, pairs: NetworkSettings, own: PairformerSettings, layer: int) -> None:
        super().__init__()
        self.is_biased = own.query_bias
        self.norm = Norm(residues)
        self.left = _make_whole(residues, residues.hidden_size, own.outer_size)
        self.right = _make_whole(residues, residues.hidden_size, own.outer_size)
        self.up = _make_whole(pairs, own.outer_size**2, own.pair_size, bias=True)
        self.gate = _make_whole(pairs, own.outer_size**2, own.pair_size, bias=True)
        self.query_bias = QueryBias(residues, own.query_size, layer).requires_grad_(own.query_bias)

    def forward(self, m: Tensor, z: Tensor, context: PairContext) -> Tensor:
        ragged = context.ragged
        x = self.norm(m)
        weights = self.query_bias(x, context) if self.is_biased else 1 / context.depths
        left = ragged.product("(r),(ri)a->(ri)a", weights.to(x.dtype), self.left(x))
        outer = sum_over_context(ragged.product("(ri)a,(rj)b->(ij)ab", left, self.right(x))).flatten(1)
        return torch.addcmul(z, self.up(outer), F.silu(self.gate(outer)))


class _Standardize(torch.autograd.Function):
    """LayerNorm's first half, over the rows of `[this rank's channels, pairs]` on all the tensor ranks."""

    @staticmethod
    def forward(saved: Saved, x: Tensor, channels: int, eps: float) -> Tensor:
        mean = reduce_from_tensor_model_parallel_region(x.sum(0, dtype=torch.float32)) / channels
        centered = x - mean
        scale = (reduce_from_tensor_model_parallel_region(centered.square().sum(0)) / channels + eps).rsqrt()
        y = centered.mul_(scale).to(x.dtype)
        saved.save_for_backward(y, scale)
        saved.channels = channels
        return y

    @staticmethod
    def backward(saved: Saved, grad: Tensor) -> tuple[Tensor, None, None]:
        y, scale = saved.saved_tensors
        sums = torch.stack([grad.sum(0, dtype=torch.float32), (grad.float() * y).sum(0)])
        mean, along = reduce_from_tensor_model_parallel_region(sums) / saved.channels
        return (grad - mean).addcmul_(y, -along).mul_(scale).to(grad.dtype), None, None


class Triangle(nn.Module):
    """The projections give `[channels, pairs]`, which the product and the last projection read as it lies."""

    def __init__(self, pairs: NetworkSettings, equation: str) -> None:
        super().__init__()
        self.equation = equation
        self.channels = pairs.hidden_size
        self.norm = Norm(pairs)
        self.a = _SplitWeight(pairs, self.channels)
        self.a_gate = _SplitWeight(pairs, self.channels)
        self.b = _SplitWeight(pairs, self.channels)
        self.b_gate = _SplitWeight(pairs, self.channels)
        self.out_scale = split_parameter(torch.ones(self.channels), dim=0)
        self.out_shift = split_parameter(torch.zeros(self.channels), dim=0)
        self.out = _SplitWeight(pairs, self.channels, dim=1, scale=(2 * pairs.num_layers) ** -0.5)
        self.gate = _make_whole(pairs, self.channels, self.channels)

    def forward(self, z: Tensor, context: PairContext) -> Tensor:
        x = self.norm(z)
        by_channel = context.enter(x).T
        a = F.glu(torch.cat([self.a.weight, self.a_gate.weight]) @ by_channel, dim=0)
        b = F.glu(torch.cat([self.b.weight, self.b_gate.weight]) @ by_channel, dim=0)
        sums = _Standardize.apply(context.ragged.product(self.equation, a, b), self.channels, self.norm.eps)
        # The norm's scale and shift are folded into the projection.
        update = F.linear(sums.T, self.out.weight * self.out_scale, self.out.weight @ self.out_shift)
        return torch.addcmul(z, context.leave(update), self.gate(x).sigmoid())


class PairformerLayer(nn.Module):
    """The model's last layer ends with one more update of the residues."""

    def __init__(self, settings: Settings, index: int) -> None:
        super().__init__()
        residues, pairs = describe_tracks(settings)
        self.residues = ResidueUpdate(residues, pairs)
        self.outer = OuterProduct(residues, pairs, settings[PairformerSettings], index)
        self.outgoing = Triangle(pairs, "c(ik),c(jk)->c(ij)")
        self.incoming = Triangle(pairs, "c(ki),c(kj)->c(ij)")
        self.transition = Transition(pairs)
        self.final = ResidueUpdate(residues, pairs) if index == residues.num_layers - 1 else None

    def forward(self, tracks: Tracks, context: PairContext, keep: Tensor | None = None) -> Tracks:
        m, z = tracks
        m = self.residues(m, z, context)
        z = self.outer(m, z, context)
        z = self.outgoing(z, context)
        z = self.incoming(z, context)
        z = self.transition(z, context)
        return Tracks(m if self.final is None else self.final(m, z, context, keep), z)
