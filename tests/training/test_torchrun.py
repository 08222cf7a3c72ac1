"""Jobs under the real torchrun."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.jobs import ENVIRONMENT, ROOT, curve, train


def test_a_run_that_is_killed_again_and_again_is_the_unbroken_run():
    command = [sys.executable, ROOT / "tools/fault_drill.py", "--kills", "5", "--layout", "1", "2", "1"]
    command += ["--modern", "--num-layers", "2"]
    assert "bit for bit" in subprocess.check_output(command, text=True)


def launch(command, log, **environment):
    with log.open("a") as file:
        return psutil.Popen(
            list(map(str, command)), cwd=ROOT, env=os.environ | ENVIRONMENT | environment, stdout=file, stderr=file
        )


def wait_for(text, log, process):
    while text not in log.read_text():
        assert process.poll() is None, log.read_text()
        time.sleep(0.05)


def kill_all(process):
    for one in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            one.kill()
    process.wait()


@pytest.fixture
def small(small_msa):
    """The examples' own flags give way to these."""
    return f"{small_msa} --num-attention-heads 4 --lr 3e-3 --device cpu".split()


def test_the_slurm_script_is_signalled_requeued_and_resumed_and_then_left_alone(small, alignments, tmp_path):
    stand_ins = {"srun": 'exec "$@"', "scontrol": f'[ "$1" = show ] && echo 127.0.0.1 || echo "$@" >> {tmp_path}/asked'}
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n"), (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        slurm = {"PORT": str(free.getsockname()[1]), "PATH": f"{tmp_path}:{ENVIRONMENT['PATH']}", "GPUS": "2"}
    slurm |= {"SLURM_JOB_NUM_NODES": "1", "SLURM_NODEID": "0", "SLURM_JOB_NODELIST": "node1", "SLURM_JOB_ID": "77"}
    run, log = tmp_path / "run", tmp_path / "log"
    command = ["examples/slurm.sh", alignments, run, *small, "--train-iters", 60]
    wait_for("iteration 3/", log, job := launch(command, log, **slurm))
    processes = job.children(recursive=True)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == 0 and (tmp_path / "asked").read_text() == "requeue 77\n"
    assert f"stopped at iteration {(stop := max(curve(run)))} by SIGUSR1" in log.read_text()
    assert len(processes) == 3 and not any(process.is_running() for process in processes)
    assert launch(command, log, **slurm).wait(120) == 0 and f"at iteration {stop}\n" in log.read_text()
    assert list(curve(run)) == list(range(1, 61)) and (tmp_path / "asked").read_text() == "requeue 77\n"


# Two network namespaces, joined by a virtual cable. Each node's shell writes its process id, and waits for the cable.
TWO_NODES = """
node() { echo $BASHPID > $FOLDER/pid$1; until ip link set eth$1 up 2>/dev/null; do sleep 0.05; done
  ip link set lo up; ip address add 10.0.0.$((1 + $1))/24 dev eth$1
  ip address add 10.0.0.$((1 + $1))/32 dev lo  # a node keeps its own address when the cable goes
  RANK_OF_NODE=$1 exec examples/many_nodes.sh "${@:2}"; }
export -f node
hostname 127.0.1.1  # what a stock Ubuntu's name resolves to
unshare --net bash -c 'node 1 "$@"' - "$@" &
until [ -s $FOLDER/pid1 ]; do sleep 0.05; done
ip link add eth0 type veth peer name eth1 netns $(cat $FOLDER/pid1)
node 0 "$@"
"""


def test_two_nodes_give_one_node_s_losses_and_one_goes_on_alone(small, alignments, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net", "--uts"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*isolated, "sh", "-c", "ip link add v0 type veth peer name v1"]).returncode
    ):
        pytest.skip("this system cannot make network namespaces with a veth pair")
    run, log, flags = tmp_path / "run", tmp_path / "log", [*small, "--train-iters", "30", "--save-interval", "5"]
    flags += ["--distributed-timeout-minutes", "0.1"]  # the cable goes with the node, so no connection is closed
    nodes = {"NODES": "2", "GPUS": "2", "FIRST_NODE": "10.0.0.1", "MAX_RESTARTS": "0", "FOLDER": str(tmp_path)}
    job = launch(
        [*isolated, "bash", "-c", TWO_NODES, "-", alignments, run, *flags, "--tensor-model-parallel-size", 2],
        log,
        **nodes,
    )
    try:
        wait_for("iteration 7/", log, job)
        second = psutil.Process(int((tmp_path / "pid1").read_text()))
        for process in [second, *second.children(recursive=True)]:
            process.kill()
        assert job.wait(90) != 0 and "rank 2, 3: no answer" in log.read_text()
    finally:
        if job.poll() is None:
            kill_all(job)
    alone = launch(["examples/one_node.sh", alignments, run, *flags], log, GPUS="2")
    assert alone.wait(120) == 0 and "resumed from" in log.read_text()
    train("pretrain_msa.py", tmp_path / "one", " ".join(flags))
    assert curve(run) == pytest.approx(curve(tmp_path / "one"), abs=1e-4)


OUTLIVES = """
import os, sys, time
def wait_for_the_kill():
    launcher = os.getppid()
    print("waiting", flush=True)
    while os.getppid() == launcher:
        time.sleep(0.02)
if sys.argv[1] == "before":
    wait_for_the_kill()
import pretrain_msa
pretrain_msa.main("--train-iters 1 --eval-iters 0 --hidden-size 16 --device cpu".split())
print("waiting", flush=True)
time.sleep(300)
"""


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_worker_ends_with_a_torchrun_that_is_killed_before_training_or_after_it(when, tmp_path):
    (script := tmp_path / "script.py").write_text(OUTLIVES)
    job = launch(["torchrun", "--standalone", script, when], log := tmp_path / "log")
    wait_for("waiting", log, job)
    (worker,) = job.children()
    job.kill()
    try:
        deadline = time.monotonic() + 60
        while "torchrun was killed" not in log.read_text():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
    finally:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
