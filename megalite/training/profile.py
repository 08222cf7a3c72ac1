"""`--profile`: a trace of a few steps, and the operations that took the most time in them."""

from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, schedule

from megalite.files import writing
from megalite.messages import notice, print_rank_0
from megalite.mpu.grid import get_grid
from megalite.training.callbacks import Callback, Run
from megalite.training.timers import get_timers

_WAIT = 3  # steps
_ACTIVE = 3


class Profiler(Callback):
    """The first rank of each pipeline stage writes a trace."""

    def __init__(self) -> None:
        self.profiler: profile | None = None

    def on_start(self, run: Run) -> None:
        self.folder = run.folder or Path()
        self.on_gpu = get_grid().device.type == "cuda"
        if run.settings.length.train_iters - run.state.iteration <= _WAIT + _ACTIVE:
            notice(f"--profile traces steps {_WAIT + 2} to {_WAIT + _ACTIVE + 1} of a start, and this one has fewer.")
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if self.on_gpu else [ProfilerActivity.CPU]
        steps = schedule(wait=_WAIT, warmup=1, active=_ACTIVE, repeat=1)
        self.profiler = profile(activities=activities, schedule=steps, on_trace_ready=self._write)
        self.profiler.start()

    def pauses_at(self, run: Run, iteration: int) -> bool:
        return True

    def on_pause(self, run: Run) -> None:
        assert self.profiler
        self.profiler.step()

    def close(self) -> None:
        if self.profiler:
            self.profiler.stop()

    def _write(self, profiler: profile) -> None:
        grid = get_grid()
        if grid.tensor.rank == 0 and grid.copies.rank == 0:
            path = self.folder / "profile" / f"stage{grid.pipeline.rank}.json"
            with writing(path):
                path.parent.mkdir(exist_ok=True)
                profiler.export_chrome_trace(str(path))
            print_rank_0(f"wrote {path}; the largest of its steps:\n{list_largest(profiler, self.on_gpu, _ACTIVE)}")
        get_timers().clear()  # from here on they hold no warm-up, and none of the profiler's own cost


def list_largest(profiler: profile, on_gpu: bool, steps: int) -> str:
    """The ten kernels, or on a CPU the ten operations, with the most time a step."""
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    events = [event for event in profiler.key_averages() if event.device_type == kind and not event.is_user_annotation]
    times = [(event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.key) for event in events]
    largest = sorted(times, reverse=True)[:10]
    return "\n".join(f"  {microseconds / 1000 / steps:8.2f} ms  {name[:100]}" for microseconds, name in largest)
