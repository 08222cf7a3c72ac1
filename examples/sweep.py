"""Three learning rates, tracked and ranked: python examples/sweep.py ALIGNMENTS FOLDER [STEPS]

It logs to Weights & Biases if WANDB_MODE or WANDB_API_KEY is set, and to MLflow if MLFLOW_TRACKING_URI is.
"""

import os
import sys
from pathlib import Path

import megalite
from megalite.cli import main
from megalite.training import Callback, Run, Step


class StopIfDiverged(Callback):
    def on_step(self, run: Run, step: Step) -> None:
        if step.metrics["lm loss"] > 10:
            run.stop()


def sweep(alignments: str, folder: str, steps: str = "300") -> None:
    uses_wandb = "WANDB_MODE" in os.environ or "WANDB_API_KEY" in os.environ
    runs = []
    for rate in (1e-3, 3e-3, 1e-2):
        result = megalite.train(
            "msa",
            config=Path(__file__).with_name("small_msa.yaml"),
            data_path=alignments,
            train_iters=int(steps),
            lr=rate,
            save=Path(folder, f"lr-{rate}"),
            wandb_project="sweep" if uses_wandb else None,
            mlflow_experiment="sweep" if "MLFLOW_TRACKING_URI" in os.environ else None,
            callbacks=[StopIfDiverged()],
        )
        runs.append(str(result.folder))
    main(["report", *runs, "--output", f"{folder}/sweep.html"])


if __name__ == "__main__":
    sweep(*sys.argv[1:])
