"""The CUDA path, rehearsed on counts: compiled calls, recompiles, waits for the device, and an H100's launches."""

import functools
import re
from collections import Counter
from importlib import import_module
from itertools import islice

import numpy as np
import pytest
import torch

from megalite.config import Config
from megalite.config.args import set_args
from megalite.config.command_line import parse_command_line
from megalite.data.loader import batch_ranges
from megalite.kernels import compiler
from megalite.kernels.aft import fused
from megalite.model.aft import network as aft_network
from megalite.mpu import data
from megalite.mpu.grid import Grid, alone
from megalite.nn import token_stage
from megalite.training import speed
from megalite.training.job import join_job
from megalite.training.speed import make_trainer, take_steps
from megalite.training.trainer import build_chunks
from tests.jobs import Job, curve, train

LAYERS = 3
MODELS = ["msa", "bert", "aft"]
LAUNCHES = {  # forward and backward
    "plain": [17, 43],
    "msa": [17, 43],
    "msa with dropout": [17, 45],
    "bert with dropout": [8, 26],
    "aft with dropout": [18, 40],
    "pairformer": [65, 131],
}
HARMLESS = r"<= 2147483647$|^Eq\(s\d+, s\d+\)$"  # that 32-bit indices are enough, and that two tensors are as long


def trace_without_inductor():
    """The graphs, their guards and their calls are the real ones. Only the C++ compiler's minutes are spared."""
    compiler._compile = functools.cache(lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"))


def prepare(model, settings):
    set_args(args := Config.of(settings))
    dataset = import_module(f"pretrain_{model}").train_valid_test_datasets_provider([0, 0, 0])[0]
    return make_trainer(f"pretrain_{model}", args.freeze()), dataset


def parse(model, flags):
    return parse_command_line(flags.split(), None, import_module(f"pretrain_{model}").DEFAULTS)


def count_calls(model, flags):
    trace_without_inductor()
    steps = take_steps(*prepare(model, join_job(parse(model, f"{flags} --compile --device cpu"))))
    list(islice(steps, 2))
    with torch.compiler.set_stance("fail_on_recompile"):
        shapes = {step.totals["tokens"] for step in islice(steps, 8)}
        with torch.profiler.profile() as profiler:
            next(steps)
    names = Counter(event.name for event in profiler.events())
    return names["CompiledFunction"], names["CompiledFunctionBackward"], len(shapes)


PAIRS = "--architecture pairformer"
SPLIT = "--tensor-model-parallel-size 2 --sequence-parallel"


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        *((model, 1, "--modern --normalization RMSNorm") for model in MODELS),
        ("msa", 4, f"{SPLIT} --context-parallel-size 2"),
        ("msa", 4, f"{PAIRS} --tensor-model-parallel-size 2 --context-parallel-size 2"),
    ],
)
def test_a_layer_is_one_compiled_call_each_way_and_new_shapes_compile_nothing(request, model, ranks, layout):
    flags = f"{request.getfixturevalue(f'small_{model}')} --num-layers {LAYERS} --micro-batch-size 4 {layout}"
    calls = LAYERS if PAIRS in layout else LAYERS + 1  # a Transformer's embedding has a norm and dropout
    for forward, backward, shapes in Job(ranks, count_calls, model, flags).results():
        assert forward == backward == calls and shapes > 4


def step_on_a_device_with_no_values(model, flags):
    """On `meta`, whatever would wait for a GPU raises: `item`, `tolist`, `nonzero`, and a copy to the host."""
    reads = []
    data.LateRead.__init__ = lambda self, tensor: reads.append(tensor.device.type)
    token_stage.choose_backend = lambda *_: "sdpa"
    aft_network.has_fused_kernel = lambda _: True
    fused._Launcher.launch = lambda *_, **__: None
    torch._fused_adamw_ = lambda *_, **__: None  # these two have no `meta` form; on a GPU they read nothing back
    speed.build_chunks = lambda *arguments: build_chunks(*arguments).to("meta")
    with alone(Grid(torch.device("meta"))):
        trainer, dataset = prepare(model, parse(model, flags.replace("--fp32", "")))
        batches = trainer.batches(dataset, batch_ranges(trainer.settings.length))
        for iteration in (1, 2):
            trainer.start_step(iteration, dataset, batches, stop=True)
    return reads


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("msa", "--bf16"),
        ("bert", "--fp16"),
        ("aft", "--bf16 --optimizer lamb"),
        ("msa", "--bf16 --modern"),
        ("msa", f"--bf16 {PAIRS}"),
    ],
)
def test_a_step_reads_nothing_from_the_device(request, model, flags):
    flags = f"{request.getfixturevalue(f'small_{model}')} --micro-batch-size 2 {flags}"
    assert Job(1, step_on_a_device_with_no_values, model, flags).results() == [["meta"] * 4]  # two late reads a step


def write_layers():
    from tests.rehearsal import h100

    return {name: [tuple(code) for code in codes] for name, codes in h100.write_layers().items()}


def test_an_h100_s_code_has_no_more_launches_than_the_docs_say_and_no_guard_on_the_token_count():
    pytest.importorskip("triton")
    (layers,) = Job(1, write_layers).results()
    launches = {name: [len(names) for names, _ in codes] for name, codes in layers.items()}
    assert all(np.less_equal(launches[name], LAUNCHES[name]).all() and min(launches[name]) > 5 for name in LAUNCHES), (
        launches
    )
    guards = [guard for codes in layers.values() for _, guards in codes for guard in guards]
    assert [guard for guard in guards if not re.search(HARMLESS, guard)] == []


@pytest.mark.parametrize(("model", "choice"), [*((model, "") for model in MODELS), ("msa", PAIRS)])
def test_compiled_training_follows_the_eager_run(request, model, choice, device, tmp_path):
    if device == "cpu" and (model != "msa" or choice):
        pytest.skip("on a CPU, one model stands for the others: compiling takes half a minute")
    small = request.getfixturevalue(f"small_{model}")
    flags = f"{small} {choice} --num-layers 2 --hidden-size 64 --micro-batch-size 4 --eval-iters 0"
    train(f"pretrain_{model}.py", tmp_path / "eager", flags, device=device)
    precision, tolerance = ("--bf16", 0.05) if device == "cuda" else ("--fp32", 1e-4)
    output = train(
        f"pretrain_{model}.py", tmp_path / "compiled", flags.replace("--fp32", precision), "--compile", device=device
    )
    assert ", compiled" in output
    assert curve(tmp_path / "compiled") == pytest.approx(curve(tmp_path / "eager"), abs=tolerance)
