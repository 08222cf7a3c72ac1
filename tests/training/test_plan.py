"""`megalite plan` against what real steps send and hold."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.memory import PeakMemory, step_of
from megalite.mpu.grid import get_grid
from megalite.nn.footprint import ring_bytes as ring
from megalite.specs import find_spec
from megalite.training.plan import estimate_cost
from tests.jobs import Job

MSA = (
    "pretrain_msa --max-length 32 --max-tokens 512 --max-position-embeddings 32 --max-aligns 16 --max-row-embeddings 16"
)
PAIRS = f"{MSA} --architecture pairformer"
BERT, AFT = "pretrain_bert --seq-length 96 --bert-no-binary-head", "pretrain_aft --seq-length 192"
TENSOR, PIPELINE, CONTEXT = (f"--{name}-parallel-size 2" for name in ("tensor-model", "pipeline-model", "context"))
SHARDED, RECOMPUTED, SEQUENCE = "--use-distributed-optimizer", "--recompute-activations", "--sequence-parallel"
INTERLEAVED = "--num-layers-per-virtual-pipeline-stage 1"
BLOCKS = "--normalization RMSNorm --qk-layernorm --untie-embeddings-and-output-weights --position-embedding-type rope"
CASES = {
    1: [
        MSA,
        f"{MSA} --micro-batch-size 4 {RECOMPUTED}",
        BERT,
        AFT,
        f"{MSA} {BLOCKS}",
        f"{BERT} {BLOCKS}",
        f"{MSA} --modern",
        f"{BERT} --modern",
        PAIRS,
        f"{PAIRS} --max-aligns 4 --no-query-bias {RECOMPUTED}",
    ],
    2: [f"{MSA} {flags}" for flags in ("", SHARDED, TENSOR, f"{TENSOR} {RECOMPUTED}", PIPELINE, CONTEXT)]
    + [
        f"{MSA} {TENSOR} {SEQUENCE}",
        f"{MSA} {PIPELINE} {INTERLEAVED}",
        f"{BERT} {TENSOR}",
        f"{AFT} {PIPELINE}",
        f"{MSA} {BLOCKS} {TENSOR}",
        f"{MSA} --modern",
        f"{MSA} --modern {TENSOR}",
        *(f"{PAIRS} {flags}" for flags in (TENSOR, f"{TENSOR} {RECOMPUTED}", PIPELINE, CONTEXT)),
    ],
    8: [
        f"{MSA} {TENSOR} {PIPELINE}",
        f"{MSA} {TENSOR} {PIPELINE} {CONTEXT} {SHARDED} {RECOMPUTED} {SEQUENCE} {INTERLEAVED} --micro-batch-size 2",
        f"{PAIRS} {TENSOR} {PIPELINE} {CONTEXT} {SHARDED} {RECOMPUTED} {INTERLEAVED} --micro-batch-size 2",
        f"{BERT} {TENSOR} {PIPELINE} {SHARDED} {SEQUENCE}",
        f"{AFT} {TENSOR} {PIPELINE} {SHARDED} {RECOMPUTED}",
    ],
}


class Wire(TorchDispatchMode):
    """Counts what each collective sends from this rank on a ring, but for the scalars and the headers."""

    sent = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "c10d":
            tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
            group = dist.ProcessGroup.unbox(next(one for one in arguments if isinstance(one, torch.ScriptObject)))
            name, size, ranks = function.__name__, max(tensor.nbytes for tensor in tensors), group.size()
            if tensors[0].dtype != torch.float32 or "recv" in name:
                pass
            elif "alltoall" in name:
                self.sent += tensors[1].nbytes - arguments[4][group.rank()] * tensors[1][0].nbytes
            else:
                self.sent += (
                    size if "send" in name or "broadcast" in name else ring(size, ranks) * (1 + ("allreduce" in name))
                )
        return function(*arguments, **options or {})


def measure(cases):
    results = []
    for case in cases:
        script, *flags = f"{case} --num-layers 4 --hidden-size 64 --global-batch-size 4 --device cpu".split()
        with PeakMemory() as memory:
            config, step = step_of(script, flags)
            memory.reset()
            with Wire() as wire:
                step()
        grid = get_grid()
        if grid.tensor.rank == grid.copies.rank == 0:
            cost = estimate_cost(find_spec(config.model_type), config, [grid.pipeline.rank])
            results.append((case, wire.sent, sum(cost.sent.values()), memory.peak, cost.memory))
    return results


@pytest.mark.parametrize("ranks", CASES)
def test_the_bytes_sent_are_exact_and_the_memory_is_within_15_percent(ranks):
    results = [one for part in Job(ranks, measure, CASES[ranks]).results() for one in part]
    assert len(results) >= len(CASES[ranks])
    assert [one for one in results if one[1] != one[2] or abs(one[4] / one[3] - 1) > 0.15] == []


def test_it_ranks_the_layouts_that_fit(megalite):
    lines = megalite("plan", "--preset", "1b", "--gpus", 4, "--gpu-memory", 24, "--global-batch-size", 16).splitlines()
    memories, seconds = ([float(line.split()[place]) for line in lines[2:-1]] for place in (6, 11))
    assert "948,5" in lines[0] and max(memories) < 24 and seconds == sorted(seconds) and len(seconds) > 2
    megalite("plan", "--preset", "1b", "--gpus", 1, "--gpu-memory", 8, fails=["no layout fits"])


def test_it_counts_the_named_tokenizer_s_vocabulary(megalite):
    esm_2 = "--num-layers 33 --hidden-size 1280 --num-attention-heads 20 --bert-norm pre --position-embedding-type rope"
    assert "bert: 651," in megalite(
        "plan", "--model", "bert", "--tokenizer-type", "Protein", *esm_2.split(), "--gpus", 1
    )


def test_it_proposes_a_larger_micro_batch_for_small_samples_unless_one_is_given(megalite):
    flags = "plan", "--preset", "base", "--gpus", 2, "--global-batch-size", 256
    assert "--micro-batch-size" in megalite(*flags).splitlines()[-1]
    assert "--micro-batch-size" not in megalite(*flags, "--micro-batch-size", 1).splitlines()[-1]
