"""One training step, and one pass of evaluation."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from megalite.config import Config
from megalite.data.loader import Batch, Loader, MicroBatch, num_items, seed_generators
from megalite.data.samples import Packed, Samples
from megalite.keys import derive_key
from megalite.messages import UserError, notice
from megalite.model.collector import Collector
from megalite.model.msa_model import MSAStage
from megalite.model.stage import Stage
from megalite.model.token_stage import TokenStage
from megalite.mpu.grid import get_grid, in_chunk, stage_place
from megalite.mpu.random import running
from megalite.optim.optimizer import Optimizer
from megalite.pipeline.link import Link
from megalite.pipeline.schedules import Pass, forward_only, one_forward_one_backward, run_schedule
from megalite.training.scores import JobSum, Scores, Value, means
from megalite.training.timers import get_timers

ForwardStep = Callable[[Any, Any, Tensor | None], Any]


@dataclass
class Step:
    """What a step came to. It is the same on every rank."""

    totals: dict[str, float]  # the scores, and `tokens`, `flops` and `stop`
    grad_norm: float
    lr: float
    skipped: bool
    fault: str | None  # why it was skipped, unless that was fp16 finding its loss scale


@dataclass
class Evaluation:
    scores: dict[str, float]
    outputs: dict[int, list[float]]  # by sample, where forward_step gives any


class Trainer:
    def __init__(
        self,
        config: Config,
        model_provider: Callable[[], nn.Module],
        forward_step: ForwardStep,
        dtype: torch.dtype,
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        self.config, self.forward_step, self.dtype, self.beat = config, forward_step, dtype, beat
        self.chunks, count = nn.ModuleList(), config.count_chunks()
        for chunk in range(count):
            with in_chunk(chunk, count):
                seed_generators(derive_key(config.seed, "model", stage_place()[0]))
                self.chunks.append(model_provider())
        self.optimizer = Optimizer(list(self.chunks), config, dtype)
        self.link, self.sum = Link(get_grid(), count), JobSum()
        self.stages: list[Any] = [module for module in self.chunks.modules() if isinstance(module, Stage)]
        _note_idle_flags(config, self.stage)
        for chunk_model in self.chunks if not self.stages and dtype != torch.float32 else []:  # as Megatron does
            chunk_model.register_forward_pre_hook(
                lambda _, *inputs: tree_map_only(Tensor, self._cast, inputs), with_kwargs=True
            )

    @property
    def stage(self) -> Stage | None:
        return self.stages[0] if self.stages else None

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def timed(self, name: str) -> AbstractContextManager[None]:
        profiling = self.config.profile and self.chunks.training
        return get_timers().part(name, get_grid().device) if profiling else nullcontext()

    def batches(self, dataset: Any, ranges: Iterable[range]) -> Iterator[Batch]:
        grid = get_grid()
        loader = Loader(dataset, self.config, grid.device, grid.data.rank, grid.data.size, grid.tensor.rank == 0)
        return loader.batches(ranges)

    def step(self, dataset: Any, batch: Batch, stop: bool = False) -> Step:
        """Train on one global batch. `stop` is this rank's wish to end the run; the result tells every rank."""
        optimizer, loss_scale = self.optimizer, self.optimizer.loss_scale
        if not self.chunks.training:
            self.chunks.train()
        mine, scores = self._run(dataset, batch, train=True)
        with self.timed("communication"):
            totals = self.sum(mine | {"grad squares": optimizer.gradients.reduce(), "stop": stop})
        grad_norm, lr = math.sqrt(totals.pop("grad squares")) / loss_scale.value, optimizer.lr
        loss_is_finite = math.isfinite(totals.pop("loss"))
        if loss_is_finite and math.isfinite(grad_norm):
            with self.timed("optimizer"):
                optimizer.step(grad_norm)
            loss_scale.grow()
            return Step(totals, grad_norm, lr, skipped=False, fault=None)
        routine = loss_is_finite and loss_scale.shrink()
        return Step(totals, grad_norm, lr, skipped=True, fault=None if routine else _blame(dataset, batch, scores))

    @torch.no_grad()
    def evaluate(self, dataset: Any, stop: Callable[[], bool] = lambda: False) -> Evaluation | None:
        """The mean scores of the same samples each time; None if a rank's `stop` cut the pass short."""
        size, iters = self.config.global_batch_size, self.config.eval_iters
        samples = range(num_items(dataset) if iters is None else iters * size)
        self.chunks.eval()
        totals, outputs = Counter[str](), dict[int, list[float]]()
        for batch in self.batches(dataset, (samples[start : start + size] for start in samples[::size])):
            mine, scores = self._run(dataset, batch, train=False)
            totals.update(self.sum(mine | {"stop": stop()}))
            for indices, rows in scores.outputs if mine else []:
                outputs.update(zip(indices, rows.tolist(), strict=True))
            if totals["stop"]:
                return None
        parts = get_grid().world.gather_objects(outputs)
        return Evaluation(means(totals), {index: row for part in parts for index, row in part.items()})

    @torch.no_grad()
    def encode(self, batch: Packed) -> Tensor | None:
        """One micro-batch through one of our own models, outside the run: its final states, on the last stage."""
        self.beat()
        self.chunks.eval()
        results: list[Tensor] = []

        def forward(one: Pass, given: Tensor | None) -> Tensor:
            results.append(self.stages[one.chunk].encode(batch, given))
            return results[-1]

        run_schedule(forward_only(1, self.link.stages, len(self.chunks)), self.link, forward, lambda *_: None)
        return results[-1] if self.stages[-1].last else None

    def _run(self, dataset: Any, batch: Batch, train: bool) -> tuple[dict[str, Value], Scores]:
        """Take this replica's micro-batches through the pipeline. Each figure is reported by one rank of it."""
        grid, link, micro_batches = get_grid(), self.link, batch.micro_batches
        count, last = len(micro_batches), link.is_last(link.chunks - 1)
        scores = Scores(batch, dataset.losses if last and isinstance(dataset, Samples) and dataset.packed else ())

        def forward(one: Pass, given: Tensor | None) -> Tensor:
            with self.timed("forward"):
                result = self._call(dataset, micro_batches[one.micro_batch], one.chunk, given)
            if link.is_last(one.chunk):
                loss = scores.add(micro_batches[one.micro_batch], result)
                return loss * (self.optimizer.loss_scale.value / grid.context.size)
            if not isinstance(result, Tensor) and not self.config.attention_save:
                raise UserError(f"before the last stage forward_step must return a tensor, not {type(result)}.")
            return result if isinstance(result, Tensor) else torch.empty(0)  # the script skipped this sample

        def backward(one: Pass, output: Tensor, gradient: Tensor | None) -> None:
            with self.timed("backward"):
                self.optimizer.gradients.backward(output, gradient, one.micro_batch == count - 1, one.chunk)

        for stage in self.stages:
            stage.flops = 0.0
        sizes = link.stages, link.chunks
        passes = one_forward_one_backward(count, link.stage, *sizes) if train else forward_only(count, *sizes)
        run_schedule(passes, link, forward, backward, lambda: self.timed("communication"))
        if grid.tensor.rank > 0 or grid.context.rank > 0:
            return {}, scores
        tokens = sum(micro.num_tokens for micro in micro_batches) if last else 0
        return {**scores.totals, "tokens": tokens, "flops": sum(stage.flops for stage in self.stages)}, scores

    def _call(self, dataset: Any, micro: MicroBatch, chunk: int, given: Tensor | None) -> Any:
        self.beat()
        collecting = self.config.attention_save and isinstance(dataset, Samples)
        with (
            in_chunk(chunk, len(self.chunks)),
            running(micro, self.config.seed),
            Collector.collecting(dataset, micro.samples) if collecting else nullcontext(),
        ):
            return self.forward_step(None if micro.data is None else iter([micro.data]), self.chunks[chunk], given)


