"""The MSA Transformer in ordinary PyTorch, for one alignment: the speed that ours is held against."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite.config import Settings
from megalite.config.groups import NetworkSettings
from megalite.data.alignments import to_item
from megalite.data.indexed import Corpus
from megalite.data.samples import Order
from megalite.data.sources import Share
from megalite.formats.proteins import AMINO_ACIDS, TOKENS
from megalite.model.msa.samples import MSASamples
from megalite.model.msa.settings import MSASettings


def make_random_samples(settings: Settings, ragged: bool = False) -> MSASamples:
    """Each fills `--max-tokens`: at `--max-length` or, if `ragged`, at a width of its own."""
    msa = settings[MSASettings]
    generator = np.random.default_rng(0)
    widths = generator.integers(msa.max_length // 4, msa.max_length, 64) if ragged else [msa.max_length - 1] * 8
    residues = np.array(AMINO_ACIDS, np.uint8)
    items = [[to_item(generator.choice(residues, (msa.max_tokens // width, width)))] for width in widths]
    share = Share(Corpus.in_memory("random alignments", items), range(len(items)), None)
    return MSASamples(share, Order(0, shuffled=True), settings)


class _Block(nn.Module):
    """A residual branch: a norm, a projection, `mix`, a projection back, and dropout."""

    def __init__(self, network: NetworkSettings, width_before: int, width_after: int) -> None:
        super().__init__()
        self.heads = network.num_attention_heads
        self.norm = nn.LayerNorm(network.hidden_size)
        self.before = nn.Linear(network.hidden_size, width_before)
        self.after = nn.Linear(width_after, network.hidden_size)
        self.dropout = nn.Dropout(network.hidden_dropout)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is `[columns, rows, hidden]`."""
        return x + self.dropout(self.after(self.mix(self.before(self.norm(x)))))

    def mix(self, x: Tensor) -> Tensor:
        return F.gelu(x)


class _RowBlock(_Block):
    def mix(self, x: Tensor) -> Tensor:
        by_head = x.unflatten(2, (3, self.heads, -1)).permute(2, 3, 0, 1, 4)
        q, k, v = by_head.flatten(3).unbind()  # `[heads, columns, rows * head size]`
        maps = torch.softmax(torch.bmm(q, k.mT).float() / q.shape[-1] ** 0.5, -1).to(x.dtype)
        return torch.bmm(maps, v).unflatten(2, (x.shape[1], -1)).permute(1, 2, 0, 3).flatten(2)


class _ColumnBlock(_Block):
    def mix(self, x: Tensor) -> Tensor:
        q, k, v = x.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class PlainLayer(nn.Module):
    def __init__(self, network: NetworkSettings) -> None:
        super().__init__()
        hidden = network.hidden_size
        self.rows = _RowBlock(network, 3 * hidden, hidden)
        self.columns = _ColumnBlock(network, 3 * hidden, hidden)
        self.mlp = _Block(network, network.ffn_hidden_size, network.ffn_hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.columns(self.rows(x)))


class PlainMSA(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        network = settings.network
        hidden = network.hidden_size
        self.tokens = nn.Embedding(len(TOKENS), hidden)
        self.positions = nn.Parameter(torch.randn(network.max_position_embeddings, 1, hidden))
        self.layers = nn.Sequential(*(PlainLayer(network) for _ in range(network.num_layers)))
        self.norm = nn.LayerNorm(hidden)
        self.head = nn.Sequential(nn.Linear(hidden, hidden), nn.GELU(), nn.LayerNorm(hidden))
        self.logits = nn.Linear(hidden, len(TOKENS))

    def forward(self, tokens: Tensor, scored: Tensor, labels: Tensor) -> Tensor:
        """`tokens` is `[1, rows, columns]`, and `scored` counts them row by row."""
        columns = tokens.shape[2]
        states = self.layers(self.tokens(tokens[0].T) + self.positions[:columns])
        logits = self.logits(self.head(self.norm(states[scored % columns, scored // columns])))
        return F.cross_entropy(logits.float(), labels)
