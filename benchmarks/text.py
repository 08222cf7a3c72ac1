"""BERT beside transformers', AFT beside an SDPA decoder of its size, and both beside plain models."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Case, Peer, library_steps, plain_steps, stack
from megalite.config import Settings
from megalite.data.indexed import Corpus
from megalite.data.samples import MegatronSample, Order, Samples
from megalite.data.sources import Share
from megalite.data.tokenizing import choose_tokenizer
from megalite.model.aft.samples import Windows
from megalite.model.aft.settings import AFTSettings
from megalite.model.bert.samples import BertSamples

_ORDER = Order(0, shuffled=True)
_HEAD_SIZE = 64


def _random_documents(settings: Settings, lengths: Iterable[int], content: str) -> Share:
    generator = np.random.default_rng(0)
    size = len(choose_tokenizer(settings).ordinary)
    documents = [[generator.integers(size, size=length)] for length in lengths]
    return Share(Corpus.in_memory("random ids", documents, content=content), range(len(documents)), None)


def sequences(settings: Settings, ragged: bool = False) -> Samples:
    """Full ones or, if `ragged`, as long as paragraphs are: log-normal, with a median of 90 tokens."""
    room = settings.network.seq_length - 2
    lengths = np.full(256, room)
    if ragged:
        lengths = np.random.default_rng(0).lognormal(np.log(90), 0.8, 2048).astype(int).clip(4, room)
    return BertSamples(_random_documents(settings, lengths, "sequences"), _ORDER, settings, choose_tokenizer(settings))


def windows(settings: Settings) -> Samples:
    return Windows(_random_documents(settings, [1 << 20], "text"), _ORDER, settings, choose_tokenizer(settings))


class Transformers(nn.Module):
    def __init__(self, settings: Settings) -> None:
        from transformers import BertConfig, BertForMaskedLM

        super().__init__()
        network = settings.network
        config = BertConfig.from_dict(
            {
                "vocab_size": choose_tokenizer(settings).vocab_size,
                "hidden_size": network.hidden_size,
                "num_hidden_layers": network.num_layers,
                "num_attention_heads": network.num_attention_heads,
                "intermediate_size": network.ffn_hidden_size,
                "hidden_dropout_prob": network.hidden_dropout,
                "attention_probs_dropout_prob": network.attention_dropout,
                "attn_implementation": "sdpa",
            }
        )
        self.model = BertForMaskedLM(config)

    def forward(self, tokens: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.model(tokens, mask, labels=labels).loss


def _pad_to_the_longest(samples: list[MegatronSample]) -> list[np.ndarray]:
    """To a multiple of 8, and with no mask where there is no padding."""
    labels = stack(samples, "labels")
    mask = stack(samples, "padding_mask")
    longest = mask.sum(1).max()
    inputs = [stack(samples, "text"), np.where(labels < 0, -100, labels), *([] if mask.all() else [mask])]
    return [one[:, : longest + -longest % 8] for one in inputs]


class PlainAFT(nn.Module):
    """AFT-local as it is usually written: cumulative sums, and the window as blocks. It is not safe for all keys."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        aft = settings[AFTSettings]
        self.window = aft.aft_window
        self.u = nn.Parameter(0.1 * torch.randn(settings.network.seq_length, aft.aft_bias_rank))
        self.v = nn.Parameter(0.1 * torch.randn(settings.network.seq_length, aft.aft_bias_rank))
        back = torch.arange(self.window)[:, None] + self.window - torch.arange(2 * self.window)
        self.inside = nn.Buffer((back >= 0) & (back < self.window))

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        def blocks(x: Tensor) -> Tensor:
            x = x.unflatten(-2, (-1, self.window))
            return torch.cat([F.pad(x, (0, 0, 0, 0, 1, -1)), x], -2)

        def sum_up(x: Tensor) -> Tensor:
            return x.cumsum(1) + (extra @ blocks(x).to(q.dtype)).flatten(1, 2)

        extra = (self.u.unflatten(0, (-1, self.window)) @ blocks(self.v).mT).expm1() * self.inside
        shares = (k - k.amax(1, keepdim=True).detach()).float().exp()
        return (q.sigmoid() * sum_up(shares * v) / sum_up(shares)).to(q.dtype)