def _note_idle_flags(config: Config, stage: Stage | None) -> None:
    if config.recompute_activations and stage is None:
        notice("--recompute-activations has no effect on a model that is not built on megalite.model.Stage.")
    if config.sequence_parallel and (config.tensor_model_parallel_size == 1 or not isinstance(stage, TokenStage)):
        notice("--sequence-parallel has no effect: it needs one of our models, and two tensor ranks or more.")
    if config.context_parallel_size > 1 and not isinstance(stage, MSAStage):
        notice("--context-parallel-size splits only the MSA model: here its ranks repeat each other's work.")


def _blame(dataset: Any, batch: Batch, scores: Scores) -> str:
    """Name the samples of the micro-batches with a non-finite loss or, if only the gradient is, the whole batch's."""
    mine = [sample for micro, loss in scores.losses if not loss.isfinite() for sample in micro.samples]
    guilty = sorted({sample for part in get_grid().world.gather_objects(mine) for sample in part})
    samples = guilty or batch.samples
    ours = isinstance(dataset, Samples)
    names = [f"{i} ({dataset.name(i)})" if ours else str(i % len(dataset)) for i in samples[:16]]
    more = f" and {len(samples) - len(names)} more" if len(samples) > len(names) else ""
    what, plural = "loss" if guilty else "gradient", "s" * (len(samples) > 1)
    return f"non-finite {what} from sample{plural} {', '.join(names)}{more}"
