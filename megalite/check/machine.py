"""The software, and the network between the ranks."""

import platform
from collections.abc import Callable

import torch
import torch.distributed as dist

import megalite
from megalite.check.runner import expect
from megalite.kernels.device import read_clock
from megalite.mpu.grid import all_gather, get_grid, reduce_scatter

_OLDEST_TORCH = "2.11"
_NEWEST_TORCH = "2.14"
_TIMED_BYTES = {"cpu": 1 << 22, "cuda": 1 << 28}
_REPEATS = 5


def check_versions() -> str:
    grid = get_grid()
    versions = f"megalite {megalite.__version__}, Python {platform.python_version()}, PyTorch {torch.__version__}"
    if grid.device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        versions += f", CUDA {torch.version.cuda}, NCCL {nccl}"
    everyones = sorted(set(grid.world.gather_objects(versions)))
    expect(len(everyones) == 1, f"the ranks differ: {' against '.join(everyones)}. Install alike on every node.")
    expect(torch.__version__ >= _OLDEST_TORCH, f"PyTorch {torch.__version__} is older than {_OLDEST_TORCH}. Upgrade.")
    is_newer = torch.__version__ > f"{_NEWEST_TORCH}.99"
    name = torch.cuda.get_device_name() if grid.device.type == "cuda" else "CPU"
    remark = f" (newer than {_NEWEST_TORCH}, the last that megalite is written for)" if is_newer else ""
    return f"{versions}{remark}; {grid.world.size} x {name}, over {dist.get_backend()}"


def check_collectives() -> str:
    grid = get_grid()
    world = grid.world
    if world.size == 1:
        return "one rank, so there is nothing to send"
    ranks = torch.arange(world.size, device=grid.device, dtype=torch.float32)
    mine = ranks + world.size * world.rank  # row `rank` of a matrix that counts up
    column_sums = world.size * (ranks + ranks.sum())
    matrix = torch.arange(world.size**2, device=grid.device, dtype=torch.float32)

    gathered = torch.empty_like(matrix)
    all_gather(gathered, mine, world.group)
    scattered = mine.new_empty(1)
    reduce_scatter(scattered, mine, group=world.group)
    exchanged = torch.empty_like(mine)
    dist.all_to_all_single(exchanged, mine, group=world.group)
    results = {
        "all-reduce": (world.all_reduce(mine.clone()), column_sums),
        "broadcast": (world.broadcast(mine.clone()), ranks),
        "all-gather": (gathered, matrix),
        "reduce-scatter": (scattered, column_sums[world.rank, None]),
        "all-to-all": (exchanged, matrix[world.rank :: world.size]),
    }
    payload = torch.zeros(_TIMED_BYTES[grid.device.type] // 4, device=grid.device)
    seconds = _time(lambda: world.all_reduce(payload))
    for name, (result, expected) in results.items():
        expect(torch.allclose(result, expected), f"{name} gives wrong numbers.")
    bus_bytes = 2 * payload.nbytes * (world.size - 1) / world.size
    finding = f"all five are right; all-reduce bus bandwidth {bus_bytes / seconds / 1e9:.2f} GB/s"
    return finding if world.rank == 0 else ""


def check_sends() -> str:
    """Each rank to the next, around the ring. The even ranks send first, since a send may block."""
    grid = get_grid()
    world = grid.world
    if world.size == 1:
        return "one rank, so there is nothing to send"
    wire = torch.device("cpu") if world.is_gloo else grid.device
    before = (world.rank - 1) % world.size
    after = (world.rank + 1) % world.size
    sent = torch.full([_TIMED_BYTES[wire.type] // 4], float(world.rank), device=wire)
    received = torch.full_like(sent, -1)

    def pass_on() -> None:
        if world.rank % 2 == 0:
            dist.send(sent, after, world.group)
        dist.recv(received, before, world.group)
        if world.rank % 2 == 1:
            dist.send(sent, after, world.group)

    slowest = max(world.gather_objects(_time(pass_on)))
    expect((received == before).all(), f"what came from rank {before} is not what it sent.")
    return f"{2 * sent.nbytes / slowest / 1e9:.2f} GB/s between neighbours"


def _time(operation: Callable[[], object]) -> float:
    device = get_grid().device
    operation()
    started = read_clock(device)
    for _ in range(_REPEATS):
        operation()
    return (read_clock(device) - started) / _REPEATS