class PlainAttention(nn.Module):
    def __init__(self, settings: Settings, causal: bool) -> None:
        super().__init__()
        network = settings.network
        self.heads = max(1, network.hidden_size // _HEAD_SIZE) if causal else network.num_attention_heads
        self.causal = causal

    def forward(self, *qkv: Tensor) -> Tensor:
        q, k, v = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2)


MakeMixer = Callable[[Settings], nn.Module]


class PlainLayer(nn.Module):
    def __init__(self, settings: Settings, make_mixer: MakeMixer) -> None:
        super().__init__()
        width = settings.network.hidden_size
        inner = settings.network.ffn_hidden_size
        dropout = nn.Dropout(settings.network.hidden_dropout)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mixer = make_mixer(settings)
        self.out = nn.Sequential(nn.Linear(width, width), dropout)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width), dropout
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(self.mixer(*self.qkv(x).chunk(3, -1)))
        return x + self.mlp(x)


class PlainModel(nn.Module):
    def __init__(self, settings: Settings, make_mixer: MakeMixer) -> None:
        super().__init__()
        network = settings.network
        self.tokens = nn.Parameter(0.02 * torch.randn(choose_tokenizer(settings).vocab_size, network.hidden_size))
        self.positions = nn.Parameter(0.02 * torch.randn(network.seq_length, network.hidden_size))
        self.dropout = nn.Dropout(network.hidden_dropout)
        self.layers = nn.Sequential(*(PlainLayer(settings, make_mixer) for _ in range(network.num_layers)))
        self.norm = nn.LayerNorm(network.hidden_size)

    def forward(self, tokens: Tensor, scored: Tensor | None, labels: Tensor) -> Tensor:
        states = self.layers(self.dropout(F.embedding(tokens, self.tokens) + self.positions)).flatten(0, 1)
        logits = self.norm(states if scored is None else states[scored]) @ self.tokens.T
        return F.cross_entropy(logits.float(), labels)


def _plain(make_mixer: MakeMixer) -> Peer:
    return partial(plain_steps, partial(PlainModel, make_mixer=make_mixer))


PLAIN_BERT = _plain(partial(PlainAttention, causal=False))
PLAIN_AFT = _plain(PlainAFT)


def _bert(name: str, device: str, flags: str, ragged: bool = False) -> Case:
    peers: dict[str, Peer] = {"transformers": partial(library_steps, Transformers, _pad_to_the_longest)}
    if not ragged:
        peers["plain"] = PLAIN_BERT
    flags += " --bert-no-binary-head"
    return Case(name, device, "pretrain_bert", flags, partial(sequences, ragged=ragged), peers)


def _aft(device: str, layers: int, batch: int, length: int) -> Case:
    flags = f"--num-layers {layers} --hidden-size 256 --vocab-size 256 --micro-batch-size {batch} --seq-length {length}"
    peers = {"SDPA decoder": _plain(partial(PlainAttention, causal=True)), "plain AFT": PLAIN_AFT}
    name = f"aft-{length}-small" if device == "cpu" else f"aft-{length}"
    return Case(name, device, "pretrain_aft", flags, windows, peers, compiled=(device == "cuda",))


CASES = [
    _bert("bert-small", "cpu", "--num-layers 4 --hidden-size 256 --micro-batch-size 16"),
    *(_aft("cpu", 2, max(1, 4096 // length), length) for length in (256, 1024, 4096, 16384)),
    _bert("bert-large", "cuda", "--preset large --micro-batch-size 32"),
    _bert("bert-base-ragged", "cuda", "--preset base --micro-batch-size 64", ragged=True),
    *(_aft("cuda", 24, 65536 // length, length) for length in (8192, 1024, 256, 16384)),
]
