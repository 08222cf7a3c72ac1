"""One training step, and one pass of evaluation."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from megalite.config import Config
from megalite.data.loader import Batch, Loader, MicroBatch, num_items
from megalite.data.samples import Samples
from megalite.messages import UserError, notice
from megalite.model.collector import Collector
from megalite.model.stage import Stage
from megalite.mpu.grid import get_grid
from megalite.mpu.random import running
from megalite.optim.optimizer import Optimizer
from megalite.pipeline.link import Link
from megalite.pipeline.schedules import forward_only, one_forward_one_backward, run_schedule
from megalite.training.scores import JobSum, Scores, Value, means

ForwardStep = Callable[[Any, Any, Tensor | None], Any]


@dataclass
class Step:
    """What a step came to. It is the same on every rank."""

    totals: dict[str, float]  # the scores, and `tokens`, `flops` and `stop`
    grad_norm: float
    lr: float
    skipped: bool
    fault: str | None  # why it was skipped, unless that was fp16 finding its loss scale


class Trainer:
    def __init__(
        self,
        config: Config,
        model: nn.Module,
        forward_step: ForwardStep,
        dtype: torch.dtype,
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        self.config, self.model, self.forward_step, self.dtype, self.beat = config, model, forward_step, dtype, beat
        self.optimizer, self.link, self.sum = Optimizer(model, config, dtype), Link(get_grid()), JobSum()
        self.stage = next((module for module in model.modules() if isinstance(module, Stage)), None)
        if self.stage is None and config.recompute_activations:
            notice("--recompute-activations has no effect on a model that is not built on megalite.model.Stage.")
        if self.stage is None and dtype != torch.float32:  # as Megatron does for a module of the user's own
            model.register_forward_pre_hook(
                lambda _, *inputs: tree_map_only(Tensor, self._cast, inputs), with_kwargs=True
            )

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def batches(self, dataset: Any, ranges: Iterable[range]) -> Iterator[Batch]:
        grid = get_grid()
        loader = Loader(dataset, self.config, grid.device, grid.data.rank, grid.data.size, grid.tensor.rank == 0)
        return loader.batches(ranges)

    def step(self, dataset: Any, batch: Batch, stop: bool = False) -> Step:
        """Train on one global batch. `stop` is this rank's wish to end the run; the result tells every rank."""
        optimizer, loss_scale = self.optimizer, self.optimizer.loss_scale
        if not self.model.training:
            self.model.train()
        mine, scores = self._run(dataset, batch, train=True)
        totals = self.sum(mine | {"grad squares": optimizer.gradients.reduce(), "stop": stop})
        grad_norm, lr = math.sqrt(totals.pop("grad squares")) / loss_scale.value, optimizer.lr
        loss_is_finite = math.isfinite(totals.pop("loss"))
        if loss_is_finite and math.isfinite(grad_norm):
            optimizer.step(grad_norm)
            loss_scale.grow()
            return Step(totals, grad_norm, lr, skipped=False, fault=None)
        routine = loss_is_finite and loss_scale.shrink()
        return Step(totals, grad_norm, lr, skipped=True, fault=None if routine else _blame(dataset, batch, scores))

    @torch.no_grad()
    def evaluate(self, dataset: Any, stop: Callable[[], bool] = lambda: False) -> dict[str, float] | None:
        """The mean scores of the same samples each time; None if a rank's `stop` cut the pass short."""
        size, iters = self.config.global_batch_size, None if self.config.attention_save else self.config.eval_iters
        samples = range(num_items(dataset) if iters is None else iters * size)
        self.model.eval()
        totals = Counter[str]()
        for batch in self.batches(dataset, (samples[start : start + size] for start in samples[::size])):
            totals.update(self.sum(self._run(dataset, batch, train=False)[0] | {"stop": stop()}))
            if totals["stop"]:
                return None
        return means(totals)

    def _run(self, dataset: Any, batch: Batch, train: bool) -> tuple[dict[str, Value], Scores]:
        """Take this replica's micro-batches through the pipeline. Each figure is reported by one rank of it."""
        grid, micro_batches = get_grid(), batch.micro_batches
        last = grid.pipeline.rank == grid.pipeline.size - 1
        scores = Scores(batch, dataset.losses if last and isinstance(dataset, Samples) and dataset.packed else ())

        def forward(index: int, given: Tensor | None) -> Tensor:
            result = self._call(dataset, micro_batches[index], given)
            if last:
                return scores.add(micro_batches[index], result) * self.optimizer.loss_scale.value
            if not isinstance(result, Tensor) and not self.config.attention_save:
                raise UserError(
                    f"before the last stage forward_step must return a tensor, not {type(result).__name__}."
                )
            return result if isinstance(result, Tensor) else torch.empty(0)  # the script skipped this sample

        if self.stage is not None:
            self.stage.flops = 0.0
        count = len(micro_batches)
        passes = (
            one_forward_one_backward(count, grid.pipeline.rank, grid.pipeline.size) if train else forward_only(count)
        )
        run_schedule(passes, self.link, forward, self.optimizer.gradients.backward)
        if grid.tensor.rank > 0:
            return {}, scores
        tokens = sum(micro.num_tokens for micro in micro_batches) if last else 0
        return {**scores.totals, "tokens": tokens, "flops": self.stage.flops if self.stage else 0.0}, scores

    def _call(self, dataset: Any, micro: MicroBatch, given: Tensor | None) -> Any:
        self.beat()
        collecting = self.config.attention_save and isinstance(dataset, Samples)
        with (
            running(micro, self.config.seed),
            Collector.collecting(dataset, micro.samples) if collecting else nullcontext(),
        ):
            return self.forward_step(None if micro.data is None else iter([micro.data]), self.model, given)


def _blame(dataset: Any, batch: Batch, scores: Scores) -> str:
    """Name the samples of the micro-batches with a non-finite loss or, if only the gradient is, the whole batch's."""
    mine = [sample for micro, loss in scores.losses if not loss.isfinite() for sample in micro.samples]
    guilty = sorted({sample for part in get_grid().world.gather_objects(mine) for sample in part})
    samples = guilty or batch.samples
    names = [
        f"{i} ({dataset.name(i)})" if isinstance(dataset, Samples) else str(i % len(dataset)) for i in samples[:16]
    ]
    more = f" and {len(samples) - len(names)} more" if len(samples) > len(names) else ""
    return (
        f"non-finite {'loss' if guilty else 'gradient'} from sample{'s' * (len(samples) > 1)} {', '.join(names)}{more}"
    )
