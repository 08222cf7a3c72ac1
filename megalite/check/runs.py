"""Short runs of each built-in model on generated data, by its own script, against the run of one process."""

import functools
import io
import itertools
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from megalite.check.runner import expect
from megalite.config.args import Config, set_args
from megalite.config.command_line import parse_command_line
from megalite.config.settings import Settings
from megalite.data.loader import Dataset
from megalite.files import writing
from megalite.kernels.compiler import use_compiler
from megalite.kernels.device import has_bf16, read_clock
from megalite.messages import count
from megalite.mpu.grid import Grid, alone, get_grid
from megalite.specs import ModelSpec, built_in_specs
from megalite.training.job import join_job
from megalite.training.pretraining import Script, run_script
from megalite.training.speed import make_trainer, take_plain_steps, take_steps

_STEPS = 3
_SMALL = "--num-layers 4 --hidden-size 32 --train-iters 4 --lr 1e-3 --eval-iters 0 --log-interval 1 --num-workers 0"
_EXACT = "--fp32 --no-compile"
_SHARDED = "--use-distributed-optimizer"
_AXIS_SIZES = (1, 2, 4)
_LARGEST_REPLICA = 8
_TIMED_STEPS = 10


def list_compiled_specs() -> list[ModelSpec]:
    """A fine-tuned model has the layers of the one that it starts from, so it is not compiled again."""
    return [spec for spec in built_in_specs() if not spec.fine_tunes]


