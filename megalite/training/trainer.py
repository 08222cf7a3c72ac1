"""One training step, and one pass of evaluation.

`start_step` puts a whole step on the device's queue, with its clipping, skipping and update, and reads nothing back.
`finish_step` reads its figures. The loop starts the next step before it finishes this one, so the device never idles.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from megalite.config import Settings
from megalite.data.loader import Batch, Dataset, Loader, MicroBatch, count_items, seed_generators
from megalite.data.samples import Packed, Samples
from megalite.kernels.apex import import_apex
from megalite.keys import derive_key
from megalite.messages import UserError
from megalite.mpu.data import LateRead
from megalite.mpu.grid import get_grid, in_chunk, stage_place
from megalite.mpu.random import running
from megalite.nn.blocks import Norm
from megalite.nn.stage import Stage
from megalite.optim.optimizer import Optimizer, Update
from megalite.pipeline.link import Activations, Link
from megalite.pipeline.runner import run_schedule
from megalite.pipeline.schedules import Pass, make_schedule
from megalite.training.job_sum import JobSum, PendingSum, Value
from megalite.training.scores import Scores, means
from megalite.training.timers import get_timers

ForwardStep = Callable[[Any, Any, Any], object]  # the script's: see docs/api.md
ForwardWrapper = Callable[[Dataset, MicroBatch], AbstractContextManager[None]]

_MOST_BLAMED = 16


@dataclass
class PendingStep:
    iteration: int
    dataset: Dataset
    batch: Batch
    scores: Scores
    sums: PendingSum
    report: LateRead
    seconds: float  # that the host spent on it


@dataclass
class Step:
    """What a step came to. It is the same on every rank, but for `seconds`."""

    iteration: int
    samples: range
    totals: dict[str, float]  # the scores' sums and counts, and `tokens`, `flops` and `stop`
    update: Update
    fault: str | None  # why it was skipped, unless that was fp16 finding its loss scale
    seconds: float

    @property
    def metrics(self) -> dict[str, float]:
        return means(self.totals) | {"grad norm": self.update.grad_norm, "learning rate": self.update.lr}


@dataclass
class Evaluation:
    split: str
    dataset: Dataset
    metrics: dict[str, float]
    outputs: dict[int, np.ndarray]  # by sample, where forward_step gives any
    loss: float  # the total of the losses that training minimises
    criterion: float  # what makes a checkpoint the best, where lower is better. A callback may change it.


def build_chunks(model_provider: Callable[[], nn.Module], settings: Settings) -> nn.ModuleList:
    """This rank's parts of the model: one, unless the pipeline is interleaved."""
    chunks = nn.ModuleList()
    count = settings.count_chunks()
    for chunk in range(count):
        with in_chunk(chunk, count):
            stage, _ = stage_place()
            seed_generators(derive_key(settings.length.seed, "model", stage))
            chunks.append(model_provider())
    return chunks


