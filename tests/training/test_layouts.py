"""Any layout is the same run: each is compared with one process."""

import functools

import pytest
import torch

from megalite import read_history
from megalite.mpu import mappings
from megalite.optim import buckets
from megalite.specs import built_in_specs
from tests.jobs import curve, saved_tensors, timeless, train

STEPS = 6
SHARDED, RECOMPUTED = "--use-distributed-optimizer", "--recompute-activations"
SEQUENCE, INTERLEAVED = "--sequence-parallel", "--num-layers-per-virtual-pipeline-stage 1"
BOTH = f"{SHARDED} {RECOMPUTED}"
BLOCKS = "--optimizer muon --normalization RMSNorm --swiglu --disable-bias-linear --untie-embeddings-and-output-weights"
ATTENTION = "--qk-layernorm --position-embedding-type rope"
PAIRS = "--architecture pairformer"
MODELS = {  # the script, the fixture with its flags, and more flags
    "msa": ("pretrain_msa.py", "small_msa", ""),
    "modern": ("pretrain_msa.py", "small_msa", f"--modern {BLOCKS} {ATTENTION} --relative-position-bias"),
    "pairformer": ("pretrain_msa.py", "small_msa", f"{PAIRS} --optimizer muon"),
    "bert": ("pretrain_bert.py", "small_bert", ""),
    "rotary": ("pretrain_bert.py", "small_bert", "--modern --qk-layernorm --token-dropout"),
    "simple": ("pretrain_aft.py", "small_aft", f"--modern {BLOCKS} --aft-variant simple --score-reply-only"),
    "local": ("pretrain_aft.py", "small_aft", "--frequency-penalty 0.5"),
    "full": ("pretrain_aft.py", "small_aft", "--aft-variant full --optimizer lamb"),
    "classifier": ("finetune_classifier.py", "small_classifier", "--optimizer lamb --class-weights"),
    "regression": ("finetune_classifier.py", "small_tuning", "--label-column weight charge --lora-rank 2 --swiglu"),
    "multilabel": ("finetune_classifier.py", "small_tuning", "--label-column a b --pooling mean --optimizer muon"),
    "token": ("finetune_classifier.py", "small_tuning", "--label-column states --class-weights"),
    "msa-token": ("finetune_classifier.py", "small_msa_tuning", "--label-column states --lora-rank 3"),
    "msa-regression": ("finetune_classifier.py", "small_msa_tuning", "--label-column charge --pooling mean"),
    "unbiased": ("pretrain_msa.py", "small_msa", f"{PAIRS} --no-query-bias"),
    "pair-tuned": ("finetune_classifier.py", "small_msa_tuning", f"{PAIRS} --label-column charge --lora-rank 2"),
}


def layout(tensor=1, pipeline=1, data=1, micro=1, flags="", context=1):
    options = {"sharded": SHARDED, "recomputed": RECOMPUTED, "sequence": SEQUENCE, "interleaved": INTERLEAVED}
    name = [f"{tensor}x{pipeline}x{data}-micro{micro}", *(name for name, flag in options.items() if flag in flags)]
    sizes = {"tensor": tensor, "pipeline": pipeline, "data": data, "context": context}
    layers = 4 if pipeline > 2 or INTERLEAVED in flags else 2
    return "-".join(name + [f"context{context}"] * (context > 1)), layers, sizes, f"--micro-batch-size {micro} {flags}"


EVERY_LAYOUT = [
    layout(micro=4),
    layout(micro=3, flags=BOTH),  # a shorter last micro-batch
    layout(tensor=2),
    layout(tensor=4, micro=4, flags=RECOMPUTED),
    layout(pipeline=2, flags=RECOMPUTED),
    layout(pipeline=3),  # does not divide the layers
    layout(pipeline=4, micro=4),  # fewer micro-batches than stages
    layout(data=2, micro=4),
    layout(data=2, flags=SHARDED),
    layout(data=4),
    layout(data=4, micro=4, flags=BOTH),
    layout(2, 2, 2),
    layout(2, 2, 2, micro=4, flags=BOTH),
    layout(tensor=4, micro=3, flags=SEQUENCE),
    layout(context=3, micro=2),  # some alignments have fewer rows, or columns, than that
    layout(pipeline=2, flags=INTERLEAVED),
    layout(2, 2, context=2, micro=2, flags=f"{BOTH} {SEQUENCE} {INTERLEAVED}"),
    layout(pipeline=2, data=2, context=2, flags=f"{SHARDED} {INTERLEAVED}"),
]
FEW_LAYOUTS = [layout(4, micro=3), layout(2, 2, 2, flags=f"{BOTH} {SEQUENCE} {INTERLEAVED}")]


