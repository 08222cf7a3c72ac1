"""BERT beside transformers', and AFT beside a plain PyTorch AFT and an SDPA decoder of the same size."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Case
from megalite.config import Config
from megalite.data.aft_dataset import Windows
from megalite.data.bert_dataset import BertSamples, build_datasets
from megalite.data.indexed import Corpus
from megalite.data.samples import Order, Samples
from megalite.tokenizer.lists import NullTokenizer


def _corpus(config: Config, lengths: Any, **description: str) -> Corpus:
    size, dice = (config.vocab_size or 30522) - 4, np.random.default_rng(0)
    config.tokenizer = NullTokenizer({"type": "NullTokenizer", "size": size})
    return Corpus.in_memory("random ids", [[dice.integers(size, size=length)] for length in lengths], **description)


def sequences(config: Config, ragged: bool = False) -> Samples:
    """Full ones or, if `ragged`, as long as paragraphs are: log-normal, with a median of 90 tokens."""
    if config.data_path and (train := build_datasets(config, [0, 0, 0])[0]):
        return train
    room = config.seq_length - 2
    lengths = (
        np.random.default_rng(0).lognormal(np.log(90), 0.8, 2048).astype(int).clip(4, room) if ragged else [room] * 256
    )
    return BertSamples(_corpus(config, lengths, content="sequences"), range(len(lengths)), Order(0, True), config)


def windows(config: Config) -> Samples:
    return Windows(_corpus(config, [1 << 20]), range(1), Order(0, True), config)


class Transformers(nn.Module):
    def __init__(self, config: Config) -> None:
        from transformers import BertConfig, BertForMaskedLM

        super().__init__()
        settings: dict[str, Any] = {
            "vocab_size": config.tokenizer.vocab_size,
            "hidden_size": config.hidden_size,
            "num_hidden_layers": config.num_layers,
            "num_attention_heads": config.num_attention_heads,
            "intermediate_size": config.ffn_hidden_size,
            "hidden_dropout_prob": config.hidden_dropout,
            "attention_probs_dropout_prob": config.attention_dropout,
            "attn_implementation": "sdpa",
        }
        self.model = BertForMaskedLM(BertConfig(**settings))

    def forward(self, tokens: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.model(tokens, mask, labels=labels).loss


def _padded_to_the_longest(samples: list[dict[str, Any]]) -> list[np.ndarray]:
    """To a multiple of 8, and with no mask where there is no padding."""
    tokens, labels, mask = (np.stack([one[key] for one in samples]) for key in ("text", "labels", "padding_mask"))
    length = -(-mask.sum(1).max() // 8) * 8
    return [one[:, :length] for one in (tokens, np.where(labels < 0, -100, labels), *[mask] * (not mask.all()))]


class PlainAFT(nn.Module):
    """AFT-local as it is usually written: cumulative sums, and the window as blocks. It is not safe for all keys."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.window = window = config.aft_window
        self.u, self.v = (nn.Parameter(0.1 * torch.randn(config.seq_length, config.aft_bias_rank)) for _ in range(2))
        back = torch.arange(window)[:, None] + window - torch.arange(2 * window)
        self.inside = nn.Buffer((back >= 0) & (back < window))

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        def blocks(x: Tensor) -> Tensor:
            x = x.unflatten(-2, (-1, self.window))
            return torch.cat([F.pad(x, (0, 0, 0, 0, 1, -1)), x], -2)

        extra = (self.u.unflatten(0, (-1, self.window)) @ blocks(self.v).mT).expm1() * self.inside
        shares = (k - k.amax(1, keepdim=True).detach()).float().exp()
        weighted, total = (x.cumsum(1) + (extra @ blocks(x)).flatten(1, 2) for x in (shares * v, shares))
        return q.sigmoid() * weighted / total


class CausalAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(self, *qkv: Tensor) -> Tensor:
        q, k, v = (x.unflatten(-1, (-1, 64)).transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, config: Config, mixer: type[nn.Module]) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.ffn_hidden_size
        self.qkv, self.mixer = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), mixer(config)
        self.out = nn.Sequential(nn.Linear(width, width), nn.Dropout(config.hidden_dropout))
        mlp = nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)
        self.mlp = nn.Sequential(*mlp, nn.Dropout(config.hidden_dropout))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(self.mixer(*self.qkv(x).chunk(3, -1)))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, config: Config, mixer: type[nn.Module]) -> None:
        super().__init__()
        sizes = config.tokenizer.vocab_size, config.seq_length
        self.tokens, self.positions = (nn.Parameter(0.02 * torch.randn(size, config.hidden_size)) for size in sizes)
        blocks = [Block(config, mixer) for _ in range(config.num_layers)]
        self.layers = nn.Sequential(nn.Dropout(config.hidden_dropout), *blocks, nn.LayerNorm(config.hidden_size))

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits = self.layers(F.embedding(tokens, self.tokens) + self.positions) @ self.tokens.T
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _stacked(samples: list[dict[str, Any]]) -> list[np.ndarray]:
    return [np.stack([one[key] for one in samples]) for key in ("tokens", "labels")]


def _transformers(config: Config, _: Samples) -> tuple[nn.Module, Any]:
    return Transformers(config), _padded_to_the_longest


def _decoder(mixer: type[nn.Module], config: Config, _: Samples) -> tuple[nn.Module, Any]:
    return Decoder(config, mixer), _stacked


def _bert(name: str, device: str, flags: str, ragged: bool = False) -> Case:
    flags += " --bert-no-binary-head"
    return Case(
        name, device, "pretrain_bert", flags, partial(sequences, ragged=ragged), {"transformers": _transformers}
    )


def _aft(device: str, layers: int, batch: int, length: int) -> Case:
    flags = f"--num-layers {layers} --hidden-size 256 --vocab-size 256 --micro-batch-size {batch} --seq-length {length}"
    peers = {"SDPA decoder": partial(_decoder, CausalAttention), "plain AFT": partial(_decoder, PlainAFT)}
    name = f"aft-{length}" + "-small" * (device == "cpu")
    return Case(name, device, "pretrain_aft", flags, windows, peers, compiled=(device == "cuda",))


CASES = [
    _bert("bert-small", "cpu", "--num-layers 4 --hidden-size 256 --micro-batch-size 16"),
    *(_aft("cpu", 2, max(1, 4096 // length), length) for length in (256, 1024, 4096, 16384)),
    _bert("bert-large", "cuda", "--preset large --micro-batch-size 32"),
    _bert("bert-base-ragged", "cuda", "--preset base --micro-batch-size 64", ragged=True),
    *(_aft("cuda", 24, 65536 // length, length) for length in (8192, 1024, 256, 16384)),
]
