"""List the layouts that fit a model on some GPUs, the quickest first. Any training flag is taken too."""

from argparse import Namespace
from contextlib import suppress

from megalite.config import Config, parse_args
from megalite.config.flags import Parser, flag_name
from megalite.config.presets import PRESETS
from megalite.data.sources import tokenizer_of
from megalite.messages import UserError, count, notice
from megalite.training.plan import Cost, cost_of, count_parameters, layouts, sample_shape

# What the ranking assumes of a GPU, in units a second: an H100 at 40% MFU, NVLink, and 400 Gb/s between nodes.
FLOPS, WITHIN_NODE, BETWEEN_NODES = 400e12, 200e9, 40e9
RESERVED = 0.15  # of a GPU's memory, for the CUDA context, NCCL and fragmentation
_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
_SWITCHES = ("sequence_parallel", "use_distributed_optimizer", "recompute_activations")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--model", choices=("msa", "bert", "aft"), help="default: the preset's, else msa")
    parser.add_argument("--gpus", type=int, default=8, metavar="N", help="in all (default: 8)")
    parser.add_argument("--gpus-per-node", type=int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--gpu-memory", type=float, default=80, metavar="GIB", help="of each (default: 80)")
    parser.add_argument("--top", type=int, default=8, metavar="N", help="layouts to list (default: 8)")
    parser.passes_on = True


def run(args: Namespace) -> None:
    if min(args.gpus, args.gpus_per_node, args.top) < 1:
        raise UserError("--gpus, --gpus-per-node and --top must be at least 1.")
    config = _model(args)
    shape = " x ".join(map(str, sample_shape(config)))
    print(f"{config.model_type}: {count(count_parameters(config), 'parameter')}; global batch ", end="")
    print(f"{config.global_batch_size} of {shape} tokens, micro-batch {config.micro_batch_size}")
    room, costs = args.gpu_memory * 2**30 * (1 - RESERVED), []
    for layout in layouts(config, args.gpus, args.gpus_per_node):
        with suppress(UserError):  # the model cannot be cut this way
            if (cost := cost_of(layout)).memory > room:
                layout.recompute_activations = True
                cost = cost_of(layout)
            costs.append((_seconds(layout, cost, args.gpus_per_node), layout, cost))
    if not (fitting := sorted((one for one in costs if one[2].memory <= room), key=lambda one: one[0])):
        least = f": the smallest needs {min(one[2].memory for one in costs) / 2**30:.1f} GiB" if costs else ""
        raise UserError(f"no layout fits {args.gpus} x {args.gpu_memory:g} GiB{least}. Add GPUs, or change the batch.")
    print("tensor  pipeline  context  data  recompute  memory a rank  sent a step  idle  step (estimate)")
    for seconds, layout, cost in fitting[: args.top]:
        tensor, pipeline, context = (getattr(layout, name) for name in _SIZES)
        print(
            f"{tensor:6}{pipeline:10}{context:9}{layout.data_parallel_size:6}"
            f"{'yes' if layout.recompute_activations else 'no':>11}{cost.memory / 2**30:11.2f} GiB"
            f"{sum(cost.sent.values()) / 2**30:9.2f} GiB{cost.idle:6.0%}{seconds:15.3g} s"
        )
    best = fitting[0][1]
    flags = [f"{flag_name(name)} {getattr(best, name)}" for name in _SIZES if getattr(best, name) > 1]
    flags += [flag_name(name) for name in _SWITCHES if getattr(best, name)]
    print(f"the first is: {' '.join(flags) or 'no flag'}")


def _model(args: Namespace) -> Config:
    model = args.model or PRESETS[parse_args(args.rest, world_size=0).preset].get("model_type", "msa")
    config = parse_args(args.rest, None, {"model_type": model}, world_size=0)
    if "global_batch_size" not in config.given:
        config.global_batch_size = config.micro_batch_size * args.gpus
    if config.model_type != "msa":
        if not (config.data_path or config.train_data_path or config.vocab_file or config.tokenizer_model):
            config.padded_vocab_size = config.vocab_size or 30522
            notice(f"no data or tokenizer is named, so the vocabulary is {config.padded_vocab_size:,} (--vocab-size).")
        config.padded_vocab_size = config.padded_vocab_size or tokenizer_of(config).vocab_size
    config.compile = config.device != "cpu" if config.compile is None else config.compile
    config.fp32 |= config.device == "cpu" and not (config.bf16 or config.fp16)
    return config


def _seconds(layout: Config, cost: Cost, gpus_per_node: int) -> float:
    """Half of the gradients' reduction is taken to hide behind the backward pass."""
    inner = layout.tensor_model_parallel_size * layout.context_parallel_size
    spans = {"tensor": 1, "context": inner, "data": inner * layout.data_parallel_size, "pipeline": layout.world_size}
    speeds = {kind: WITHIN_NODE if span <= gpus_per_node else BETWEEN_NODES for kind, span in spans.items()}
    times = {kind: size / speeds[kind] for kind, size in cost.sent.items()}
    busy = cost.flops / FLOPS + times["tensor"] + times["context"]
    return busy / (1 - cost.idle) + times["pipeline"] + times["data"] / 2