class Trainer:
    def __init__(self, settings: Settings, chunks: nn.ModuleList, forward_step: ForwardStep) -> None:
        self.settings = settings
        self.chunks = chunks
        self.forward_step = forward_step
        self.forward_wrappers: list[ForwardWrapper] = []
        self.note_progress: Callable[[], None] = lambda: None  # for a watchdog
        self.optimizer = Optimizer(list(chunks), settings)
        self.link = Link(get_grid(), len(chunks))
        self.job_sum = JobSum(["loss", "grad squares"])
        self.stages = [module for module in chunks.modules() if isinstance(module, Stage)]
        if settings.speed.use_apex:
            _use_apex_norms(chunks)
        if not self.stages and self.optimizer.dtype != torch.float32:
            _cast_inputs(chunks, self.optimizer.dtype)

    @property
    def stage(self) -> Stage | None:
        return self.stages[0] if self.stages else None

    def timed(self, name: str) -> AbstractContextManager[None]:
        profiling = self.settings.speed.profile and self.chunks.training
        return get_timers().part(name, get_grid().device) if profiling else nullcontext()

    def batches(self, dataset: Dataset, ranges: Iterable[range]) -> Iterator[Batch]:
        grid = get_grid()
        loader = Loader(
            dataset,
            micro_batch_size=self.settings.length.micro_batch_size,
            seed=self.settings.length.seed,
            workers=self.settings.speed.num_workers or 0,
            device=grid.device,
            replica=grid.data.rank,
            replicas=grid.data.size,
            draws=grid.tensor.rank == 0,
        )
        return loader.batches(ranges)

    def start_step(self, iteration: int, dataset: Dataset, batches: Iterator[Batch], stop: bool = False) -> PendingStep:
        """Train on the next global batch. `stop` is this rank's wish to end the run; the result tells every rank."""
        started = time.perf_counter()
        if not self.chunks.training:
            self.chunks.train()
        with self.timed("data"):
            batch = next(batches)
        mine, scores = self._run(dataset, batch, train=True)
        with self.timed("communication"):
            sums = self.job_sum.start(mine | {"grad squares": self.optimizer.gradients.reduce(), "stop": stop})
        with self.timed("optimizer"):
            loss = sums.on_device("loss")
            report = self.optimizer.start_update(self.settings.optimizer, loss, sums.on_device("grad squares"))
        return PendingStep(iteration, dataset, batch, scores, sums, report, time.perf_counter() - started)

    def finish_step(self, pending: PendingStep) -> Step:
        started = time.perf_counter()
        totals = self.job_sum.read(pending.sums)
        update = self.optimizer.read_update(pending.report)
        fault = _blame(pending) if update.skipped and not update.overflowed else None
        seconds = pending.seconds + time.perf_counter() - started
        return Step(pending.iteration, pending.batch.samples, totals, update, fault, seconds)

    @torch.no_grad()
    def evaluate(self, split: str, dataset: Dataset, stop: Callable[[], bool] = lambda: False) -> Evaluation | None:
        """The mean scores of the same samples each time; None if a rank's `stop` cut the pass short."""
        size = self.settings.length.global_batch_size
        iterations = self.settings.output.eval_iters
        samples = range(count_items(dataset) if iterations is None else iterations * size)
        self.chunks.eval()
        totals = Counter[str]()
        outputs: dict[int, np.ndarray] = {}
        for batch in self.batches(dataset, (samples[start : start + size] for start in samples[::size])):
            mine, scores = self._run(dataset, batch, train=False)
            totals.update(self.job_sum(mine | {"stop": stop()}))
            if totals["stop"]:
                return None
            if mine:
                for indices, rows in scores.outputs:
                    outputs.update(zip(indices, (row.float().cpu().numpy() for row in rows), strict=True))

        for theirs in get_grid().world.gather_objects(outputs):
            outputs |= theirs
        metrics = means(totals)
        names = _loss_names(dataset) or [name for name in metrics if "loss" in name]
        loss = sum(metrics.get(name, math.nan) for name in names) if names else math.nan
        return Evaluation(split, dataset, metrics, outputs, loss, criterion=loss)

    @torch.no_grad()
    def encode(self, batch: Packed) -> None:
        """Take one micro-batch through one of our own models, outside the run, for what its layers record."""
        self.note_progress()
        self.chunks.eval()

        def forward(one: Pass, inputs: Activations) -> Activations:
            stage: Any = self.stages[one.chunk]
            hidden = stage.encode(batch, inputs[0] if len(inputs) == 1 else inputs or None)
            return hidden if isinstance(hidden, tuple) else (hidden,)

        link = self.link
        run_schedule(make_schedule(1, link.stage, link.stages, link.chunks, train=False), link, forward)

    def _run(self, dataset: Dataset, batch: Batch, train: bool) -> tuple[dict[str, Value], Scores]:
        """Take this replica's micro-batches through the pipeline. Each figure is reported by one rank of it."""
        grid = get_grid()
        link = self.link
        micro_batches = batch.micro_batches
        takes_loss = link.is_last(link.chunks - 1)
        scores = Scores(batch, _loss_names(dataset) if takes_loss else ())

        def forward(one: Pass, inputs: Activations) -> Activations:
            micro = micro_batches[one.micro_batch]
            with self.timed("forward"):
                result = self._call_forward_step(dataset, micro, one.chunk, inputs)
            if not link.is_last(one.chunk):
                return self._as_activations(result)
            loss = self.optimizer.scale_loss(scores.add(micro, result))
            return (loss / grid.context.size if grid.context.size > 1 else loss,)

        def backward(one: Pass, outputs: Activations, gradients: Activations | None) -> None:
            is_last = one.micro_batch == len(micro_batches) - 1
            with self.timed("backward"):
                self.optimizer.gradients.backward(outputs, gradients, is_last, one.chunk)

        for stage in self.stages:
            stage.flops = 0.0
        turns = make_schedule(len(micro_batches), link.stage, link.stages, link.chunks, train)
        run_schedule(turns, link, forward, backward, lambda: self.timed("communication"))
        if grid.tensor.rank > 0 or grid.context.rank > 0:
            return {}, scores
        tokens = sum(micro.num_tokens for micro in micro_batches) if takes_loss else 0
        return {**scores.totals, "tokens": tokens, "flops": sum(stage.flops for stage in self.stages)}, scores

    def _call_forward_step(self, dataset: Dataset, micro: MicroBatch, chunk: int, inputs: Activations) -> object:
        """The script gets None on the first stage, and else the tensor or the tuple that the stage before returned."""
        self.note_progress()
        data_iterator = None if micro.data is None else iter([micro.data])
        given = inputs[0] if len(inputs) == 1 else inputs or None
        with in_chunk(chunk, len(self.chunks)), running(micro, self.settings.length.seed), ExitStack() as stack:
            for wrapper in self.forward_wrappers:
                stack.enter_context(wrapper(dataset, micro))
            return self.forward_step(data_iterator, self.chunks[chunk], given)

    def _as_activations(self, result: object) -> Activations:
        outputs = result if isinstance(result, tuple) else (result,)
        if all(isinstance(output, Tensor) for output in outputs):
            return outputs
        if self.settings.output.visit_all:
            return (torch.empty(0),)  # the script skipped this sample
        raise UserError(f"before the last stage forward_step must return a tensor or a tuple of them: {type(result)}.")


