"""The network, and decoding one token at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megalite.config.args import Config, settings_of
from megalite.config.groups import NetworkSettings
from megalite.config.settings import Settings
from megalite.kernels.aft.biases import Factors
from megalite.kernels.aft.mixing import aft, aft_step, has_fused_kernel
from megalite.kernels.compiler import call_compiled
from megalite.kernels.sequences import Sequences, make_runs
from megalite.messages import UserError
from megalite.model.aft.settings import AFTSettings
from megalite.mpu.shards import mark_partial
from megalite.nn.blocks import Dropout, Head, MixerLayer, Norm, check_length, norm_and_drop
from megalite.nn.context import Context, select
from megalite.nn.costs import Costs, Shape
from megalite.nn.linear import InputProjection, OutputProjection, make_table
from megalite.nn.token_stage import TokenStage

DecodingStates = dict[nn.Module, Tensor]  # by mixer, all that is kept of the earlier tokens


class AFTCosts(Costs):
    @property
    def tensor_parts(self) -> int:
        return self.hidden

    def mixing_products(self, shape: Shape) -> float:
        (length,) = shape
        sources = min(length / 2, self.settings[AFTSettings].count_biased(length))
        return length * self.hidden * (4 * self.hidden + 2 * sources)

    def mixing_activations(self, tokens: int) -> float:
        if self.settings.layout.device == "cpu":  # autograd keeps the steps of the chunked form
            return tokens * (15 * self.hidden + 130)
        return tokens * 7 * self.hidden


@dataclass(frozen=True)
class Decoding:
    position: int
    states: DecodingStates


@dataclass(kw_only=True)
class AFTContext(Context):
    runs: Tensor
    fused: bool
    decoding: Decoding | None = None


class AFTMixer(nn.Module):
    """The channels are split over the tensor ranks, which share the position biases `u v^T`."""

    def __init__(self, network: NetworkSettings, settings: AFTSettings) -> None:
        super().__init__()
        self.q = InputProjection(network, network.hidden_size)
        self.k = InputProjection(network, network.hidden_size)
        self.value = InputProjection(network, network.hidden_size)
        self.out = OutputProjection(network, network.hidden_size)
        self.window = settings.count_biased(network.max_position_embeddings)
        if self.window:
            shape = network.max_position_embeddings, settings.aft_bias_rank
            self.u = mark_partial(nn.Parameter(0.1 * torch.randn(shape)))
            self.v = mark_partial(nn.Parameter(0.1 * torch.randn(shape)))

    @property
    def factors(self) -> Factors | None:
        return (self.u, self.v) if self.window else None

    def forward(self, x: Tensor, context: AFTContext, keep: Tensor | None) -> Tensor:
        x = context.enter(x)
        q = self.q(x)
        k = self.k(x)
        values = self.value(x)
        if context.decoding:
            mixed = self._decode(q[0], k[0], values[0], context.decoding)[None]
        else:
            mixed = aft(q, k, values, self.factors, self.window, context.runs, context.fused)
        return self.out(select(keep, mixed), context)

    def _decode(self, q: Tensor, k: Tensor, value: Tensor, decoding: Decoding) -> Tensor:
        position = decoding.position
        biases = q.new_zeros(0).float()
        if self.window:
            biases = self.v[max(0, position + 1 - self.window) : position + 1].float() @ self.u[position].float()
        y, decoding.states[self] = aft_step(q, k, value, decoding.states.get(self), biases, kept=max(1, self.window))
        return y


class AFTEmbedding(nn.Module):
    """All but the token table, which the head shares."""

    def __init__(self, network: NetworkSettings) -> None:
        super().__init__()
        self.positions = make_table(network, network.max_position_embeddings)
        self.dropout = Dropout(network)

    def forward(self, x: Tensor, inputs: Mapping[str, Tensor], context: AFTContext) -> Tensor:
        sequences = Sequences.of(context.runs, context.device)
        check_length(sequences.longest, self.positions)
        x = x + self.positions(inputs.get("positions", sequences.positions))
        return call_compiled(norm_and_drop, x, None, self.dropout, context.keys)


class AFTStage(TokenStage):
    """Whichever part of the model this rank holds."""

    kind = "aft"
    shape_flags = (*TokenStage.shape_flags, "aft_variant", "aft_window", "aft_bias_rank")
    task_flags = ("seq_length", "dialogue")

    def __init__(
        self, num_tokentypes: int = 0, parallel_output: bool = True, *, config: Config | Settings | None = None
    ) -> None:
        if num_tokentypes:
            raise UserError("the AFT model has no token types: pass num_tokentypes=0.")
        super().__init__(settings_of(config), AFTCosts, parallel_output)
        network = self.settings.network
        if self.first:
            self.build("embedding", lambda: AFTEmbedding(network))
        if self.last:
            self.norm = Norm(network)
            self.head = Head()

    def make_layer(self, index: int) -> nn.Module:
        network = self.settings.network
        return MixerLayer(network, AFTMixer(network, self.settings[AFTSettings]))

    def context(self, shapes: Sequence[tuple[int, ...]], device: torch.device) -> AFTContext:
        runs = make_runs(length for (length,) in shapes)
        keys = self.draw_dropout_keys(shapes, device)
        return AFTContext(shapes, keys, device, runs=runs, fused=has_fused_kernel(device))

    def decode(self, token: int, position: int, states: DecodingStates) -> Tensor:
        """The logits of the next token. `states` starts empty."""
        device = self.tokens.weight.device
        tokens, positions = torch.tensor([[token], [position]], device=device)
        decoding = Decoding(position, states)
        context = AFTContext([(1,)], None, device, runs=make_runs([1]), fused=False, decoding=decoding)
        hidden = self.run({"tokens": tokens, "positions": positions}, None, context, None)
        return self.logits(self.norm(hidden))[0]

    def forward(
        self,
        x: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        """Tokens `[b, s]` on the first stage, else hidden states. The mixing is causal, so the mask is not read.

        Before the last stage, the result is hidden states. The last gives the loss `[b, s]`, or without labels logits.
        """
        ids = {"tokens": x} if position_ids is None else {"tokens": x, "positions": position_ids}
        return self.run_padded(x, ids, [(x.shape[1],)] * len(x), labels).output


class AFTModel(AFTStage):
    ends = (True, True)


class AFTModelFirstStage(AFTStage):
    ends = (True, False)


class AFTModelIntermediateStage(AFTStage):
    ends = (False, False)


class AFTModelLastStage(AFTStage):
    ends = (False, True)
