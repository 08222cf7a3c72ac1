"""What a layout costs, worked out without running it: memory a rank, bytes sent a step, and idle time."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from megalite.config import Config
from megalite.model import STAGES
from megalite.model.token_stage import TokenStage
from megalite.mpu.grid import Axis, Grid, alone, in_chunk
from megalite.mpu.shards import model_shards
from megalite.optim.buckets import group_members, lay_out
from megalite.pipeline.schedules import one_forward_one_backward


@dataclass(frozen=True)
class Cost:
    memory: int  # bytes of tensors at the peak, on the fullest rank
    sent: dict[str, int]  # bytes a step by each kind of parallelism, from the rank that sends the most
    idle: float  # the pipeline's share of a step
    flops: float  # a step, on the busiest rank


def sample_shape(config: Config) -> tuple[int, ...]:
    """The largest that the flags allow."""
    if config.model_type != "msa":
        return (config.seq_length,)
    columns = min(config.max_length, config.max_tokens)
    return min(config.max_aligns, config.max_tokens // columns), columns


def ring(size: int, ranks: int) -> int:
    """What a rank sends in an all-gather or a reduce-scatter of `size` bytes. An all-reduce is one of each."""
    return size * (ranks - 1) // ranks


class _Rank:
    """The first tensor and context rank of a stage, which hold the larger shares."""

    def __init__(self, config: Config, stage: int) -> None:
        self.config, self.stage, self.chunks = config, stage, config.count_chunks()
        self.tensor, self.context = config.tensor_model_parallel_size, config.context_parallel_size
        self.stages, self.copies = config.pipeline_model_parallel_size, config.data_parallel_size * self.context
        self.item, self.shape = 4 if config.fp32 else 2, sample_shape(config)
        self.row = config.hidden_size * self.item  # the bytes of one token's state
        self.blocks = 3 if config.model_type == "msa" else 2  # in a layer
        self.owners = self.copies if config.use_distributed_optimizer else 1
        self.scatters = config.sequence_parallel and self.tensor > 1
        grid = Grid(tensor=Axis(tuple(range(self.tensor))), pipeline=Axis(tuple(range(self.stages)), stage))
        self.models = []
        with torch.device("meta"):
            for chunk in range(self.chunks):
                with alone(grid), in_chunk(chunk, self.chunks):
                    self.models.append(STAGES[config.model_type](config=copy.copy(config)))
        with alone(dataclasses.replace(grid, pipeline=Axis())):
            members = model_shards(self.models)
        tied = {"tokens.weight"} if self.stages > 1 else set()
        self.members = [(dataclasses.replace(shard, tied=shard.name in tied), tensor) for shard, tensor in members]
        self.buckets = [(group[0][0], lay_out(group, self.owners)[1]) for group in group_members(self.members)]
        samples, size = config.global_batch_size // config.data_parallel_size, config.micro_batch_size
        self.micro_batches = [min(size, samples - start) for start in range(0, samples, size)]

    def scored(self, samples: int) -> int:
        if self.config.model_type == "aft":
            return samples * self.shape[0]
        maskable = self.shape[0] * (self.shape[1] - 1) if self.shape[1:] else self.shape[0] - 2
        return samples * max(1, int(self.config.mask_prob * maskable + 0.5))

    def own_tokens(self, samples: int) -> int:
        return samples * -(-self.shape[0] // self.context) * math.prod(self.shape[1:])

    def sent(self) -> dict[str, int]:
        """All but the scalars that a step reports, and the headers that carry shapes."""
        sent = dict.fromkeys(("tensor", "context", "pipeline", "data"), 0)
        for shard, length in self.buckets:
            whole, own = length * self.owners, 4 * length
            way_back = self.item if self.owners > 1 else 4  # the new weights, or the summed gradients
            sent["data"] += ring(4 * whole, self.copies) + ring(way_back * whole, self.copies)
            sent["pipeline"] += own * shard.tied
            if self.tensor > 1 and not shard.split:
                sent["tensor"] += 2 * ring(own, self.tensor) if shard.partial else own
        for samples in self.micro_batches:
            for model in self.models:
                sent["tensor"] += self._over_tensor(model, samples)
                sent["context"] += self._over_context(model, samples)
                sent["pipeline"] += samples * math.prod(self.shape) * self.row * (2 - model.first - model.last)
        return sent

    def _over_tensor(self, model: TokenStage, samples: int) -> int:
        def summed(size: int) -> int:
            return 2 * ring(size, self.tensor)

        tokens, scored = self.own_tokens(samples), self.scored(samples)
        blocks, forwards = len(model.layers) * self.blocks, 1 + self.config.recompute_activations
        ends = summed(tokens * self.row) * model.first
        ends += (summed(scored * self.row) + summed(4 * scored) + summed(12 * scored)) * model.last
        if self.scatters:
            padded = tokens + -tokens % self.tensor
            return ends + ring(padded * self.row, self.tensor) * (2 + 2 * blocks * (forwards + 1))
        full = summed(tokens * self.row)
        kept = summed(scored * self.row) if model.last and self.context == 1 else full
        return ends + forwards * ((blocks - 2) * full + 2 * kept) + (blocks - 1) * full + kept

    def _over_context(self, model: TokenStage, samples: int) -> int:
        if self.context == 1:
            return 0
        (depth, columns), config = self.shape, self.config
        rows, width = -(-depth // self.context), -(-columns // self.context)
        padded = columns if config.device == "cpu" else columns + -columns % 8
        logits = 2 * ring(config.num_attention_heads // self.tensor * padded**2 * self.item, self.context)
        out, back, size = rows * (columns - width), (depth - rows) * width, self.row // self.tensor
        forward, backward = logits + (3 * out + back) * size, logits + (out + 3 * back) * size
        layer = forward * (1 + config.recompute_activations) + backward
        result = (self.scored(samples) if model.last else samples * depth * columns) * self.row
        return samples * len(model.layers) * layer + 4 * ring(result, self.context)

    def memory(self) -> int:
        """Activations are counted in elements, as the schedule's passes make and free them."""
        config, samples, hidden = self.config, self.micro_batches[0], self.config.hidden_size
        tokens, whole, scored = self.own_tokens(samples), samples * math.prod(self.shape), self.scored(samples)
        shares, mlp = self.tensor if self.scatters else 1, config.ffn_hidden_size / self.tensor
        mask = 0 if not config.hidden_dropout else 1 / self.item if config.compile else 1
        # Each block keeps its norm's input and output, and a mask. Each attention keeps Q, K, V and its output.
        aft = 15 + 130 / hidden if config.device == "cpu" else 7
        mixing = {"msa": 8 + (self.context > 1), "bert": 4}.get(config.model_type or "", aft)
        layer = tokens * (self.blocks * hidden * ((1 + mask) / shares + 1) + mixing * hidden / self.tensor + 2 * mlp)
        layer += samples * self.shape[-1] ** 2 * config.num_attention_heads / self.tensor * (config.model_type == "msa")
        stored = tokens * hidden / shares if config.recompute_activations else layer
        head = scored * (self.models[0].vocab_size / self.tensor * 4 / self.item + 4 * hidden)
        cuts_early = not (self.scatters or self.context > 1 or config.recompute_activations)
        spared = cuts_early * (tokens - scored) * (2 * mlp + (3 + 2 * mask) * hidden)  # in the last layer's MLP
        peak = live = 0.0
        for one in one_forward_one_backward(len(self.micro_batches), self.stage, self.stages, self.chunks):
            model = self.models[one.chunk]
            edges = (whole * (2 - model.first - model.last) + 2 * tokens * model.first) * hidden
            size = len(model.layers) * stored + edges + (head - spared) * model.last
            live += size if one.forward else -size
            peak = max(peak, live)
        passing = max(tokens * (mlp + 2 * hidden) + layer * config.recompute_activations, head * self.models[-1].last)
        gradients = max(length for _, length in self.buckets) * self.owners  # of a bucket, until they are summed
        state = sum(length * (self.owners * (self.item + 4) + 8 + 4 * (self.item < 4)) for _, length in self.buckets)
        return int(state + self.item * (passing + max(peak, peak / 2 + gradients)))

    def flops(self) -> float:
        config, model = self.config, self.models[-1]
        layers = sum(len(one.layers) for one in self.models) * (4 if config.recompute_activations else 3)
        layer = model.mixing_cost(self.shape) + 2 * config.ffn_hidden_size * math.prod(self.shape)
        work = layers * layer / self.context + 3 * self.scored(1) * model.vocab_size * model.last
        return 2 * config.hidden_size * work * sum(self.micro_batches) / self.tensor


