"""The MSA Transformer beside fair-esm's, and beside the plain model."""

from argparse import Namespace
from functools import partial

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Case, library_steps, plain_steps, stack
from megalite.config import Settings
from megalite.data.samples import MegatronSample
from megalite.formats.proteins import MASK
from megalite.model.msa.plain import PlainMSA, make_random_samples
from megalite.model.msa.settings import MSASettings

_THEIR_MASK = 32


class FairEsm(nn.Module):
    def __init__(self, settings: Settings) -> None:
        import esm

        super().__init__()
        network = settings.network
        args = Namespace(
            layers=network.num_layers,
            embed_dim=network.hidden_size,
            ffn_embed_dim=network.ffn_hidden_size,
            attention_heads=network.num_attention_heads,
            max_positions=network.max_position_embeddings,
            max_tokens=settings[MSASettings].max_tokens,
            embed_positions_msa=True,
            dropout=network.hidden_dropout,
            attention_dropout=network.attention_dropout,
            activation_dropout=0.0,
        )
        self.model = esm.MSATransformer(args, esm.Alphabet.from_architecture("MSA Transformer"))
        for layer in self.model.layers:  # it would use `dropout` on the attention probabilities too
            for block in (layer.row_self_attention, layer.column_self_attention):
                block.layer.dropout_module.p = network.attention_dropout

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(tokens)["logits"].flatten(0, 2), labels.flatten(), ignore_index=-1)


def _collate(samples: list[MegatronSample]) -> tuple[np.ndarray, np.ndarray]:
    tokens = stack(samples, "text")
    return np.where(tokens == MASK, _THEIR_MASK, tokens), stack(samples, "labels")  # our [MASK] is their padding


def _case(name: str, device: str, flags: str, ragged: bool = False) -> Case:
    peers = {"fair-esm": partial(library_steps, FairEsm, _collate), "plain": partial(plain_steps, PlainMSA)}
    return Case(name, device, "pretrain_msa", flags, partial(make_random_samples, ragged=ragged), peers)


_SMALL = "--num-layers 4 --hidden-size 256 --max-tokens 4096 --max-length 128"
CASES = [
    _case("msa-small", "cpu", f"{_SMALL} --hidden-dropout 0"),
    _case("msa-small-dropout", "cpu", _SMALL),
    _case("msa-paper", "cuda", "--preset paper --max-length 256 --hidden-dropout 0"),
    _case("msa-paper-ragged", "cuda", "--preset paper --max-length 512", ragged=True),
    _case("msa-1b", "cuda", "--preset 1b --max-length 256 --hidden-dropout 0"),
]