class Runs:
    """One model's runs, and the single-process run that they must match."""

    def __init__(self, script, flags, device, folder):
        self.script, self.device, self.folder = script, device, folder
        self.flags = f"{flags} --train-iters {STEPS} --eval-interval {STEPS}"

    def train(self, run, flags="", **options):
        return train(self.script, run, self.flags, flags, device=self.device, **options)

    @functools.cached_property
    def reference(self):
        self.train(self.folder, "--save-interval 1")
        return self.folder

    def check(self, run):
        ours, theirs = timeless(run), timeless(self.reference)
        assert len(curve(run, "grad norm")) == STEPS and [line.keys() for line in ours] == [
            line.keys() for line in theirs
        ]
        for line, expected in zip(ours, theirs, strict=True):
            for name, value in expected.items():
                tolerance = {"rel": 1e-3} if name in ("grad norm", "rmse") else {"abs": 1e-4}
                assert line[name] == pytest.approx(value, **tolerance), (name, line["iteration"])

    def check_gradients(self, run):
        """After one step, the optimizer's first moment is a share of the clipped gradient, in global coordinates."""
        ours, theirs = (
            saved_tensors(folder / "iter_0000001", "exp_avg.") | saved_tensors(folder / "iter_0000001", "momentum.")
            for folder in (run, self.reference)
        )
        assert ours.keys() == theirs.keys()
        for name, expected in theirs.items():
            assert (ours[name] - expected).norm() <= 1e-4 * expected.norm() + 1e-8, name


@pytest.fixture(scope="module")
def runs_of(request, device, tmp_path_factory):
    @functools.cache
    def runs(model, layers=2):
        script, fixture, flags = MODELS[model]
        flags = f"{request.getfixturevalue(fixture)} {flags} --num-layers {layers}"
        if model == "classifier":  # with two stages, all of the first
            flags += f" --frozen-layers {layers // 2}"
        return Runs(script, flags, device, tmp_path_factory.mktemp(model))

    return runs


