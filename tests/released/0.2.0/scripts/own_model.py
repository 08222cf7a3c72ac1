"""A model of your own, from the public API alone: a gated convolutional network that learns to continue sequences.

    torchrun --nproc_per_node=4 examples/own_model.py --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2

It is the same run on any layout, and resumes on any. `Stage` deals out the layers and names their weights; `mpu`'s
layers split the channels; `Dropout` draws masks that no layout changes. The `ModelSpec` at the end
gives it `load_model` and `megalite plan --spec examples/own_model.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite import ModelSpec, get_args, mpu, print_rank_0, register_model
from megalite.config import Config, flag
from megalite.inference import Predictor
from megalite.model import Context, Costs, Dropout, Stage
from megalite.training import pretrain

SYMBOLS = 23


@dataclass(frozen=True, kw_only=True)
class ConvolutionSettings:
    """gated convolution"""

    kernel_size: int = flag(4, "how many tokens a filter reads", least=1)


class GatedConvolution(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(config)
        self.gate = mpu.ColumnParallelLinear(width, width, gather_output=False)
        self.value = mpu.ColumnParallelLinear(width, width, gather_output=False)
        self.out = mpu.RowParallelLinear(width, width, input_is_parallel=True)
        # A weight of your own: draw all of it, and keep this rank's channels.
        self.filters = mpu.split_parameter(torch.randn(width, 1, config.kernel_size) / config.kernel_size, dim=0)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x` is `[tokens, hidden]`: the micro-batch's sequences end to end."""
        normed = self.norm(x)
        channels, _, size = self.filters.shape
        values = torch.stack(context.split(self.value(normed)[0])).mT
        mixed = F.conv1d(F.pad(values, (size - 1, 0)), self.filters, groups=channels).mT.flatten(0, 1)
        return x + self.dropout(self.out(mixed * F.silu(self.gate(normed)[0]))[0], context.keys)


class Network(Stage):
    kind = "gated-convolution"
    shape_flags = ("num_layers", "hidden_size", "kernel_size")  # a checkpoint records these, and checks them

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        width = self.config.hidden_size
        if self.first or self.last:  # one name on both ends ties the two
            self.tokens = self.build("tokens", lambda: mpu.VocabParallelEmbedding(SYMBOLS, width))
        if self.last:
            self.norm = nn.LayerNorm(width)

    def make_layer(self, index: int) -> nn.Module:
        return GatedConvolution(self.config)

    def forward(self, tokens: Tensor, hidden: Tensor | None) -> Tensor:
        """Hidden states or, on the last stage, this rank's share of the logits."""
        context = self.context([(tokens.shape[1],)] * len(tokens), tokens.device)
        hidden = self.run_layers(self.tokens(tokens.flatten()) if hidden is None else hidden, context)
        if not self.last:
            return hidden
        return F.linear(mpu.copy_to_tensor_model_parallel_region(self.norm(hidden)), self.tokens.weight)


def datasets_provider(num_samples: list[int]) -> tuple[Any, Any, Any]:
    """Random motifs of three symbols, repeated. Anything with `len` and indexing is a dataset."""
    rows = [{"text": motif.repeat(11)} for motif in torch.randint(SYMBOLS, (1100, 3))]
    return rows[:1000], rows[1000:], None


def forward_step(data_iterator: Iterator[Any] | None, model: Network, input_tensor: Tensor | None) -> Any:
    text = mpu.broadcast_data(["text"], None if data_iterator is None else next(data_iterator), torch.int64)["text"]
    output = model(text[:, :-1], input_tensor)
    if not mpu.is_pipeline_last_stage():
        return output
    loss = mpu.vocab_parallel_cross_entropy(output, text[:, 1:].flatten()).mean()
    return loss, {"lm loss": loss}


class ConvolutionCosts(Costs):
    """For `megalite plan`. What is left out here is as in a Transformer."""

    blocks = 1
    mlp_width = 0
    vocab_size = SYMBOLS

    @property
    def tensor_parts(self) -> int:
        return self.hidden

    def mixing_products(self, shape: tuple[int, ...]) -> float:
        return shape[0] * self.hidden * (3 * self.hidden + self.settings[ConvolutionSettings].kernel_size)


class Continuer(Predictor[Network]):
    """What `load_model` gives."""

    def next_symbol(self, symbols: list[int]) -> int:
        return int(self.module(torch.tensor([symbols], device=self.device), None)[-1].argmax())


SPEC = ModelSpec(
    stage=Network, costs=ConvolutionCosts, predictor=Continuer, script=__file__, settings=(ConvolutionSettings,)
)
register_model(SPEC)

if __name__ == "__main__":
    defaults = {"model_type": SPEC.kind, "micro_batch_size": 4, "global_batch_size": 16}
    pretrain(datasets_provider, Network, forward_step, args_defaults=defaults)
    print_rank_0(f"trained {get_args().iteration} steps")