@dataclass(frozen=True)
class Runs:
    place: str  # the flags that choose the device and the backend
    ranks: int
    scratch: Path

    def check_layouts(self, spec: ModelSpec) -> str:
        expected = self._run_alone(spec, _EXACT)
        layouts = self._list_layouts(spec)
        worst = 0.0
        failures = []
        for layout in layouts:
            with _quietly():
                figures = _train(spec, join_job(self._parse(spec, f"{_EXACT} {layout}", self.ranks)))
            error = float(np.abs(figures / expected - 1).max())
            worst = max(worst, error)
            if not error < 1e-3:
                failures.append(f"with {layout or 'no layout flag'}, losses or gradients are off by {error:.1e}.")
        expect(not failures, " ".join(failures[:2]))
        return f"one process's losses and gradient norms on {count(len(layouts), 'layout')}, within {worst:.0e}"

    def check_compiled(self) -> str:
        """The ranks of a node share the models out, since compiling is slow."""
        device = get_grid().device
        precision = "bf16" if has_bf16(device) else "fp32"
        specs = list_compiled_specs()
        findings = []
        for spec in specs[int(os.environ.get("LOCAL_RANK", 0)) :: int(os.environ.get("LOCAL_WORLD_SIZE", 1))]:
            compiled = self._run_alone(spec, f"--num-layers 2 --{precision} --compile")
            error = np.abs(compiled / self._run_alone(spec, f"--num-layers 2 {_EXACT}") - 1).max()
            expect(error < 0.05, f"{spec.kind}, compiled in {precision}, is off by {error:.1%} from eager fp32.")
            findings.append(f"{spec.kind} in {precision} within {error:.1%}")
        return "; ".join(findings)

    def check_resume(self) -> str:
        """Saved on the layout with the most ranks a replica, and resumed on that with the fewest."""
        spec = built_in_specs()[0]
        layouts = self._list_layouts(spec)
        expected = self._run_alone(spec, _EXACT)[:, 0]
        script = Script.of(import_module(spec.script))
        with self._shared_folder() as folder, _quietly():
            for flags in (f"{layouts[-1]} --exit-interval 2", layouts[0]):
                settings = self._parse(spec, f"{_EXACT} {flags}", self.ranks)
                result = run_script(script, functools.partial(settings.replace, save=str(folder)), ())
        losses = [line["lm loss"] for line in result.history if line["split"] == "train"][:_STEPS]
        expect(np.allclose(losses, expected, rtol=1e-3), f"the resumed run has the losses {losses}, not {expected}.")
        return "a run saved on one layout goes on as it would have on another"

    def check_speed(self) -> str:
        """On one device. A slow result is reported, and is no failure."""
        grid = get_grid()
        spec = next(spec for spec in built_in_specs() if spec.yardstick)
        assert spec.yardstick
        if grid.world.rank > 0:
            return ""
        flags = spec.yardstick.flags[grid.device.type]
        with alone(Grid(grid.device)), _quietly():
            settings = _settle_alone(parse_command_line(flags.split(), None, {"model_type": spec.kind}, world_size=1))
            samples = spec.yardstick.make_samples(settings)
            samples.packed = True
            ours = _measure_rate(
                step.totals["tokens"] for step in take_steps(make_trainer(spec.script, settings), samples)
            )
            model = spec.yardstick.make_model(settings)
            plain = _measure_rate(take_plain_steps(model, settings, samples, bool(settings.speed.compile)))
        return f"{ours:,.0f} tokens a second, {ours / plain:.2f} times the plain model's {plain:,.0f} ({flags})"

    def _parse(self, spec: ModelSpec, flags: str, ranks: int) -> Settings:
        argv = f"{_SMALL} {self.place} --micro-batch-size 2 --global-batch-size {4 * self.ranks} {flags}".split()
        return parse_command_line(argv, None, import_module(spec.script).DEFAULTS | spec.choice, ranks)

    def _run_alone(self, spec: ModelSpec, flags: str) -> np.ndarray:
        with alone(Grid(get_grid().device)), _quietly():
            return _train(spec, _settle_alone(self._parse(spec, flags, ranks=1)))

    def _list_layouts(self, spec: ModelSpec) -> list[str]:
        """Every way to cut the model in 2 or 4 along each axis, with the options that go with that axis."""
        node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        layouts = []
        context_sizes = _AXIS_SIZES if spec.costs.splits_samples else (1,)
        for sizes in sorted(itertools.product(_AXIS_SIZES, _AXIS_SIZES, context_sizes), key=np.prod):
            tensor, pipeline, context = sizes
            if self.ranks % np.prod(sizes) or np.prod(sizes) > _LARGEST_REPLICA or node % tensor:
                continue
            flags = [_SHARDED] if np.prod(sizes) > 1 else []
            if tensor > 1:
                flags += [f"--tensor-model-parallel-size {tensor}", "--sequence-parallel" if pipeline == 1 else ""]
            if pipeline > 1:
                flags += [f"--pipeline-model-parallel-size {pipeline}", "--num-layers-per-virtual-pipeline-stage 1"]
            if context > 1:
                flags += [f"--context-parallel-size {context}", "--recompute-activations"]
            layouts.append(" ".join(filter(None, flags)))
        return layouts

    @contextmanager
    def _shared_folder(self) -> Iterator[Path]:
        is_first = get_grid().world.rank == 0
        with writing(self.scratch):
            own = tempfile.mkdtemp(prefix="megalite-check-", dir=self.scratch) if is_first else ""
        folder = Path(get_grid().world.broadcast_object(own))
        try:
            is_shared = all(get_grid().world.gather_objects(folder.is_dir()))
            expect(is_shared, f"not every node sees {folder}. Give a --scratch folder that they share.")
            yield folder
        finally:
            if is_first:
                shutil.rmtree(folder, ignore_errors=True)


def _quietly() -> redirect_stdout[io.StringIO]:
    return redirect_stdout(io.StringIO())


def _settle_alone(settings: Settings) -> Settings:
    device = get_grid().device
    wanted = bool(settings.speed.compile)
    expect(use_compiler(wanted, device) == wanted, "torch.compile does not work here, so runs would be eager and slow.")
    return settings.replace(device=device.type)


def _train(spec: ModelSpec, settings: Settings) -> np.ndarray:
    """Each step's first loss, and its gradient norm."""
    args = Config.of(settings)
    set_args(args)
    dataset: Dataset = import_module(spec.script).train_valid_test_datasets_provider([0, 0, 0])[0]
    steps = islice(take_steps(make_trainer(spec.script, args.freeze()), dataset), _STEPS)
    return np.array([[next(iter(step.metrics.values())), step.update.grad_norm] for step in steps])


def _measure_rate(steps: Iterator[float]) -> float:
    device = get_grid().device
    sum(islice(steps, 3))  # compiling, and the first allocations
    rates = []
    for _ in range(3):
        started = read_clock(device)
        tokens = sum(islice(steps, _TIMED_STEPS if device.type == "cuda" else 1))
        rates.append(tokens / (read_clock(device) - started))
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return statistics.median(rates)
