"""`megalite check` passes on a sound machine, and names what is broken on purpose."""

import json
import os
import time

import pytest
import torch.distributed as dist

from megalite.check import runner
from megalite.cli import main
from megalite.kernels import tied_rows
from megalite.optim import buckets
from megalite.specs import find_spec
from tests.jobs import Job


def run_check(words, patch):
    runner._GRACE_SECONDS = 1
    find_spec("msa").yardstick.flags["cpu"] += " --num-layers 1 --max-tokens 512"
    if patch:
        patch()
    main(["check", "--device", "cpu", *words])


def check(folder, *words, ranks=2, patch=None):
    words = [*words, "--output", str(folder / "check.json"), "--scratch", str(folder)]
    job = Job(ranks, run_check, words, patch).wait()
    verdicts = json.loads((folder / "check.json").read_text())["checks"]
    return job, {one["name"]: one["detail"] for one in verdicts if not one["ok"]}, len(verdicts)


def test_it_passes_here_and_leaves_only_its_report(tmp_path):
    job, failed, checks = check(tmp_path, "--only", "collectives", "sends", "kernel", "layouts aft", "save", "speed")
    assert (job.statuses, failed, checks) == ([0, 0], {}, 11), job.output
    assert "times the plain model's" in job.output and os.listdir(tmp_path) == ["check.json"]


def break_the_all_reduce():
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda tensor, op, group: all_reduce(tensor, dist.ReduceOp.MAX, group)


def break_a_kernel():
    tied_rows._Mix.backward = lambda saved, grad: (None, grad, None)


def break_the_gradient_sum():
    buckets.Bucket.start_reduction = lambda self: None


def hang_in_a_send():
    if os.environ["RANK"] == "1":
        dist.send = lambda *_: time.sleep(1000)


def raise_on_one_rank():
    if os.environ["RANK"] == "1":
        dist.all_to_all_single = None


@pytest.mark.parametrize(
    ("patch", "name", "cause"),
    [
        (break_the_all_reduce, "collectives", "all-reduce gives wrong numbers"),
        (break_a_kernel, "kernel tied rows", "rank 0"),
        (break_the_gradient_sum, "layouts aft", "are off by"),
        (hang_in_a_send, "sends", "no end in 3 s"),
        (raise_on_one_rank, "collectives", "rank 1: TypeError"),
    ],
)
def test_a_fault_fails_its_check_by_name(patch, name, cause, tmp_path):
    job, failed, _ = check(tmp_path, "--only", name, "--timeout", "3" if name == "sends" else "60", patch=patch)
    assert all(job.statuses) and list(failed) == [name] and cause in failed[name], job.output
    assert name in job.output[job.output.index("error: ") :]
