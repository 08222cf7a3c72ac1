"""A model of your own, from the public API alone: a gated convolutional network that learns to continue sequences.

    torchrun --nproc_per_node=4 examples/own_model.py --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2

It is the same run on any layout, and resumes on any. `Stage` deals out the layers and names their weights; `mpu`'s
layers split the channels; `Dropout` draws masks that no layout changes.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite import get_args, mpu, print_rank_0
from megalite.config import Config
from megalite.model import Context, Dropout, Stage
from megalite.training import pretrain

SYMBOLS = 23


class GatedConvolution(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm, self.dropout = nn.LayerNorm(width), Dropout(config)
        self.gate = mpu.ColumnParallelLinear(width, width, gather_output=False)
        self.value = mpu.ColumnParallelLinear(width, width, gather_output=False)
        self.out = mpu.RowParallelLinear(width, width, input_is_parallel=True)
        # A weight of your own: draw all of it, and keep this rank's channels.
        self.filters = mpu.split_parameter(torch.randn(width, 1, config.kernel_size) / config.kernel_size, dim=0)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """`x` is `[tokens, hidden]`: the micro-batch's sequences end to end."""
        normed, (channels, _, size) = self.norm(x), self.filters.shape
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


def more_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernel-size", type=int, default=4, help="how many tokens a filter reads")


if __name__ == "__main__":
    pretrain(datasets_provider, Network, forward_step, more_flags, {"micro_batch_size": 4, "global_batch_size": 16})
    print_rank_0(f"trained {get_args().iteration} steps")
