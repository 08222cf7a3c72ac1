"""Jobs under the real torchrun."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.jobs import ROOT, curve


def test_a_run_that_is_killed_again_and_again_is_the_unbroken_run():
    command = [sys.executable, ROOT / "tools/fault_drill.py", "--kills", "5", "--layout", "1", "2", "1"]
    assert "bit for bit" in subprocess.check_output(command, text=True)


def test_sigusr1_to_torchrun_makes_the_ranks_save_and_exit(small_msa, tmp_path):
    flags = f"--standalone --nproc_per_node=2 pretrain_msa.py {small_msa} --device cpu --train-iters 100000"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (log := tmp_path / "log").open("w") as file:
        command = ["examples/launch.sh", *flags.split(), "--save", str(tmp_path)]
        torchrun = psutil.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    while "iteration 3/" not in log.read_text():
        assert torchrun.poll() is None, log.read_text()
        time.sleep(0.05)
    workers = torchrun.children()
    torchrun.send_signal(signal.SIGUSR1)
    torchrun.wait(60)
    assert f"stopped at iteration {max(curve(tmp_path))} by SIGUSR1" in log.read_text()
    assert int((tmp_path / "latest_checkpointed_iteration.txt").read_text()) == max(curve(tmp_path))
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
