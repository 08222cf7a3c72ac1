"""Has Inductor write an H100's code on a machine with no GPU. `python -m tests.rehearsal.h100` lists the launches.

A layer is traced on the CPU. Its forward and backward graphs are then told that their tensors are on a GPU, and are
lowered as far as source code. This changes PyTorch's private state for good, so it needs a process of its own.
"""

import math
import re
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, scheduler
from torch._inductor.graph import GraphLowering
from torch.utils import _triton
from torch.utils._pytree import tree_leaves

from megalite.config import Config
from megalite.kernels import compiler, tied_rows
from megalite.model import AFTStage, BertStage, MSAStage, PairformerStage
from megalite.model.aft import network as aft_network
from megalite.model.msa.plain import PlainLayer
from megalite.model.pairformer.context import Tracks
from megalite.model.pairformer.settings import PRESETS
from megalite.nn import token_stage

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")
LAUNCH = re.compile(r"\b(triton_[a-z]{3})\w*\.run\(|extern_kernels\.(\w+)\(|torch\.ops\.(?:aten|megalite)\.(\w+)\.")


class Code(NamedTuple):
    launches: list[str]
    guards: list[str]


def become_an_h100():
    properties = SimpleNamespace(
        name="NVIDIA H100",
        gcnArchName="",
        major=9,
        minor=0,
        warp_size=32,
        multi_processor_count=132,
        regs_per_multiprocessor=1 << 16,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=227 << 10,
        shared_memory_per_multiprocessor=228 << 10,
        L2_cache_size=50 << 20,
        total_memory=80 << 30,
    )
    backend = triton.compiler.make_backend(triton.backends.compiler.GPUTarget("cuda", 90, 32))

    def answer(owners, **values):
        for owner in owners:
            for name in values.keys() & set(dir(owner)):
                setattr(owner, name, mock.Mock(return_value=values[name]))

    answer(
        [torch.cuda, CudaInterface, CudaInterface.Worker],
        current_device=0,
        get_device_name=properties.name,
        get_device_properties=properties,
        get_device_capability=(9, 0),
        get_compute_capability=90,
        is_bf16_supported=True,
    )
    answer([_triton, scheduler], has_triton=True, triton_backend=backend, triton_hash_with_backend="")
    answer([tied_rows], column_multiple=8)
    answer([token_stage], choose_backend="flash")
    answer([aft_network], has_fused_kernel=True)
    torch._inductor.config.load_config({"force_disable_caches": True, "shape_padding": False, "compile_threads": 1})
    torch._functorch.config.force_non_lazy_backward_lowering = True


def write_code(call, options):
    """`call(compile)` must call a function that it has compiled with `compile`. Forward's code, then backward's."""
    codes = []

    def read_source(lowering):
        body = lowering.codegen()[0].value.partition("def call(")[2].partition("\ndef ")[0]
        lines = [line for line in body.splitlines() if not line.lstrip().startswith(("#", "assert"))]
        launches = ["".join(groups) for line in lines for groups in LAUNCH.findall(line)]
        codes.append(Code(launches, [str(guard.expr) for guard in lowering.sizevars.shape_env.guards]))
        vars(lowering).update(cache_key="", cache_path=__file__, cache_linemap=[])
        return SimpleNamespace(call=print, runner=None, key="", __file__=__file__)

    def move(graph, inputs, device):
        for node in graph.graph.nodes:
            if node.kwargs.get("device"):
                node.update_kwarg("device", device)
        for value in tree_leaves((inputs, [node.meta.get("val") for node in graph.graph.nodes])):
            if isinstance(value, torch._subclasses.FakeTensor):
                value.fake_device = device
        graph.recompile()

    def lower(graph, inputs, **settings):
        move(graph, inputs, GPU)
        with torch.no_grad():
            lowered = compile_fx.compile_fx_inner(graph, inputs, **settings)
        move(graph, inputs, CPU)
        return lowered

    def backend(graph, inputs):
        with torch._inductor.config.patch(options), mock.patch.object(GraphLowering, "compile_to_module", read_source):
            compile_fx.compile_fx(graph, inputs, inner_compile=lower)
        return lambda *_: [None] * len(graph.graph.output_node().args[0])  # nothing can run

    call(lambda function: torch.compile(function, fullgraph=True, backend=backend))
    torch._dynamo.reset()
    return codes


def make_config(dropout):
    sizes = {"num_layers": 1, "hidden_size": 768, "num_attention_heads": 12, "padded_vocab_size": 32}
    return Config(**sizes, hidden_dropout=dropout, seq_length=1024)


def write_our_layer(stage, shapes, dropout):
    model = stage(config=make_config(dropout)).bfloat16()
    context = model.context(shapes, CPU)
    tokens = sum(map(math.prod, shapes))
    return write_stage(model, make_states(tokens, 768), context)


def write_pairformer_layer():
    model = PairformerStage(config=Config(**PRESETS["pairformer"] | {"num_layers": 1})).bfloat16()
    model.layers["0"].final = None  # as in any layer but the last
    tracks = Tracks(make_states(64 * 250, 464), make_states(250 * 250, 256))
    return write_stage(model, tracks, model.context([(64, 251)], CPU))


def make_states(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def write_stage(model, x, context):
    def call(compile):
        with mock.patch.multiple(compiler, _compile=compile, _enabled=True):
            model.run_layers(x, context)

    return write_code(call, compiler.INDUCTOR_OPTIONS)


def write_plain_layer():
    layer = PlainLayer(make_config(0.0).freeze().network).bfloat16()
    x = make_states(256, 64, 768)
    return write_code(lambda compile: compile(layer)(x), {})


def write_layers():
    become_an_h100()
    return {
        "plain": write_plain_layer(),
        "msa": write_our_layer(MSAStage, [(64, 250)], 0.0),
        "msa with dropout": write_our_layer(MSAStage, [(64, 250)], 0.1),
        "bert with dropout": write_our_layer(BertStage, [(512,), (300,)] * 16, 0.1),
        "aft with dropout": write_our_layer(AFTStage, [(1024,)] * 16, 0.1),
        "pairformer": write_pairformer_layer(),
    }


if __name__ == "__main__":
    for name, codes in write_layers().items():
        for direction, code in zip(("forward", "backward"), codes, strict=True):
            print(f"{name} {direction}: {len(code.launches)} launches:", *code.launches, "\n  guards:", code.guards)
