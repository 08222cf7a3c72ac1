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
from megalite.config import Config
from megalite.kernels.apex import from_apex
from megalite.kernels.compiler import use_compiler
from megalite.kernels.device import choose_dtype, keep_freed_memory, wants_gpu
from megalite.messages import UserError
from megalite.training.failures import follow_launcher

_JOIN_MINUTES = 10
_TIMEOUT_MARGIN = timedelta(seconds=30)  # so that our watchdog, which says where each rank is, speaks first


@functools.cache
def connect() -> dist.Store:
    """The job's key-value store, with a prefix that no earlier attempt of the job has used."""
    follow_launcher()
    if dist.is_initialized():
        return dist.PrefixStore("megalite", dist.distributed_c10d._get_default_store())
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return dist.HashStore()
    store, rank, world_size = next(dist.rendezvous("env://"))
    deadline = time.monotonic() + 60 * _JOIN_MINUTES
    # torchrun keeps its store across restarts, and the nodes may disagree on how many there were. So each rank
    # draws a ticket, and rank 0 writes this attempt's number on every ticket until all have joined.
    if rank == 0:
        attempt, answered = store.add("megalite/attempts", 1), 0
        while absent := world_size - 1 - store.add(f"megalite/{attempt}/joined", 0):
            if time.monotonic() > deadline:
                sys.exit(f"error: {absent} of {world_size} ranks did not start in {_JOIN_MINUTES} minutes. Check them.")
            while answered < store.add("megalite/tickets", 0):
                store.set(f"megalite/ticket/{(answered := answered + 1)}", str(attempt))
            time.sleep(0.02)
    else:
        attempt = int(store.get(f"megalite/ticket/{store.add('megalite/tickets', 1)}"))
        store.add(f"megalite/{attempt}/joined", 1)
    return dist.PrefixStore(f"megalite/{attempt}", store)


def join_job(config: Config) -> torch.dtype:
    """Set up the device and the grid of ranks, settle the flags whose default depends on them, and give the dtype."""
    device = _choose_device(config)
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        _share_cores()
        keep_freed_memory()
    if config.use_apex:
        from_apex("optimizers", "FusedAdam")
        if not on_gpu:
            raise UserError("--use-apex needs a GPU, and this run is on the CPU. Drop the flag.")
    if (local := int(os.environ.get("LOCAL_WORLD_SIZE", config.world_size))) % config.tensor_model_parallel_size:
        raise UserError(
            f"--tensor-model-parallel-size {config.tensor_model_parallel_size} does not divide this node's {local} "
            "processes, so a tensor group would span nodes. Use a size that does, and more pipeline stages."
        )
    config.device = device.type
    config.distributed_backend = config.distributed_backend or ("nccl" if on_gpu else "gloo")
    config.num_workers = 2 * on_gpu if config.num_workers is None else config.num_workers
    dtype = choose_dtype(config, device)
    config.bf16, config.fp16, config.fp32 = dtype == torch.bfloat16, dtype == torch.float16, dtype == torch.float32
    config.compile = use_compiler(on_gpu if config.compile is None else config.compile, device)

    timeout = timedelta(minutes=config.distributed_timeout_minutes) + _TIMEOUT_MARGIN
    if not dist.is_initialized():
        rank = int(os.environ.get("RANK", 0))
        store = dist.PrefixStore("groups", connect())
        dist.init_process_group(config.distributed_backend, None, timeout, config.world_size, rank, store)
        atexit.register(_leave)  # not sooner: a script may go on with Collector.dump
    mpu.destroy_model_parallel()
    sizes = config.tensor_model_parallel_size, config.pipeline_model_parallel_size
    mpu.initialize_model_parallel(
        *sizes, context_parallel_size=config.context_parallel_size, device=device, timeout=timeout
    )
    return dtype


def _leave() -> None:
    if dist.is_initialized():
        mpu.destroy_model_parallel()
        dist.destroy_process_group()


def _choose_device(config: Config) -> torch.device:
    if not wants_gpu(config.device):
        if config.distributed_backend == "nccl":
            raise UserError("--distributed-backend nccl needs GPUs, and this run is on the CPU. Drop the flag.")
        return torch.device("cpu")
    gpus, processes = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if processes > gpus and config.distributed_backend != "gloo":
        raise UserError(too_few_gpus(config, gpus, processes, sys.argv))
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and ours change every step
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)


def too_few_gpus(config: Config, gpus: int, processes: int, argv: list[str]) -> str:
    """Of a repeated flag the last counts, so each mend is the user's own command with something added."""
    command, replica = shlex.join(argv), config.replica_size
    replicas = gpus // replica
    while replicas and "global_batch_size" in config.given and config.global_batch_size % replicas:
        replicas -= 1
    unsplit = "" if replicas else " --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"
    unsplit += " --context-parallel-size 1" * (not replicas and config.context_parallel_size > 1)
    return (
        f"this node runs {processes} processes but has {gpus} GPU{'s' * (gpus > 1)}, and NCCL needs one for each. "
        "Use one of these:\n"
        f"  torchrun --nproc_per_node={replicas * replica or 1} {command}{unsplit}\n"
        f"  torchrun --nproc_per_node={processes} {command} --distributed-backend gloo  # the ranks share the GPUs\n"
        f"  torchrun --nproc_per_node={processes} {command} --device cpu"
    )


def _share_cores() -> None:
    """torchrun gives each rank one thread unless OMP_NUM_THREADS was set, which only its own environment shows."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if processes == 1 or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    with suppress(OSError):
        if b"OMP_NUM_THREADS=" in Path(f"/proc/{os.getppid()}/environ").read_bytes():
            return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(max(1, cores // processes))
