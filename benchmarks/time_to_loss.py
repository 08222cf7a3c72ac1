"""How much sooner `--modern` reaches a loss than the tuned classic model: `python -m benchmarks.time_to_loss DATA`.

Each length of run has its own whole schedule. The settings were chosen on other seeds than these. Finished runs are
kept in --results, so the cases can be run apart and then drawn together.
"""

import argparse
import io
import json
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

import megalite
from megalite.plots import new_figure
from megalite.training import Callback, Run, Step

SEEDS = (101, 102, 103)
_WSD_SHARE = 0.4
LENGTHS = {"modern": (300, 500), "classic": (500, 800, 1100)}
COMPARED_STEPS = 500  # of --modern


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    paths: dict[str, str]  # below DATA
    settings: dict[str, Any]
    classic: dict[str, Any]  # tuned at 800 steps


_FAMILIES = {"train_data_path": "protein/families/train", "valid_data_path": "protein/families/valid"}
_ALIGNMENTS = {"max_tokens": 2048, "max_length": 64, "msa_shuffle": True, "eval_iters": 56}
_SMALL = {"num_layers": 2, "hidden_size": 64}
CASES = {
    "msa": Case(
        "MSA, 2 layers x 64",
        "msa",
        _FAMILIES,
        _ALIGNMENTS | _SMALL,
        {"lr": 4e-3, "adam_beta1": 0.8, "adam_beta2": 0.95},
    ),
    "msa-larger": Case(
        "MSA, 4 layers x 128",
        "msa",
        _FAMILIES,
        _ALIGNMENTS | {"num_layers": 4, "hidden_size": 128},
        {"lr": 1.6e-3, "adam_beta1": 0.8, "adam_beta2": 0.95},
    ),
    "bert": Case(
        "protein BERT, 2 layers x 64",
        "bert",
        {"data_path": "protein/uniref.parquet"},
        _SMALL | {"split": "90,10", "seq_length": 128, "micro_batch_size": 16},
        {"lr": 3e-3, "adam_beta2": 0.95},
    ),
    "aft": Case(
        "AFT on Shakespeare, 2 layers x 64",
        "aft",
        {"data_path": "text/shakespeare.txt.gz"},
        _SMALL | {"tokenizer_type": "Character", "split": "9,1", "seq_length": 64, "micro_batch_size": 32},
        {"lr": 9e-3, "adam_beta2": 0.95, "lr_decay_style": "WSD"},
    ),
}


class Stopwatch(Callback):
    """The processor time of the steps. They have one thread, so other load on the machine counts for little."""

    def on_start(self, run: Run) -> None:
        self.started = time.process_time()

    def on_step(self, run: Run, step: Step) -> None:
        self.seconds = time.process_time() - self.started


def run_once(case: Case, data: Path, recipe: str, steps: int, seed: int) -> list[float]:
    """The final validation loss, and the seconds."""
    settings = case.settings | {name: data / path for name, path in case.paths.items()}
    settings |= {"modern": True} if recipe == "modern" else case.classic
    if settings.get("lr_decay_style") == "WSD":
        settings["lr_wsd_decay_iters"] = int(_WSD_SHARE * steps)
    stopwatch = Stopwatch()
    with redirect_stdout(io.StringIO()):
        result = megalite.train(
            case.model,
            callbacks=[stopwatch],
            train_iters=steps,
            eval_interval=steps,
            hidden_dropout=0,
            seed=seed,
            **settings,
        )
    return [result.metrics["valid/lm loss"] or np.nan, stopwatch.seconds]


def measure(name: str, data: Path, folder: Path) -> None:
    """The two recipes take turns, so that a machine whose speed drifts treats them alike."""
    case = CASES[name]
    points = sorted((steps, recipe) for recipe, lengths in LENGTHS.items() for steps in lengths)
    for seed, (steps, recipe) in product(SEEDS, points):
        path = folder / f"{name}-{recipe}-{steps}-{seed}.json"
        if not path.exists():
            path.write_text(json.dumps(run_once(case, data, recipe, steps, seed)))


def read_curve(name: str, recipe: str, folder: Path) -> np.ndarray:
    """`[lengths, seeds, 2]`"""
    paths = [[folder / f"{name}-{recipe}-{steps}-{seed}.json" for seed in SEEDS] for steps in LENGTHS[recipe]]
    return np.array([[json.loads(path.read_text()) for path in row] for row in paths])


def describe(name: str, folder: Path) -> str:
    curves = {recipe: read_curve(name, recipe, folder) for recipe in LENGTHS}
    lines = [CASES[name].title]
    for recipe, curve in curves.items():
        for steps, runs in zip(LENGTHS[recipe], curve, strict=True):
            loss, seconds = runs.mean(0)
            each = " ".join(f"{one:.4f}" for one in runs[:, 0])
            lines.append(f"  {recipe:8}{steps:6} steps  loss {loss:.4f} ({each})  {seconds:6.1f} s")

    loss, seconds = curves["modern"][LENGTHS["modern"].index(COMPARED_STEPS)].mean(0)
    losses, times = curves["classic"].mean(1).T
    # Linear in the logarithm of the length, between the two classic runs around that loss.
    steps_needed, seconds_needed = (
        np.exp(np.interp(-loss, -losses, np.log(one))) for one in (LENGTHS["classic"], times)
    )
    bound = "over " if loss < losses.min() else "under " if loss > losses.max() else ""
    lines.append(
        f"  the classic model needs {bound}{steps_needed:.0f} steps for {loss:.4f}: "
        f"{steps_needed / COMPARED_STEPS:.2f} times the steps, and {seconds_needed / seconds:.2f} times the seconds"
    )
    return "\n".join(lines)


def draw(names: list[str], folder: Path) -> Path:
    figure = new_figure(3.7 * len(names), 3.3)
    for name, panel in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for recipe, color, label in (("classic", "gray", "classic, tuned AdamW"), ("modern", "C0", "--modern")):
            curve = read_curve(name, recipe, folder)
            losses, seconds = curve.mean(1).T
            panel.plot(seconds, losses, "o-", color=color, label=label)
            for steps, place in zip(LENGTHS[recipe], zip(seconds, losses, strict=True), strict=True):
                panel.annotate(str(steps), place, (4, 4), textcoords="offset points", fontsize=8, color=color)
        panel.set(title=CASES[name].title, xlabel="seconds of training")
        panel.margins(0.2)
        panel.grid(alpha=0.25)
    figure.axes[0].set_ylabel("final validation loss")
    figure.axes[0].legend(frameon=False)
    figure.savefig(folder / "time_to_loss.png", dpi=100)
    return folder / "time_to_loss.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with protein/ and text/")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--results", type=Path, default=Path("runs/time_to_loss"))
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name in args.cases:
        measure(name, args.data, args.results)
        print(describe(name, args.results), flush=True)
    print(f"wrote {draw(args.cases, args.results)}")


if __name__ == "__main__":
    main()