def _loss_names(dataset: Dataset) -> tuple[str, ...]:
    return dataset.losses if isinstance(dataset, Samples) and dataset.packed else ()


def _use_apex_norms(model: nn.Module) -> None:
    kernel = import_apex("normalization.fused_layer_norm").fused_layer_norm_affine
    for module in model.modules():
        if isinstance(module, Norm):
            module.apex_kernel = kernel


def _cast_inputs(chunks: nn.ModuleList, dtype: torch.dtype) -> None:
    """For a module of the script's own, as Megatron does."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    for chunk in chunks:
        chunk.register_forward_pre_hook(lambda _, *inputs: tree_map_only(Tensor, cast, inputs), with_kwargs=True)


def _blame(step: PendingStep) -> str:
    """Name the samples of the micro-batches with a non-finite loss or, if only the gradient is, the whole batch's."""
    mine = [sample for micro, loss in step.scores.losses if not loss.isfinite() for sample in micro.samples]
    guilty = sorted({sample for theirs in get_grid().world.gather_objects(mine) for sample in theirs})
    samples = guilty or step.batch.samples
    dataset = step.dataset
    names = []
    for index in samples[:_MOST_BLAMED]:
        names.append(f"{index} ({dataset.name(index)})" if isinstance(dataset, Samples) else str(index % len(dataset)))
    more = f" and {len(samples) - len(names)} more" if len(samples) > len(names) else ""
    what = "loss" if guilty else "gradient"
    noun = "samples" if len(samples) > 1 else "sample"
    return f"non-finite {what} from {noun} {', '.join(names)}{more}"
