"""List the layouts that fit a model on some GPUs, the quickest first. Any training flag is taken too."""

import itertools
import runpy
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megalite.config import Settings
from megalite.config.command_line import parse_command_line
from megalite.config.flags import Parser, flag_name
from megalite.data.tokenizing import choose_tokenizer
from megalite.files import read_bytes
from megalite.messages import UserError, count, notice
from megalite.nn.token_stage import TokenStage
from megalite.specs import ModelSpec, all_specs, choose_kind, find_spec
from megalite.tokenizer import find_tokenizer_type
from megalite.training.plan import Cost, count_parameters, estimate_cost

# What the ranking assumes of a GPU, in units a second: an H100 at 40% MFU, NVLink, and 400 Gb/s between nodes.
FLOPS = 400e12
WITHIN_NODE = 200e9
BETWEEN_NODES = 40e9
HOST_SECONDS = 2e-3  # to launch one layer's forward and backward: a micro-batch with less work leaves the GPU waiting
RESERVED = 0.15  # of a GPU's memory, for the CUDA context, NCCL and fragmentation

_GIB = 2**30
_USUAL_VOCABULARY = 30522
_MOST_CONTEXT_RANKS = 16
_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
_SWITCHES = ("sequence_parallel", "use_distributed_optimizer", "recompute_activations")


