"""Whole training steps beside the peers', on whichever device is here: `python -m benchmarks [CASE...] [FLAGS]`."""

import argparse
import dataclasses
import time
from pathlib import Path

import torch

from benchmarks import host, lora, msa, pairformer, text
from benchmarks.harness import Case, Result, measure
from megalite.plots import new_figure

CASES = {case.name: case for module in (host, msa, text, lora, pairformer) for case in module.CASES}
_HEAD = (
    "| | tokens a second | ratio | a step | MFU | of the matmul rate | peak memory | first step |\n|---|" + "---:|" * 7
)


def run(case: Case, seconds: float, deadline: float) -> dict[str, Result]:
    """On a GPU the contenders run one after another, megalite first, since each may need most of its memory."""
    every = {f"{name}, {'compiled' if compiled else 'eager'}": (name, compiled) for name, compiled in case.contenders}
    results: dict[str, Result] = {}
    for group in [every] if case.device == "cpu" else [{label: every[label]} for label in reversed(every)]:
        if time.monotonic() > deadline:
            print(f"{case.name}: not timed, for lack of --minutes: {'; '.join(group)}")
        else:
            results |= measure(case, group, seconds)
    return {label: results[label] for label in every if label in results}


def table(results: dict[str, Result]) -> str:
    """Every contender is credited with megalite's FLOPs a token, which leave out the work that it skips."""
    first = next(iter(results.values()))
    work = max(result.flops_per_token for result in results.values())
    peak = max(result.peak_flops for result in results.values())
    matmul = max(result.matmul_flops for result in results.values())
    lines = [_HEAD]
    for label, result in results.items():
        rate = result.tokens_per_second
        lines.append(
            f"| {label} | {rate:,.0f} | {rate / first.tokens_per_second:.2f} | {1000 * result.step_seconds:.1f} ms | "
            f"{rate * work / peak:.0%} | "
            f"{rate * work / matmul:.0%} | {result.peak_bytes / 2**30:.2f} GiB | {result.first_step:.1f} s |"
        )
    return "\n".join(lines)


def draw(cases: dict[str, dict[str, Result]], path: Path) -> None:
    figure = new_figure(7, 0.3 + 1.7 * len(cases))
    for (name, results), axes in zip(cases.items(), figure.subplots(len(cases), squeeze=False)[:, 0], strict=True):
        colors = ["C0" if label.startswith("megalite") else "silver" for label in results]
        bars = axes.barh(list(results), [result.tokens_per_second for result in results.values()], color=colors)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=f"{name}: tokens a second", xticks=[], xmargin=0.15, frame_on=False)
        axes.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all for this device)")
    parser.add_argument("--seconds", type=float, default=3 if device == "cuda" else 20, help="to time each for")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no contender after this long")
    parser.add_argument("--chart", type=Path, default=Path("runs/benchmarks.png"), help="where the chart goes")
    args, more = parser.parse_known_args()  # any training flag goes to every contender
    unknown = set(args.cases) - set(CASES)
    if unknown:
        parser.error(f"no case {', '.join(unknown)}; there are {', '.join(CASES)}")
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}, PyTorch {torch.__version__}", flush=True)
    done = {}
    deadline = time.monotonic() + 60 * args.minutes
    for name in args.cases or [name for name, case in CASES.items() if case.device == device]:
        CASES[name] = dataclasses.replace(CASES[name], flags=" ".join([CASES[name].flags, *more]))
        results = run(CASES[name], args.seconds, deadline)
        if results:
            done[name] = results
            print(f"\n{name}: {CASES[name].flags}\n\n{table(results)}", flush=True)
    if done:
        draw(done, args.chart)
        print(f"\nwrote {args.chart}")


if __name__ == "__main__":
    main()
