"""The MSA Transformer beside fair-esm's."""

from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Case
from megalite.config import Config
from megalite.data.alignments import to_item
from megalite.data.indexed import Corpus
from megalite.data.msa_dataset import MSASamples
from megalite.data.samples import Order, Samples


def alignments(config: Config, ragged: bool = False) -> Samples:
    """Each fills `--max-tokens`: at `--max-length` or, if `ragged`, at a width of its own."""
    random = np.random.default_rng(0)
    widths = random.integers(config.max_length // 4, config.max_length, 64) if ragged else [config.max_length - 1] * 8
    items = [[to_item(random.integers(5, 31, (config.max_tokens // width, width), np.uint8))] for width in widths]
    return MSASamples(Corpus.in_memory("random alignments", items), range(len(items)), Order(0, True), config)


class FairEsm(nn.Module):
    def __init__(self, config: Config) -> None:
        import esm

        super().__init__()
        settings = Namespace(
            layers=config.num_layers,
            embed_dim=config.hidden_size,
            ffn_embed_dim=config.ffn_hidden_size,
            attention_heads=config.num_attention_heads,
            max_positions=config.max_position_embeddings,
            max_tokens=config.max_tokens,
            embed_positions_msa=True,
            dropout=config.hidden_dropout,
            attention_dropout=config.attention_dropout,
            activation_dropout=0.0,
        )
        self.model = esm.MSATransformer(settings, esm.Alphabet.from_architecture("MSA Transformer"))
        for layer in self.model.layers:  # it would use `dropout` on the attention probabilities too
            for block in (layer.row_self_attention, layer.column_self_attention):
                block.layer.dropout_module.p = config.attention_dropout

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(tokens)["logits"].flatten(0, 2), labels.flatten(), ignore_index=-1)


def _collate(samples: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    tokens, labels = (np.stack([sample[key] for sample in samples]) for key in ("text", "labels"))
    return np.where(tokens == 1, 32, tokens), labels  # our [MASK] is their padding


def fair_esm(config: Config, _: Samples) -> tuple[nn.Module, Any]:
    return FairEsm(config), _collate


def _case(name: str, device: str, flags: str, ragged: bool = False) -> Case:
    return Case(name, device, "pretrain_msa", flags, partial(alignments, ragged=ragged), {"fair-esm": fair_esm})


_SMALL = "--num-layers 4 --hidden-size 256 --max-tokens 4096 --max-length 128"
CASES = [
    _case("msa-small", "cpu", f"{_SMALL} --hidden-dropout 0"),
    _case("msa-small-dropout", "cpu", _SMALL),
    _case("msa-paper", "cuda", "--preset paper --max-length 256 --hidden-dropout 0"),
    _case("msa-paper-ragged", "cuda", "--preset paper --max-length 512", ragged=True),
    _case("msa-1b", "cuda", "--preset 1b --max-length 256 --hidden-dropout 0"),
]
