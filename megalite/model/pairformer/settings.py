"""The Pairformer's own settings, and its preset."""

import math
from dataclasses import dataclass

from megalite.config import flag
from megalite.config.flags import flag_name
from megalite.messages import notice
from megalite.specs import Values

CHOICE = {"architecture": "pairformer"}
LETTERS = "ARNDCEQGHILKMFPSTWYVXBZUO-"  # the published order of the logits
PAIR_EXPANSION = 4  # of the pair track's transition
_PUBLISHED_LAYERS = 22
_PUBLISHED_CONTACT_LAYERS = 16


@dataclass(frozen=True, kw_only=True)
class PairformerSettings:
    """MSA Pairformer"""

    architecture: str = flag("transformer", "the kind of model on alignments", choices=("transformer", "pairformer"))
    pair_size: int = flag(None, "width of the pair track (default: half of --hidden-size)", least=4)
    query_bias: bool = flag(True, "weigh each row by its likeness to the query (the default)", off="--no-query-bias")

    # The published sizes are 128 and 16, for a pair track of 256.

    @property
    def query_size(self) -> int:
        return self.pair_size // 2

    @property
    def outer_size(self) -> int:
        return math.isqrt(self.pair_size)


PRESETS = {
    "pairformer": {
        "num_layers": _PUBLISHED_LAYERS,
        "hidden_size": 464,
        "pair_size": 256,
        "num_attention_heads": 8,
        "max_length": 313,  # these two count a place for [CLS], which the samples have and this model skips
        "max_tokens": 313 * 256,
        "max_aligns": 256,
        "lr": 8e-4,
    }
}
_FIXED = {
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "normalization": "LayerNorm",
    "swiglu": False,
    "qk_layernorm": False,
    "disable_bias_linear": False,
    "untie_embeddings_and_output_weights": False,
    "position_embedding_type": "learned_absolute",
    "relative_position_bias": False,
    "fake_input": False,
}


def count_contact_layers(layers: int) -> int:
    """Those below the pair states that contacts are read from: the same share as in the published model."""
    return max(1, round(layers * _PUBLISHED_CONTACT_LAYERS / _PUBLISHED_LAYERS))


def derive(values: Values) -> Values:
    if values["architecture"] != CHOICE["architecture"]:
        return {}
    return {"pair_size": max(4, values["hidden_size"] // 2)}


def imply(values: Values) -> Values:
    if values["architecture"] != CHOICE["architecture"]:
        return {}
    for name, fixed in _FIXED.items():
        if name in values["given"] and values[name] != fixed:
            notice(f"{flag_name(name)} has no effect on a Pairformer, whose blocks are fixed and have no dropout.")
    return _FIXED
