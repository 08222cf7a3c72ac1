"""Kill a run again and again at random moments, and check that it comes out as the unbroken run, bit for bit.

    python tools/fault_drill.py --kills 50 [training flags]

Each kill is a SIGKILL: to one rank (torchrun restarts the job), to torchrun alone, or to every process. It comes
during start-up, during training or in the middle of a save.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from megalite import read_history

# torchrun, with workers that fork from a server which has done the imports: a start then takes seconds, even with 8
# ranks on 2 cores. They must not fork from torchrun itself, whose threads may hold a lock at that moment.
TORCHRUN = (
    "import multiprocessing, torch.distributed.run as run; "
    "multiprocessing.set_forkserver_preload(['torch.distributed.run', 'pretrain_msa']); "
    "run.main()"
)
FLAGS = (
    "--hidden-size 32 --max-tokens 256 --msa-shuffle --global-batch-size 4 --use-distributed-optimizer "
    "--lr-decay-style constant --lr-warmup-iters 10 --log-interval 1 --save-interval 3 --keep-checkpoints 2 "
    "--eval-interval 7 --eval-iters 1 --device cpu"
)
ENDLESS = 10**6
PATIENCE_SECONDS = 300


class Job:
    def __init__(self, run: Path, iterations: int, ranks: int, flags: list[str]) -> None:
        script = Path(__file__).parent.parent / "pretrain_msa.py"
        launch = (
            f"--standalone --nproc_per_node={ranks} --max-restarts=1000 --start-method=forkserver --run-path".split()
        )
        command = [sys.executable, "-c", TORCHRUN, *launch, script, *flags, "--save", run, "--train-iters", iterations]
        self.run = run
        self.ranks = ranks
        self.log = run.with_suffix(".log")
        with self.log.open("ab") as log:
            self.torchrun = psutil.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT)
        self.seen = {self.torchrun}

    def workers(self) -> list[psutil.Process]:
        found = [child for child in self.torchrun.children(recursive=True) if is_alive(child)]
        self.seen.update(found)
        launcher = self.torchrun.children()
        return [process for process in found if process not in launcher]

    def steps_logged(self) -> int:
        return self.log.read_bytes().count(b"\niteration ")

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.torchrun.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the job ended or hung by itself:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.01)

    def kill(self, workers_too: bool = True) -> None:
        launcher = [self.torchrun]
        with suppress(psutil.NoSuchProcess):
            launcher += self.torchrun.children()
            for process in launcher:
                process.suspend()  # so that it starts no worker that we would miss
            self.workers()
        for process in self.seen if workers_too else launcher:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def wait_for_the_end(self) -> int:
        """torchrun's status, once every process of the job is gone."""
        status = self.torchrun.wait(PATIENCE_SECONDS)
        deadline = time.monotonic() + 30
        while any(map(is_alive, self.seen)):
            if time.monotonic() > deadline:
                sys.exit(f"processes were left behind: {[one.pid for one in self.seen if is_alive(one)]}")
            time.sleep(0.05)
        return status


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def strike(job: Job, moment: str, victim: str, generator: random.Random) -> None:
    job.wait_until(lambda: len(job.workers()) == job.ranks)
    if moment == "start-up":
        time.sleep(generator.uniform(0.3, 1.5))
    else:
        steps = job.steps_logged() + generator.randint(1, 8)
        job.wait_until(lambda: job.steps_logged() >= steps)
        if moment == "a save":
            job.wait_until(lambda: any(job.run.glob("iter_*.partial")))
        time.sleep(generator.uniform(0, 0.03 if moment == "a save" else 0.3))
    workers = job.workers()
    if victim == "one rank":
        generator.choice(workers).kill()
        job.wait_until(lambda: not any(map(is_alive, workers)))
    else:
        job.kill(workers_too=victim == "the whole job")
        job.wait_for_the_end()


def finish(run: Path, iterations: int, ranks: int, flags: list[str]) -> list[dict[str, object]]:
    job = Job(run, iterations, ranks, flags)
    try:
        job.wait_until(job.workers)
        if job.wait_for_the_end():
            sys.exit(f"the job failed:\n{job.log.read_text()[-3000:]}")
    finally:
        job.kill()
    return [{k: v for k, v in line.items() if k not in ("tokens per second", "MFU")} for line in read_history(run)]


def drill(folder: Path, kills: int, ranks: int, flags: list[str], generator: random.Random) -> str:
    run = folder / "killed"
    done = Counter[str]()
    cut_saves = 0
    job = Job(run, ENDLESS, ranks, flags)
    try:
        for number in range(kills):
            moment = generator.choices(["start-up", "training", "a save"], [1, 3, 3])[0] if number else "a save"
            victim = ("one rank", "the whole job", "one rank", "the whole job", "torchrun")[number % 5]
            job = job if is_alive(job.torchrun) else Job(run, ENDLESS, ranks, flags)
            strike(job, moment, victim, generator)
            cut_saves += any(run.glob("iter_*.partial"))
            done.update([victim])
            print(f"kill {number + 1}: {victim}, during {moment}", flush=True)
    finally:
        job.kill()
    job.wait_for_the_end()
    iterations = max(line["iteration"] for line in read_history(run)) + 5
    killed, unbroken = (finish(path, iterations, ranks, flags) for path in (run, folder / "unbroken"))
    if killed != unbroken:
        first = next(pair for pair in zip([*killed, None], [*unbroken, None], strict=False) if pair[0] != pair[1])
        sys.exit(f"the runs differ, first in\n  killed:   {first[0]}\n  unbroken: {first[1]}")
    return (
        f"{kills} kills ({', '.join(f'{count} of {victim}' for victim, count in done.items())}; {cut_saves} left a "
        f"half-written checkpoint). All {len(killed)} lines of metrics over {iterations} steps are the unbroken run's, "
        "bit for bit, and no process is left."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--layout", type=int, nargs=3, default=[2, 2, 2], metavar=("TENSOR", "PIPELINE", "DATA"))
    parser.add_argument("--drill-seed", type=int, default=0)
    args, more = parser.parse_known_args()
    tensor, pipeline, data = args.layout
    flags = f"{FLAGS} --tensor-model-parallel-size {tensor} --pipeline-model-parallel-size {pipeline}".split() + more
    with tempfile.TemporaryDirectory() as folder:
        print(drill(Path(folder), args.kills, tensor * pipeline * data, flags, random.Random(args.drill_seed)))


if __name__ == "__main__":
    main()
