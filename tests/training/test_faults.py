"""Each fault of docs/faults.md, with real processes and real files."""

import csv
import json
import os
import resource
import shutil
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from megalite import get_args, read_history
from megalite.checkpoint import lock, saver
from megalite.checkpoint.folder import list_checkpoints
from megalite.checkpoint.manifest import find_damage
from megalite.model import MSAStage
from megalite.mpu.grid import Axis
from megalite.mpu.random import current_micro_batch
from megalite.training import failures
from tests.jobs import Job, curve, run_script, start, timeless, train

MSA, ENDLESS = "pretrain_msa.py", "--train-iters 100000"


@pytest.fixture(scope="module")
def flags(small_msa):
    return f"{small_msa} --save-interval 4 --eval-interval 4"


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train(MSA, run, flags, tensor=2)
    return run


def valid_checkpoints(run):
    return [iteration for iteration, path in list_checkpoints(run).items() if not find_damage(path, Axis())]


def at_step(iteration, rank, action):
    """A patch: `action()` runs in that rank's forward pass."""
    encode = MSAStage.encode

    def interrupted(self, *arguments):
        if get_args().iteration == iteration and os.environ["RANK"] == str(rank):
            action()
        return encode(self, *arguments)

    MSAStage.encode = interrupted


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:50])


