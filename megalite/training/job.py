"""Joining the job: finding the other ranks, and choosing the device, the precision and the threads."""

import atexit
import functools
import os
import shlex
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megalite import mpu
from megalite.config import Settings
from megalite.config.groups import PRECISIONS, LayoutSettings
from megalite.kernels.apex import import_apex
from megalite.kernels.compiler import use_compiler
from megalite.kernels.device import choose_precision, prepare_device, wants_gpu
from megalite.messages import UserError, count
from megalite.mpu.interfaces import point_gloo_at_the_network
from megalite.training.failures import follow_launcher

_JOIN_MINUTES = 10
_TIMEOUT_MARGIN = timedelta(seconds=30)  # so that our watchdog, which says where each rank is, speaks first
_GPU_WORKERS = 2


@functools.cache
def connect() -> dist.Store:
    """The job's key-value store, with a prefix that no earlier attempt of the job has used."""
    follow_launcher()
    if dist.is_initialized():
        return dist.PrefixStore("megalite", dist.distributed_c10d._get_default_store())
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return dist.HashStore()
    store, rank, world_size = next(dist.rendezvous("env://"))
    # torchrun keeps its store across restarts, and the nodes may disagree on how many there were. So each rank
    # draws a ticket, and rank 0 writes this attempt's number on every ticket until all have joined.
    attempt = _answer_tickets(store, world_size) if rank == 0 else _draw_ticket(store)
    return dist.PrefixStore(f"megalite/{attempt}", store)


def _draw_ticket(store: dist.Store) -> int:
    ticket = store.add("megalite/tickets", 1)
    attempt = int(store.get(f"megalite/ticket/{ticket}"))
    store.add(f"megalite/{attempt}/joined", 1)
    return attempt


def _answer_tickets(store: dist.Store, world_size: int) -> int:
    deadline = time.monotonic() + 60 * _JOIN_MINUTES
    attempt = store.add("megalite/attempts", 1)
    answered = 0
    while True:
        absent = world_size - 1 - store.add(f"megalite/{attempt}/joined", 0)
        if not absent:
            return attempt
        if time.monotonic() > deadline:
            sys.exit(f"error: {absent} of {world_size} ranks did not start in {_JOIN_MINUTES} minutes. Check them.")
        while answered < store.add("megalite/tickets", 0):
            answered += 1
            store.set(f"megalite/ticket/{answered}", str(attempt))
        time.sleep(0.02)


def join_job(settings: Settings) -> Settings:
    """Set up the device and the grid of ranks. The result has the settings whose defaults depend on them."""
    device = _choose_device(settings)
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        share_cores()
    prepare_device(device)
    _check_node(settings, on_gpu)

    speed = settings.speed
    precision = choose_precision(speed.precision, device)
    settings = settings.replace(
        device=device.type,
        distributed_backend=settings.layout.distributed_backend or ("nccl" if on_gpu else "gloo"),
        num_workers=(_GPU_WORKERS if on_gpu else 0) if speed.num_workers is None else speed.num_workers,
        compile=use_compiler(on_gpu if speed.compile is None else speed.compile, device),
        **{name: name == precision for name in PRECISIONS},
    )
    _make_grid(settings.layout, device)
    return settings


def _make_grid(layout: LayoutSettings, device: torch.device) -> None:
    point_gloo_at_the_network()
    timeout = timedelta(minutes=layout.distributed_timeout_minutes) + _TIMEOUT_MARGIN
    if not dist.is_initialized():
        rank = int(os.environ.get("RANK", 0))
        store = dist.PrefixStore("groups", connect())
        dist.init_process_group(layout.distributed_backend, None, timeout, layout.world_size, rank, store)
        atexit.register(_leave)  # not sooner: a script may use the groups after `pretrain` has returned
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(
        layout.tensor_model_parallel_size,
        layout.pipeline_model_parallel_size,
        context_parallel_size=layout.context_parallel_size,
        device=device,
        timeout=timeout,
    )


def _leave() -> None:
    if dist.is_initialized():
        mpu.destroy_model_parallel()
        dist.destroy_process_group()


def _choose_device(settings: Settings) -> torch.device:
    layout = settings.layout
    if not wants_gpu(layout.device):
        if layout.distributed_backend == "nccl":
            raise UserError("--distributed-backend nccl needs GPUs, and this run is on the CPU. Drop the flag.")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if processes > gpus and layout.distributed_backend != "gloo":
        raise UserError(explain_too_few_gpus(settings, gpus, processes, sys.argv))
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)


def _check_node(settings: Settings, on_gpu: bool) -> None:
    if settings.speed.use_apex:
        import_apex("optimizers")
        if not on_gpu:
            raise UserError("--use-apex needs a GPU, and this run is on the CPU. Drop the flag.")
    tensor_size = settings.layout.tensor_model_parallel_size
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", settings.layout.world_size))
    if processes % tensor_size:
        raise UserError(
            f"--tensor-model-parallel-size {tensor_size} does not divide this node's {processes} processes, so a "
            "tensor group would span nodes. Use a size that does, and more pipeline stages."
        )


def explain_too_few_gpus(settings: Settings, gpus: int, processes: int, argv: list[str]) -> str:
    """Of a repeated flag the last counts, so each mend is the user's own command with something added."""
    layout = settings.layout
    command = shlex.join(argv)
    replicas = gpus // layout.replica_size
    while replicas and "global_batch_size" in settings.given and settings.length.global_batch_size % replicas:
        replicas -= 1
    smaller = f"--nproc_per_node={replicas * layout.replica_size} {command}"
    if not replicas:
        smaller = f"--nproc_per_node=1 {command} --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"
        if layout.context_parallel_size > 1:
            smaller += " --context-parallel-size 1"
    return (
        f"this node runs {processes} processes but has {count(gpus, 'GPU')}, and NCCL needs one for each. "
        "Use one of these:\n"
        f"  torchrun {smaller}\n"
        f"  torchrun --nproc_per_node={processes} {command} --distributed-backend gloo  # the ranks share the GPUs\n"
        f"  torchrun --nproc_per_node={processes} {command} --device cpu"
    )


def share_cores() -> None:
    """torchrun gives each rank one thread unless OMP_NUM_THREADS was set, which only its own environment shows."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if processes == 1 or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    with suppress(OSError):
        if b"OMP_NUM_THREADS=" in Path(f"/proc/{os.getppid()}/environ").read_bytes():
            return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(max(1, cores // processes))
