"""Scoring every single mutant with ESM-2 8M, beside the usual loops: `python -m benchmarks.scan ALIGNMENT...`.

The loops mask one position a pass, as fair-esm's example and ProteinGym do. fair-esm's model has random weights.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import esm
import torch
from torch import Tensor
from transformers import EsmForMaskedLM

import megalite
from megalite.checkpoint.convert import import_model
from megalite.formats.proteins import AMINO_ACID_LETTERS

MODEL = "facebook/esm2_t6_8M_UR50D"
ROUNDS = 3


@torch.inference_mode()
def scan_by_position(forward: Callable[[Tensor], Tensor], alphabet: esm.Alphabet, sequence: str) -> list[float]:
    tokens = alphabet.get_batch_converter()([("", sequence)])[2]
    scores = []
    for place, old in enumerate(sequence, 1):
        masked = tokens.clone()
        masked[0, place] = alphabet.mask_idx
        logs = forward(masked)[0, place].log_softmax(0).tolist()
        scores += [
            logs[alphabet.get_idx(new)] - logs[alphabet.get_idx(old)] for new in AMINO_ACID_LETTERS if new != old
        ]
    return scores


def list_singles(sequence: str) -> list[str]:
    return [f"{old}{place}{new}" for place, old in enumerate(sequence, 1) for new in AMINO_ACID_LETTERS if new != old]


def compare(scans: dict[str, Callable[[str], list[float]]], sequence: str) -> None:
    """They take turns, so that a machine whose speed drifts treats them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in scans}
    scores = {}
    for _ in range(ROUNDS):
        for name, scan in scans.items():
            started = time.perf_counter()
            scores[name] = torch.tensor(scan(sequence))
            seconds[name].append(time.perf_counter() - started)
    difference = (scores["megalite"] - scores["transformers"]).abs().max()
    print(f"{len(sequence)} residues, {len(scores['megalite']):,} mutants; at most {difference:.1e} from transformers")
    ours = statistics.median(seconds["megalite"])
    for name, times in seconds.items():
        print(f"  {name:14}{statistics.median(times):7.2f} s  {statistics.median(times) / ours:.2f} times")


def main() -> None:
    alphabet = esm.Alphabet.from_architecture("ESM-1b")
    in_transformers = EsmForMaskedLM.from_pretrained(MODEL).eval()
    in_fair_esm = esm.ESM2(num_layers=6, embed_dim=320, attention_heads=20, alphabet=alphabet).eval()
    with tempfile.TemporaryDirectory() as folder:
        import_model(MODEL, Path(folder))
        ours = megalite.load_model(folder, "cpu")
    scans: dict[str, Callable[[str], list[float]]] = {
        "megalite": lambda sequence: ours.score(sequence, list_singles(sequence)),
        "transformers": partial(scan_by_position, lambda tokens: in_transformers(tokens).logits, alphabet),
        "fair-esm": partial(scan_by_position, lambda tokens: in_fair_esm(tokens)["logits"], alphabet),
    }
    for path in sys.argv[1:]:
        compare(scans, megalite.read_alignment(path).query)


if __name__ == "__main__":
    main()