@pytest.mark.parametrize(
    ("pattern", "harm", "cause"),
    [
        ("shard-00002*", flip_a_byte, "has changed"),
        ("shard-00002*", os.remove, "is missing"),
        ("shard-00001*", cut, "has 50 bytes"),
        ("manifest.json", cut, "is cut short"),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_resumes(unbroken, flags, pattern, harm, cause, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    harm(file := next((run / "iter_0000012").glob(pattern)))
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"iteration": 13, "spl')
    output = train(MSA, run, flags, tensor=2)
    assert output.count(f"{file} {cause}") == 1 and "iter_0000008, at iteration 8" in output
    assert (run / "damaged_iter_0000012/state.json").exists() and timeless(run) == timeless(unbroken)

    with (run / "metrics.csv").open() as table:
        assert [int(row["iteration"]) for row in csv.DictReader(table) if row["split"] == "train"] == [*range(1, 13)]
    events = [event for path in (run / "tensorboard").iterdir() for event in LegacyEventFileLoader(str(path)).Load()]
    assert [e.step for e in events for value in e.summary.value if value.tag == "train/lm loss"] == [*range(1, 13)]


def test_with_no_valid_checkpoint_nothing_is_touched(unbroken, flags, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for manifest in run.glob("*/manifest.json"):
        manifest.unlink()
    start(MSA, flags, "--save", run).fails_with("no valid checkpoint", "iter_0000004/manifest.json is missing")
    assert list(list_checkpoints(run)) == [4, 8, 12] and read_history(run) == read_history(unbroken)


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failing_write_is_named_and_spares_the_earlier_checkpoints(flags, ranks, tmp_path):
    train(MSA, tmp_path, flags, "--exit-interval 4")
    job = start(MSA, flags, "--save", tmp_path, tensor=ranks, patch=partial(at_step, 5, ranks - 1, fill_the_disk))
    job.fails_with(f"cannot write {tmp_path}/iter_0000008", "File too large")
    assert valid_checkpoints(tmp_path) == list(list_checkpoints(tmp_path)) == [4]


def test_an_unwritable_folder_is_found_before_training(flags, tmp_path):
    (tmp_path / "file").touch()
    assert (
        "iteration" not in start(MSA, flags, "--save", tmp_path / "file/run", data=2).fails_with("cannot write").output
    )


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_before_the_second_manifest():
    write = saver.write_file

    def dying(path, text):
        return die() if path.name == "manifest.json" and "iter_0000008" in str(path) else write(path, text)

    saver.write_file = dying


def test_a_kill_in_the_middle_of_a_save_costs_the_last_steps_only(unbroken, flags, tmp_path):
    job = start(MSA, flags, "--save", tmp_path, tensor=2, patch=die_before_the_second_manifest).wait()
    assert all(job.statuses) and list(list_checkpoints(tmp_path)) == [4] and list(tmp_path.glob("*.partial"))
    train(MSA, tmp_path, flags, tensor=2)
    assert timeless(tmp_path) == timeless(unbroken) and not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_to_one_rank_makes_all_save_and_exit(unbroken, flags, number, tmp_path):
    patch = partial(at_step, 5, 1, partial(signal_once, number))
    assert f"stopped at iteration 8 by {number.name}" in train(MSA, tmp_path, flags, tensor=2, patch=patch)
    assert valid_checkpoints(tmp_path) == [4, 8]
    train(MSA, tmp_path, flags, tensor=2)
    assert timeless(tmp_path) == timeless(unbroken)


def signal_once(number, sent=[]):  # noqa: B006
    if not sent:
        sent.append(os.kill(os.getpid(), number))


def test_a_time_limit_makes_all_save_and_exit(flags, tmp_path):
    assert "by --exit-duration-in-mins" in train(MSA, tmp_path, flags, ENDLESS, "--exit-duration-in-mins 0.01", data=2)
    assert valid_checkpoints(tmp_path)[-1] == max(curve(tmp_path))


def divide_by_zero():
    return 1 / 0


def test_a_rank_that_raises_ends_the_job_with_its_cause_shown_once(flags):
    job = start(MSA, flags, tensor=2, pipeline=2, patch=partial(at_step, 2, 3, divide_by_zero)).wait(60)
    assert all(job.statuses) and "rank 3 raised" in job.output
    assert job.output.count("error: ") == job.output.count("Traceback") == job.output.count("ZeroDivisionError") == 1


def test_a_rank_that_dies_ends_the_job(flags):
    start(MSA, flags, data=4, patch=partial(at_step, 2, 2, die)).wait(60).fails_with("rank 2: no answer")


def hang():
    time.sleep(1000)


def test_a_rank_that_hangs_ends_in_a_time_out_that_says_where_each_was(flags):
    job = start(MSA, flags, "--distributed-timeout-minutes 0.05", pipeline=2, patch=partial(at_step, 2, 1, hang))
    job.fails_with("timed out", "rank 0: in wait (link.py", "rank 1: in hang (test_faults.py")


def freeze_rank_1():
    failures.SILENT_POLLS = 4
    at_step(2, 1, partial(os.kill, os.getpid(), signal.SIGSTOP))


def test_a_rank_that_falls_silent_ends_the_job_long_before_the_time_out(flags):
    job = start(MSA, flags, data=2, patch=freeze_rank_1).wait_for("no answer", 60)
    job.processes[1].kill()
    job.fails_with("rank 1 gave no sign of life")


def host_a_store():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    print(f"ready at {store.port}", flush=True)
    hang()


def expect_quick_answers():
    failures.SILENT_POLLS = 8


def test_the_job_ends_when_the_node_with_its_store_falls_silent(flags):
    host = Job(1, host_a_store).wait_for("ready at ")
    try:
        words, port = f"{flags} {ENDLESS} --device cpu".split(), host.output.split()[-1]
        job = Job(2, run_script, MSA, words, expect_quick_answers, port=port).wait_for("iteration 2/")
        os.kill(host.processes[0].pid, signal.SIGSTOP)
        assert all(job.wait(40).statuses) and "lost contact with the job's first node" in job.output
    finally:
        host.kill()


def exhaust_memory():
    torch.empty(2**50)


def test_running_out_of_memory_says_which_flags_help(flags):
    start(MSA, flags, patch=partial(at_step, 1, 0, exhaust_memory)).fails_with("out of memory", "--recompute-activ")


def poison(samples):
    score = MSAStage.score

    def poisoned(self, *arguments):
        losses, hits = score(self, *arguments)
        return losses * (torch.nan if self.training and current_micro_batch().samples[0] in samples else 1), hits

    MSAStage.score = poisoned


def test_a_non_finite_loss_skips_the_step_on_all_ranks_and_names_the_sample(flags, tmp_path):
    output = train(MSA, tmp_path, flags, pipeline=2, data=2, patch=partial(poison, [9]))
    assert output.count("iteration 3 skipped: non-finite loss from sample 9 (family") == 1
    assert curve(tmp_path, "skipped steps") == {3: 1} and len(curve(tmp_path)) == 11
    assert json.loads((tmp_path / "iter_0000012/state.json").read_text())["optimizer"]["steps"] == 11


def test_several_in_a_row_stop_the_run(flags, tmp_path):
    job = start(MSA, flags, "--max-skipped-steps 3 --save", tmp_path, data=2, patch=partial(poison, range(16, 99)))
    job.fails_with("3 steps in a row", "checkpoint of iteration 4 is intact")
    assert valid_checkpoints(tmp_path) == [4]


def test_a_batch_with_nothing_to_score_is_no_nan(flags, tmp_path):
    train(MSA, tmp_path, flags, "--mask-prob 0 --train-iters 2", tensor=2, pipeline=2)
    assert curve(tmp_path) == curve(tmp_path, "grad norm") == {1: 0, 2: 0}


def be_impatient():
    lock.PATIENCE_SECONDS = 0.3


def test_a_second_job_is_refused_but_a_killed_one_blocks_nobody(flags, tmp_path):
    first = start(MSA, flags, ENDLESS, "--save", tmp_path).wait_for("iteration 10/")
    try:
        start(MSA, flags, "--save", tmp_path, data=2, patch=be_impatient).fails_with(
            f"in use by process {first.processes[0].pid}"
        )
    finally:
        first.kill()
    assert "resumed from" in train(MSA, tmp_path, flags)


def test_the_folder_of_a_dead_job_on_another_node_is_taken_over(flags, tmp_path):
    (tmp_path / "run.owner").write_text("process 1 on another-node (job 0)")
    train(MSA, tmp_path, flags)
    assert valid_checkpoints(tmp_path) == [4, 8, 12] and not (tmp_path / "run.owner").exists()


def lose_the_lock():
    with open(f"{get_args().save}/run.owner", "w") as file:
        file.write("the successor's")


def test_a_job_that_was_replaced_writes_no_more(flags, tmp_path):
    start(MSA, flags, "--save", tmp_path, patch=partial(at_step, 2, 0, lose_the_lock)).fails_with("has taken over")
    assert list(curve(tmp_path)) == [1] and not list_checkpoints(tmp_path)
