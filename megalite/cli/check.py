"""Test this machine or cluster before a run. Start it as you would the run: torchrun ... -m megalite check"""

import os
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import torch

from megalite.check import kernels, machine
from megalite.check.runner import Check, Runner
from megalite.check.runs import Runs, list_compiled_specs
from megalite.config.command_line import parse_command_line
from megalite.config.flags import Parser
from megalite.kernels.device import wants_gpu
from megalite.messages import UserError, count, is_rank_0, print_error, print_rank_0
from megalite.specs import built_in_specs
from megalite.training.job import connect, join_job


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="where the verdicts go too")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto takes the GPUs")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only the checks whose names start so")
    text = "after which a check is taken to hang; one that trains gets four times this for each model (default: 60)"
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help=text)
    text = "a folder that all nodes share, for a checkpoint (default: the current one)"
    parser.add_argument("--scratch", type=Path, default=Path(), metavar="FOLDER", help=text)


def run(args: Namespace) -> None:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    has_gpu_each = wants_gpu(args.device) and torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    place = f"--device {args.device} --distributed-backend {'nccl' if has_gpu_each else 'gloo'}"
    first, *others = _list_checks(Runs(place, ranks, args.scratch.resolve()), args.timeout)
    chosen = [check for check in others if not args.only or check.name.startswith(tuple(args.only))]
    if not chosen:
        raise UserError(f"--only names no check. They are: {', '.join(check.name for check in others)}.")

    runner = Runner(connect(), args.output)
    if runner.run(first):  # without the process groups, no other can start
        for check in chosen:
            runner.run(check)
    failed = [verdict.name for verdict in runner.verdicts if not verdict.ok]
    if not failed:
        print_rank_0(f"all {count(len(runner.verdicts), 'check')} hold")
        return
    if is_rank_0():
        print_error(f"{count(len(failed), 'check')} failed: {', '.join(failed)}.")
    sys.exit(1)


def _list_checks(runs: Runs, seconds: float) -> list[Check]:
    def join_and_compare_versions() -> str:
        join_job(parse_command_line([*runs.place.split(), "--no-compile"]))
        return machine.check_versions()

    long = 4 * seconds
    return [
        Check("versions", join_and_compare_versions, seconds),
        Check("collectives", machine.check_collectives, seconds),
        Check("sends", machine.check_sends, seconds),
        Check("kernel attention", kernels.check_attention, seconds),
        Check("kernel tied rows", kernels.check_tied_row_attention, seconds),
        Check("kernel attention-free", kernels.check_attention_free_mixing, long),
        Check("kernel loss", kernels.check_loss, seconds),
        Check("kernel dropout", kernels.check_dropout, seconds),
        *(Check(f"layouts {spec.kind}", partial(runs.check_layouts, spec), long) for spec in built_in_specs()),
        Check("save and resume", runs.check_resume, long),
        Check("compiled", runs.check_compiled, long * len(list_compiled_specs())),
        Check("speed", runs.check_speed, long),
    ]
