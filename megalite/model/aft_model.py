"""The Attention Free Transformer (Zhai et al. 2021), as a causal language model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite.config import Config, get_args
from megalite.data.samples import Packed
from megalite.kernels.aft import aft, aft_step
from megalite.messages import UserError
from megalite.model.context import Context
from megalite.model.token_stage import TokenStage
from megalite.model.transformer import Branch, Dropout, Layer, Norm, into_branch, leave, out_of_branch, table
from megalite.mpu.shards import mark_partial


class AFTMixer(nn.Module):
    """The channels are split over the tensor ranks, which share the position biases `u v^T`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.q, self.k, self.value = (into_branch(config, config.hidden_size) for _ in range(3))
        self.out, self.full = out_of_branch(config, config.hidden_size), config.aft_variant == "full"
        windows = {"simple": 0, "local": config.aft_window, "full": config.max_position_embeddings}
        self.window, shape = windows[config.aft_variant], (config.max_position_embeddings, config.aft_bias_rank)
        self.u = mark_partial(nn.Parameter(0.1 * torch.randn(shape))) if self.window else None
        self.v = mark_partial(nn.Parameter(0.1 * torch.randn(shape))) if self.window else None

    def forward(self, x: Tensor, context: Context, keep: Tensor | None) -> Branch:
        parts: list[Any] = [self.q, self.k, self.value]
        weight, bias = torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
        qkv = F.linear(context.enter(x), weight, bias).unflatten(1, (3, -1))
        if context.position is not None:
            return leave(self.out, self._decode(qkv[0], context.position, context.cache)[None], context, None)
        mixed = [aft(part, self.u, self.v, self.window, self.full) for part, _ in context.ragged.pad(qkv)]
        return leave(self.out, context.ragged.unpad(mixed), context, keep)

    def _decode(self, qkv: Tensor, position: int, states: dict[nn.Module, Tensor]) -> Tensor:
        biases = qkv.new_zeros(0).float()
        if self.u is not None and self.v is not None:
            biases = self.v[max(0, position + 1 - self.window) : position + 1].float() @ self.u[position].float()
        y, states[self] = aft_step(qkv, states.get(self, qkv[1:, None][:, :0].float()), biases, max(1, self.window))
        return y


class AFTEmbedding(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.positions, self.dropout = table(config, config.max_position_embeddings), Dropout(config)

    def forward(self, x: Tensor, batch: Packed, context: Context) -> Tensor:
        if (longest := max(context.ragged.lengths)) > (most := self.positions.num_embeddings):
            raise UserError(f"a sequence has {longest} tokens, and the model takes {most}. Shorten it.")
        positions = batch["positions"] if "positions" in batch.tensors else context.ragged.positions
        return self.dropout(x + self.positions(positions), context.keys)


class PlainHead(nn.Identity):
    bias = None


class AFTStage(TokenStage):
    """Whichever part of the model this rank holds."""

    kind = "aft"
    shape_flags = (*TokenStage.shape_flags, "aft_variant", "aft_window", "aft_bias_rank")
    task_flags = ("seq_length", "dialogue")

    def __init__(self, num_tokentypes: int = 0, parallel_output: bool = True, *, config: Config | None = None) -> None:
        if num_tokentypes:
            raise UserError("the AFT model has no token types: pass num_tokentypes=0.")
        config = config or get_args()
        super().__init__(config, parallel_output)
        if self.first:
            self.build("embedding", lambda: AFTEmbedding(config))
        if self.last:
            self.norm, self.head = Norm(config), PlainHead()

    def make_layer(self, index: int) -> nn.Module:
        return Layer(self.config, AFTMixer(self.config))

    def mixing_cost(self, shape: tuple[int, ...]) -> float:
        (length,), config = shape, self.config
        sources = {"simple": 0, "local": min(length / 2, config.aft_window), "full": length / 2}[config.aft_variant]
        return length * (4 * config.hidden_size + 2 * sources)

    def decode(self, token: int, position: int, states: dict[nn.Module, Tensor]) -> Tensor:
        """The logits of the next token. `states` starts empty, and holds all that is kept of the earlier ones."""
        inputs = torch.tensor([[token], [position]], device=self.tokens.weight.device)
        context = Context([(1,)], None, inputs.device, cache=states, position=position)
        batch = Packed({"tokens": inputs[0], "positions": inputs[1]}, [(1,)], {})
        return self.logits(self.norm(self.run(batch, None, context, None)))[0]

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
        inputs = {"tokens": x} | ({} if position_ids is None else {"positions": position_ids}) if self.first else {}
        return self.call(x, Packed(inputs, [(x.shape[1],)] * len(x), {}), labels)[0]


class AFTModel(AFTStage):
    ends = (True, True)


class AFTModelFirstStage(AFTStage):
    ends = (True, False)


class AFTModelIntermediateStage(AFTStage):
    ends = (False, False)


class AFTModelLastStage(AFTStage):
    ends = (False, True)
