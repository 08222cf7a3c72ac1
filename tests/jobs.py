"""Jobs of real processes. They fork from a server that has imported PyTorch, so eight ranks start in a second."""

import multiprocessing
import os
import pickle
import runpy
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from megalite import mpu, read_history
from megalite.checkpoint.folder import require_checkpoint
from megalite.checkpoint.tensors import TensorReader
from megalite.mpu.grid import Axis

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}  # for shells
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch._dynamo", "sklearn.metrics", "tests.preload", "tests.jobs"])


def _rank_main(folder, environment, function, arguments):
    os.environ.update(environment)
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    (folder / environment["RANK"]).write_bytes(pickle.dumps(function(*arguments)))


class Job:
    """`function(*arguments)` on each of `ranks` processes, in the environment that torchrun would give them."""

    def __init__(self, ranks, function, *arguments, port=None):
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        (self.folder / "log").touch()
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port or self.store.port), "WORLD_SIZE": str(ranks)}
        shared |= {"LOCAL_WORLD_SIZE": str(ranks), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        self.processes = []
        for rank in map(str, range(ranks)):
            environment = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
            arguments_of_rank = self.folder, environment, function, arguments
            self.processes.append(_context.Process(target=_rank_main, args=arguments_of_rank, daemon=True))
            self.processes[-1].start()

    @property
    def output(self):
        return (self.folder / "log").read_text(errors="replace")

    @property
    def statuses(self):
        return [process.exitcode for process in self.processes]

    def wait_for(self, text, seconds=120):
        deadline = time.monotonic() + seconds
        while text not in self.output:
            assert None in self.statuses and time.monotonic() < deadline, f"no {text!r} in:\n{self.output}"
            time.sleep(0.02)
        return self

    def wait(self, seconds=300):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = None in self.statuses
        self.kill()
        assert not hung, f"the job did not end:\n{self.output}"
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()

    def succeeds(self):
        assert not any(self.wait().statuses), self.output
        return self

    def results(self):
        self.succeeds()
        return [pickle.loads((self.folder / str(rank)).read_bytes()) for rank in range(len(self.processes))]

    def fails_with(self, *parts):
        """Every rank ends with a non-zero status, and there is one message, with no traceback."""
        assert all(self.wait().statuses), self.output
        assert self.output.count("error: ") == 1 and "Traceback" not in self.output, self.output
        for part in parts:
            assert str(part) in self.output[self.output.index("error: ") :], self.output
        return self


def run_script(script, flags, patch=None):
    if patch:
        patch()
    sys.argv = [str(ROOT / script), *flags]
    runpy.run_path(sys.argv[0], run_name="__main__")


def start(script, *flags, tensor=1, pipeline=1, data=1, context=1, device="cpu", patch=None):
    """A training script on a layout. Each of `flags` is a path, or words with spaces between them."""
    ranks = tensor * pipeline * data * context
    layout = f"--tensor-model-parallel-size {tensor} --pipeline-model-parallel-size {pipeline} --device {device}"
    layout += f" --context-parallel-size {context}" * (context > 1)
    if device == "cuda" and ranks > torch.cuda.device_count():  # else NCCL
        layout += " --distributed-backend gloo"
    words = [word for flag in (layout, *flags) for word in (flag.split() if isinstance(flag, str) else [str(flag)])]
    return Job(ranks, run_script, script, words, patch)


def train(script, run, *flags, **options):
    """Train into the folder `run`, and give the output."""
    return start(script, "--save", run, *flags, **options).succeeds().output


def _on_grid(tensor, pipeline, device, function, arguments):
    has_gpu_each = device == "cuda" and int(os.environ["WORLD_SIZE"]) <= torch.cuda.device_count()
    if has_gpu_each:
        torch.cuda.set_device(int(os.environ["RANK"]))
    dist.init_process_group("nccl" if has_gpu_each else "gloo")
    mpu.initialize_model_parallel(tensor, pipeline, device=torch.device(device))
    result = function(*arguments)
    dist.barrier()
    return result


def on_ranks(function, *arguments, tensor=1, pipeline=1, data=1, device="cpu"):
    """Each rank's result of `function(*arguments)`, with the grid of ranks set up."""
    return Job(tensor * pipeline * data, _on_grid, tensor, pipeline, device, function, arguments).results()


def curve(run, name="lm loss", split="train"):
    return {line["iteration"]: line[name] for line in read_history(run) if line["split"] == split and name in line}


def timeless(run):
    """A run's metrics, less those that depend on the clock."""
    return [{k: v for k, v in line.items() if k not in ("tokens per second", "MFU")} for line in read_history(run)]


def saved_tensors(run, prefix=""):
    reader = TensorReader(require_checkpoint(Path(run), Axis()).path)
    return {name.removeprefix(prefix): reader.read(name) for name in reader.shapes if name.startswith(prefix)}