def cost_of(config: Config, stages: list[int] | None = None) -> Cost:
    """Every sample is taken to be as large as the flags allow. The ends and their neighbours stand for the stages."""
    count = config.pipeline_model_parallel_size
    ranks = [_Rank(config, stage) for stage in stages or sorted({0, min(1, count - 1), count - 1})]
    bubbles = (count - 1) / ranks[0].chunks
    return Cost(
        max(rank.memory() for rank in ranks),
        max((rank.sent() for rank in ranks), key=lambda sent: sum(sent.values())),
        bubbles / (bubbles + len(ranks[0].micro_batches)),
        max(rank.flops() for rank in ranks),
    )


def count_parameters(config: Config) -> int:
    with alone(), torch.device("meta"):
        return sum(one.numel() for one in STAGES[config.model_type](config=copy.copy(config)).parameters())


def layouts(config: Config, gpus: int, gpus_per_node: int) -> Iterator[Config]:
    """Those that the model and the batch allow. A layout flag that the user gave stays as it is."""

    def choices(name: str, *values: object) -> tuple[object, ...]:
        return (getattr(config, name),) if name in config.given else values

    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    options = {
        "tensor_model_parallel_size": [size for size in divisors if gpus_per_node % size == 0],
        "context_parallel_size": [size for size in divisors if size <= 16] if config.model_type == "msa" else [1],
        "pipeline_model_parallel_size": [size for size in divisors if size <= config.num_layers],
    }
    for values in itertools.product(*(choices(name, *sizes) for name, sizes in options.items())):
        layout = copy.copy(config)
        vars(layout).update(zip(options, values, strict=True), world_size=gpus)
        heads = config.num_attention_heads if config.model_type != "aft" else config.hidden_size
        if gpus % layout.replica_size or config.global_batch_size % layout.data_parallel_size:
            continue
        if heads % layout.tensor_model_parallel_size == 0:
            layout.sequence_parallel = layout.tensor_model_parallel_size > 1
            layout.use_distributed_optimizer = layout.data_parallel_size * layout.context_parallel_size > 1
            yield layout