LAYOUTS = {"msa": EVERY_LAYOUT, "modern": [layout(2, data=2, micro=2), *EVERY_LAYOUT[-2:]]}
LAYOUTS |= dict.fromkeys(("regression", "multilabel", "token"), FEW_LAYOUTS[1:])
LAYOUTS |= {"msa-token": EVERY_LAYOUT[-2:-1], "msa-regression": [layout(2, data=2, micro=2, context=2)]}
LAYOUTS["pairformer"] = [layout(4, micro=3), layout(context=3, micro=2), layout(2, 2, 2), EVERY_LAYOUT[-2]]
LAYOUTS |= dict.fromkeys(("unbiased", "pair-tuned"), (layout(2, 2, context=2, micro=2),))
CASES = [(model, *one) for model in MODELS for one in LAYOUTS.get(model, FEW_LAYOUTS)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def test_losses_norms_and_every_gradient_are_one_process_s(runs_of, case, tmp_path):
    model, _, layers, sizes, flags = case
    runs = runs_of(model, layers)
    if runs.device == "cuda" and not (
        sizes["tensor"] == 2 and INTERLEAVED in flags and model in ("msa", "pairformer", "bert", "local")
    ):
        pytest.skip("on a GPU, each model's layout with every option stands for the others")
    runs.train(tmp_path, f"{flags} --save-interval 1", **sizes)
    runs.check(tmp_path)
    runs.check_gradients(tmp_path)


def test_every_built_in_model_is_among_those_compared():
    assert {f"{spec.script}.py" for spec in built_in_specs()} == {script for script, _, _ in MODELS.values()}


def drop_the_tensor_all_reduce_of_backward():
    mappings.copy_to_tensor_model_parallel_region.__code__ = (lambda x: x).__code__


def drop_the_data_all_reduce():
    buckets.Bucket.start_reduction = lambda self: None


def drop_the_tied_all_reduce():
    finish = buckets.Bucket.finish_reduction

    def untied(self):
        self.tied = False
        finish(self)

    buckets.Bucket.finish_reduction = untied


@pytest.mark.parametrize("device", ["cpu"], scope="session")
@pytest.mark.parametrize(
    ("axis", "patch"),
    [
        ("tensor", drop_the_tensor_all_reduce_of_backward),
        ("data", drop_the_data_all_reduce),
        ("pipeline", drop_the_tied_all_reduce),
    ],
)
def test_the_checks_fail_when_an_all_reduce_is_taken_out(runs_of, axis, patch, tmp_path):
    runs = runs_of("msa")
    runs.train(tmp_path, "--save-interval 1", patch=patch, **{axis: 2})
    for check in (runs.check, runs.check_gradients):
        with pytest.raises(AssertionError):
            check(tmp_path)


@pytest.mark.parametrize("device", ["cpu"], scope="session")
@pytest.mark.parametrize("model", list(MODELS)[:-6])  # the others have no state of their own
def test_a_run_resumed_on_a_second_and_a_third_layout_is_the_unbroken_run(runs_of, model, tmp_path):
    runs = runs_of(model, 4)
    runs.train(tmp_path, f"--exit-interval 2 {SHARDED} {SEQUENCE}", tensor=2, data=2)
    assert "resumed from" in runs.train(tmp_path, "--exit-interval 2 --micro-batch-size 2", pipeline=3)
    third = {"context": 2} if model in ("msa", "modern", "pairformer") else {"data": 2}
    assert "at iteration 4" in runs.train(tmp_path, f"{SHARDED} {INTERLEAVED}", pipeline=2, **third)
    runs.check(tmp_path)


@pytest.mark.parametrize("device", ["cpu"], scope="session")
def test_on_an_unchanged_layout_a_resumed_run_is_the_same_bit_for_bit(runs_of, tmp_path):
    runs, flags = runs_of("msa"), f"{SHARDED} --log-interval 3"
    runs.train(tmp_path / "whole", flags, pipeline=2, data=2)
    runs.train(tmp_path / "cut", f"{flags} --exit-interval 4", pipeline=2, data=2)
    runs.train(tmp_path / "cut", flags, pipeline=2, data=2)
    assert [line for line in timeless(tmp_path / "cut")] == timeless(tmp_path / "whole")
    whole, cut = saved_tensors(tmp_path / "whole"), saved_tensors(tmp_path / "cut")
    assert all(torch.equal(whole[name], cut[name]) for name in whole)


def test_fp16_skips_a_step_on_all_ranks_and_the_schedule_waits(runs_of, tmp_path):
    flags = "--fp16 --initial-loss-scale 4194304 --loss-scale-window 100 --lr-warmup-iters 10 --lr 0.001"
    runs = runs_of("msa")
    words = runs.flags.replace("--fp32", "") + " --train-iters 12"
    for _ in range(2):
        train(runs.script, tmp_path, words, flags, SHARDED, "--exit-interval 6", pipeline=2, data=2, device=runs.device)
    scale, steps = 4194304, 0
    for line in (line for line in read_history(tmp_path) if line["split"] == "train"):
        assert line["learning rate"] == pytest.approx(0.001 * min(10, steps + 1) / 10)
        scale, steps = (scale / 2, steps) if "skipped steps" in line else (scale, steps + 1)
        assert line["loss scale"] == scale
    assert 0 < steps < 12


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_half_precision_follows_fp32(runs_of, precision, tmp_path):
    runs = runs_of("msa")
    flags = runs.flags.replace("--fp32", f"{precision} --initial-loss-scale 256")
    train(runs.script, tmp_path, flags, device=runs.device)
    assert curve(tmp_path) == pytest.approx(curve(runs.reference), abs=0.03)
    assert {tensor.dtype for tensor in saved_tensors(tmp_path).values()} == {torch.float32}
