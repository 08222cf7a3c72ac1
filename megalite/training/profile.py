"""`--profile`: a trace of a few steps, and the operations that took the most time in them."""

from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, schedule

from megalite.config import Config
from megalite.files import writing
from megalite.messages import notice, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.training.timers import get_timers

WAIT, ACTIVE = 3, 3  # steps


def make_profiler(config: Config) -> profile:
    """Call its `step()` after each step. The first rank of each pipeline stage writes a trace."""
    grid, on_gpu = get_grid(), config.device == "cuda"
    if config.train_iters - config.iteration <= WAIT + ACTIVE:
        notice(f"--profile traces steps {WAIT + 2} to {WAIT + ACTIVE + 1} of a start, and this one has fewer.")

    def write(profiler: profile) -> None:
        if grid.tensor.rank == 0 and grid.copies.rank == 0:
            path = Path(config.save or ".", "profile", f"stage{grid.pipeline.rank}.json")
            with writing(path):
                path.parent.mkdir(exist_ok=True)
                profiler.export_chrome_trace(str(path))
            print_rank_0(f"wrote {path}; the largest of its steps:\n{largest(profiler, on_gpu, ACTIVE)}")
        get_timers().clear()  # from here on they hold no warm-up, and none of the profiler's own cost

    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    return profile(
        activities=activities, schedule=schedule(wait=WAIT, warmup=1, active=ACTIVE, repeat=1), on_trace_ready=write
    )


def largest(profiler: profile, on_gpu: bool, steps: int) -> str:
    """The ten kernels, or on a CPU the ten operations, with the most time a step."""
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    events = [event for event in profiler.key_averages() if event.device_type == kind and not event.is_user_annotation]
    times = [(event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.key) for event in events]
    return "\n".join(f"  {time / 1000 / steps:8.2f} ms  {name[:100]}" for time, name in sorted(times)[::-1][:10])
