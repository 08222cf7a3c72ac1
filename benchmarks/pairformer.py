"""MSA Pairformer beside its authors' module, which the tests take as their reference too."""

import builtins
import io
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Case, library_steps, stack
from megalite.config import Settings
from megalite.data.samples import UNSCORED, MegatronSample
from megalite.model.msa.plain import make_random_samples
from megalite.model.pairformer.network import ALPHABET, OWN_IDS
from megalite.model.pairformer.settings import PairformerSettings, count_contact_layers


def make_reference(settings: Settings) -> nn.Module:
    """With its fused triangle kernels, where there is a GPU and `cuequivariance-torch` is installed."""
    if not (torch.cuda.is_available() and find_spec("cuequivariance_torch")):
        vars(builtins)["CUEQUIVARIANCE_AVAILABLE"] = False  # else its import fails
    from MSA_Pairformer.model import MSAPairformer

    network = settings.network
    own = settings[PairformerSettings]
    heads = network.num_attention_heads
    core = {
        "depth": network.num_layers,
        "opm_kwargs": {
            "dim_opm_hidden": own.outer_size,
            "outer_product_flavor": "presoftmax_differential_attention",
            "seq_attn": True,
            "dim_qk": own.query_size,
            "chunk_size": None,
            "return_seq_weights": True,
            "eps": 1e-32,
        },
        "pwa_kwargs": {"heads": heads, "dim_head": own.pair_size // heads, "dropout": 0.0, "dropout_type": "row"},
    }
    with redirect_stdout(io.StringIO()):
        model = MSAPairformer(
            dim_msa=network.hidden_size,
            dim_pairwise=own.pair_size,
            core_module_kwargs=core,
            contact_layer=count_contact_layers(network.num_layers) - 1,
        )
    if not own.query_bias:
        model.turn_off_query_biasing()
    return model


def to_reference_inputs(tokens: Tensor) -> dict[str, Tensor]:
    """From our ids, `[alignments, rows, columns]`, with no `[CLS]` and no padding."""
    count, rows, columns = tokens.shape
    everywhere = partial(torch.ones, dtype=torch.bool, device=tokens.device)
    return {
        "msa": F.one_hot(tokens.new_tensor(OWN_IDS)[tokens], len(ALPHABET)).float(),
        "mask": everywhere(count, columns),
        "msa_mask": everywhere(count, rows),
        "full_mask": everywhere(count, rows, columns),
        "pairwise_mask": everywhere(count, columns, columns),
    }


class Reference(nn.Module):
    """It keeps its states on the device, and computes no contacts."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.model = make_reference(settings)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        spared = ("return_cb_contacts", "return_confind_contacts", "store_msa_repr_cpu", "store_pairwise_repr_cpu")
        logits = self.model(**to_reference_inputs(tokens), query_only=False, **dict.fromkeys(spared, False))["logits"]
        return F.cross_entropy(logits.flatten(0, 2), labels.flatten(), ignore_index=UNSCORED)


def _collate(samples: list[MegatronSample]) -> tuple[np.ndarray, np.ndarray]:
    labels = stack(samples, "labels")[..., 1:]
    return stack(samples, "text")[..., 1:], np.where(labels == UNSCORED, UNSCORED, np.take(OWN_IDS, labels))


def _case(name: str, device: str, flags: str) -> Case:
    peers = {"reference": partial(library_steps, Reference, _collate)}
    return Case(name, device, "pretrain_msa", f"--preset pairformer {flags}", make_random_samples, peers)


CASES = [
    _case(
        "pairformer-small", "cpu", "--num-layers 2 --hidden-size 128 --pair-size 64 --max-length 129 --max-aligns 32"
    ),
    _case("pairformer-wide", "cpu", "--num-layers 2 --max-length 65 --max-aligns 32"),
    _case("pairformer-published", "cuda", "--max-length 129 --max-aligns 128"),
]