class Candidate(NamedTuple):
    seconds: float
    settings: Settings
    cost: Cost


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--model", metavar="KIND", help="msa, bert, aft or pairformer (default: the preset's, else msa)"
    )
    parser.add_argument("--spec", type=Path, metavar="FILE", help="a script that registers a model of your own")
    parser.add_argument("--gpus", type=int, default=8, metavar="N", help="in all (default: 8)")
    parser.add_argument("--gpus-per-node", type=int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--gpu-memory", type=float, default=80, metavar="GIB", help="of each (default: 80)")
    parser.add_argument("--top", type=int, default=8, metavar="N", help="layouts to list (default: 8)")
    parser.passes_on = True


def run(args: Namespace) -> None:
    if min(args.gpus, args.gpus_per_node, args.top) < 1:
        raise UserError("--gpus, --gpus-per-node and --top must be at least 1.")
    spec = _choose_spec(args)
    settings = _read_settings(spec, args)
    spec = find_spec(settings.model_type) or spec  # a flag may choose another model of the script
    shape = " x ".join(map(str, spec.costs(settings).largest_shape()))
    parameters = count(count_parameters(spec, settings), "parameter")
    print(f"{spec.kind}: {parameters}; global batch {settings.length.global_batch_size} of {shape} tokens")

    room = args.gpu_memory * _GIB * (1 - RESERVED)
    layouts = _list_layouts(spec, settings, args.gpus, args.gpus_per_node)
    candidates = list(filter(None, (_tune(spec, layout, room, args.gpus_per_node) for layout in layouts)))
    fitting = sorted((one for one in candidates if one.cost.memory <= room), key=lambda one: one.seconds)
    if not fitting:
        smallest = min((one.cost.memory for one in candidates), default=None)
        least = f": the smallest needs {smallest / _GIB:.1f} GiB" if smallest else ""
        raise UserError(f"no layout fits {args.gpus} x {args.gpu_memory:g} GiB{least}. Add GPUs, or change the batch.")
    _print_table(fitting[: args.top])


def _choose_spec(args: Namespace) -> ModelSpec:
    kind = args.model
    if args.spec:
        read_bytes(args.spec)
        known = len(all_specs())
        runpy.run_path(str(args.spec))
        if len(all_specs()) == known:
            raise UserError(f"--spec {args.spec} registers no model. Call megalite.register_model at its top level.")
        kind = kind or all_specs()[-1].kind
    if kind is None:
        settings = parse_command_line(args.rest, world_size=0)
        kind = settings.model_type or choose_kind(settings.flatten() | {"model_type": all_specs()[0].kind})
    spec = find_spec(kind)
    if spec is None:
        raise UserError(f"--model {kind} is none of {', '.join(str(one.kind) for one in all_specs())}. Correct it.")
    return spec


def _read_settings(spec: ModelSpec, args: Namespace) -> Settings:
    settings = parse_command_line(args.rest, None, spec.choice, world_size=0)
    if "global_batch_size" not in settings.given:
        settings = settings.replace(global_batch_size=settings.length.micro_batch_size * args.gpus)
    if issubclass(spec.stage, TokenStage) and not spec.tokenizer_type:
        settings = settings.replace(padded_vocab_size=_find_vocab_size(settings))
    on_cpu = settings.layout.device == "cpu"
    speed = settings.speed
    return settings.replace(
        compile=not on_cpu if speed.compile is None else speed.compile,
        fp32=speed.fp32 or (on_cpu and not speed.precision),
    )


def _find_vocab_size(settings: Settings) -> int:
    flags = settings.tokenizing
    is_learned = find_tokenizer_type(flags) in (None, "SentencePieceTokenizer", "Character", "Codes")
    if any(settings.data.paths_by_split) or flags.tokenizer_from or flags.tokenizer_model or not is_learned:
        return choose_tokenizer(settings).vocab_size
    size = flags.vocab_size or _USUAL_VOCABULARY
    notice(f"no data or tokenizer is named, so the vocabulary is {size:,} (--vocab-size).")
    return size


def _list_layouts(spec: ModelSpec, settings: Settings, gpus: int, gpus_per_node: int) -> Iterator[Settings]:
    """Those that the model and the batch allow. A layout flag that the user gave stays as it is."""
    costs = spec.costs(settings)
    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    options = {
        "tensor_model_parallel_size": [size for size in divisors if gpus_per_node % size == 0],
        "context_parallel_size": [size for size in divisors if size <= _MOST_CONTEXT_RANKS and costs.splits_samples],
        "pipeline_model_parallel_size": [size for size in divisors if size <= settings.network.num_layers],
    }
    options |= {name: [getattr(settings.layout, name)] for name in _SIZES if name in settings.given}
    for sizes in itertools.product(*(choices or [1] for choices in options.values())):
        candidate = settings.replace(**dict(zip(options, sizes, strict=True)), world_size=gpus)
        layout = candidate.layout
        if gpus % layout.replica_size or settings.length.global_batch_size % layout.data_parallel_size:
            continue
        if costs.tensor_parts % layout.tensor_model_parallel_size == 0:
            yield candidate.replace(
                sequence_parallel=layout.tensor_model_parallel_size > 1 and issubclass(spec.stage, TokenStage),
                use_distributed_optimizer=layout.data_parallel_size * layout.context_parallel_size > 1,
            )


def _tune(spec: ModelSpec, settings: Settings, room: float, gpus_per_node: int) -> Candidate | None:
    """Recompute only where memory is short, and double the micro-batch while that fits and is quicker."""

    def judge(**changes: object) -> Candidate | None:
        changed = settings.replace(**changes)
        try:
            cost = estimate_cost(spec, changed)
        except UserError:  # the model cannot be cut this way
            return None
        return Candidate(_estimate_seconds(changed, cost, gpus_per_node), changed, cost)

    best = judge()
    if best and best.cost.memory > room:
        return judge(recompute_activations=True)
    samples = settings.length.global_batch_size // settings.layout.data_parallel_size
    while best and "micro_batch_size" not in settings.given and best.settings.length.micro_batch_size < samples:
        larger = judge(micro_batch_size=min(samples, 2 * best.settings.length.micro_batch_size))
        if not larger or larger.cost.memory > room or larger.seconds >= best.seconds:
            break
        best = larger
    return best


def _estimate_seconds(settings: Settings, cost: Cost, gpus_per_node: int) -> float:
    """Half of the gradients' reduction is taken to hide behind the backward pass."""
    layout = settings.layout
    inner = layout.tensor_model_parallel_size * layout.context_parallel_size
    spans = {"tensor": 1, "context": inner, "data": inner * layout.data_parallel_size, "pipeline": layout.world_size}
    speeds = {kind: WITHIN_NODE if span <= gpus_per_node else BETWEEN_NODES for kind, span in spans.items()}
    seconds = {kind: size / speeds[kind] for kind, size in cost.sent.items()}
    busy = max(cost.flops / FLOPS + seconds["tensor"] + seconds["context"], cost.layer_calls * HOST_SECONDS)
    return busy / (1 - cost.idle) + seconds["pipeline"] + seconds["data"] / 2


def _print_table(candidates: Sequence[Candidate]) -> None:
    print("tensor  pipeline  context  data  micro-batch  recompute  memory a rank  sent a step  idle  step (estimate)")
    for seconds, settings, cost in candidates:
        tensor, pipeline, context = (getattr(settings.layout, name) for name in _SIZES)
        recompute = "yes" if settings.speed.recompute_activations else "no"
        print(
            f"{tensor:6}{pipeline:10}{context:9}{settings.layout.data_parallel_size:6}"
            f"{settings.length.micro_batch_size:13}{recompute:>11}{cost.memory / _GIB:11.2f} GiB"
            f"{sum(cost.sent.values()) / _GIB:9.2f} GiB{cost.idle:6.0%}{seconds:15.3g} s"
        )
    best = candidates[0].settings.flatten()
    flags = [f"{flag_name(name)} {best[name]}" for name in (*_SIZES, "micro_batch_size") if best[name] > 1]
    flags += [flag_name(name) for name in _SWITCHES if best[name]]
    print(f"the first is: {' '.join(flags) or 'no flag'}")
