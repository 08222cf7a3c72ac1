"""The optimizer's share of a step: `python -m benchmarks.optimizer [training flags]`."""

import sys
from itertools import islice

import torch

from benchmarks.harness import our_steps, settle
from megalite.model.msa.plain import make_random_samples
from megalite.training.timers import get_timers

_CASES = {
    "cpu": [
        "--num-layers 2 --hidden-size 64 --max-tokens 2048 --max-length 64",
        "--num-layers 4 --hidden-size 256 --max-tokens 4096 --max-length 128",
        "--num-layers 2 --hidden-size 768 --num-attention-heads 12 --max-tokens 16384 --max-length 256",
    ],
    "cuda": ["--preset paper --max-length 256", "--preset 1b --max-length 256"],
}
_STEPS = 5


def measure(flags: str) -> tuple[float, float]:
    """The seconds of the optimizer, and of the whole step. `--profile` waits for the device after each part."""
    settings = settle("pretrain_msa", [*flags.split(), "--profile", *sys.argv[1:]])
    steps = our_steps("pretrain_msa", settings, make_random_samples(settings))
    next(steps)
    get_timers().clear()
    list(islice(steps, _STEPS))
    return get_timers()("optimizer").seconds / _STEPS, sum(timer.seconds for timer in get_timers().values()) / _STEPS


def main() -> None:
    for flags in _CASES["cuda" if torch.cuda.is_available() else "cpu"]:
        print(flags)
        for optimizer in ("adam", "muon"):
            own, whole = measure(f"{flags} --optimizer {optimizer}")
            print(f"  {optimizer}: {1000 * own:.1f} of {1000 * whole:.1f} ms, {own / whole:.1%}", flush=True)


if __name__ == "__main__":
    main()
