"""Scripts that were written for Megatron, and modules of the user's own."""

import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples import megatron_bert
from megalite import get_args, model, mpu
from megalite.data import dataset_utils
from megalite.training import pretrain
from tests.jobs import Job, curve, start, train

SCRIPT = "examples/megatron_style.py"


@pytest.fixture(scope="module")
def reference(small_msa, device, tmp_path_factory):
    run = tmp_path_factory.mktemp("megatron")
    output = train(SCRIPT, run, small_msa, "--fake-input --num-layers 4 --train-iters 6", device=device)
    assert "done after 6 steps, with 32 tokens" in output and "batch-generator" in output
    return run


@pytest.mark.parametrize("sizes", [{"tensor": 2}, {"pipeline": 4}, {"data": 4}], ids=str)
def test_the_script_gives_one_process_s_losses_with_dropout_on(reference, small_msa, device, sizes, tmp_path):
    train(SCRIPT, tmp_path, small_msa, "--fake-input --num-layers 4 --train-iters 6", device=device, **sizes)
    for split in ("train", "valid"):
        assert curve(tmp_path, split=split) == pytest.approx(curve(reference, split=split), abs=1e-4)


def test_with_one_alignment_a_step_it_is_our_own_script_s_run(small_msa, tmp_path):
    for script in (SCRIPT, "pretrain_msa.py"):
        train(script, tmp_path / script, small_msa, "--global-batch-size 1 --max-length 10")
    assert curve(tmp_path / SCRIPT) == pytest.approx(curve(tmp_path / "pretrain_msa.py"), abs=1e-5)


def test_it_trains_on_generated_data_and_says_so():
    assert "GENERATED" in start(SCRIPT, "--train-iters 2 --eval-iters 1").succeeds().output


def test_it_trains_on_a_bare_pair_of_protein_msa_s_files(alignments, megalite, tmp_path):
    megalite("preprocess", "--input", alignments, "--output-prefix", tmp_path / "set")
    for ending in ("json", "names"):
        (tmp_path / f"set_text_document.{ending}").unlink()
    assert "done after 2" in start(SCRIPT, "--train-iters 2 --data-path", tmp_path / "set").succeeds().output


def test_saved_attention_is_the_same_on_any_layout(small_msa, tmp_path):
    train("pretrain_msa.py", tmp_path / "run", small_msa)
    flags = small_msa, "--attention-save --eval-max-length 26 --load", tmp_path / "run"
    assert "skipping 2 alignments" in train("pretrain_msa.py", tmp_path / "one", *flags)
    train(SCRIPT, tmp_path / "eight", *flags, tensor=2, pipeline=2, data=2)
    files = sorted((tmp_path / "one/attention").iterdir())
    assert [file.name for file in files] == sorted(file.name for file in (tmp_path / "eight/attention").iterdir())
    for file in files:
        one, eight = np.load(file), np.load(tmp_path / "eight/attention" / file.name)
        columns = len(str(one["query"])) + 1
        assert one["name"] == file.stem and one["query"] == eight["query"]
        assert one["attention"].shape == (2, 4, columns, columns)
        np.testing.assert_allclose(one["attention"].sum(-1), 1, atol=1e-5)
        np.testing.assert_allclose(one["attention"], eight["attention"], atol=1e-5)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(4), nn.Dropout(0.1)
        self.up = mpu.ColumnParallelLinear(4, 16, gather_output=False)
        self.down = mpu.RowParallelLinear(16, 1, input_is_parallel=True)

    def forward(self, x):
        return self.down(self.up(self.dropout(self.norm(x)))[0].tanh())[0].squeeze(-1)


def own_module(flags):
    def forward_step(data_iterator, network, _):
        x = mpu.broadcast_data(["x"], data_iterator and next(data_iterator), torch.float32)["x"]
        loss = F.mse_loss(network(x), get_args().slope * (x[:, 0] - x[:, 1]))
        return loss, {"error": loss}

    def more_flags(parser):
        parser.add_argument("--slope", type=float, default=1.0)

    def datasets(_):
        return [{"x": x} for x in torch.randn(50, 4)], None, None

    pretrain(datasets, Regression, forward_step, more_flags, {"lr": 0.03, "micro_batch_size": 8}, argv=flags.split())


def test_a_module_of_the_user_s_own_trains_and_resumes_on_another_layout(tmp_path):
    flags = "--train-iters 40 --slope 0.5 --device cpu --save"
    Job(1, own_module, f"{flags} {tmp_path}/whole").succeeds()
    Job(2, own_module, f"{flags} {tmp_path}/cut --tensor-model-parallel-size 2 --exit-interval 15").succeeds()
    Job(1, own_module, f"{flags} {tmp_path}/cut").succeeds()
    errors = curve(tmp_path / "whole", "error")
    assert errors[40] < 0.7 * errors[10] and curve(tmp_path / "cut", "error") == pytest.approx(errors, abs=1e-5)


def bert_in_the_earlier_convention(argv):
    def model_provider():
        first, last = mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage()
        kinds = {(True, True): "", (True, False): "FirstStage", (False, True): "LastStage"}
        return getattr(model, f"BertModel{kinds[first, last]}")(num_tokentypes=2)

    def datasets(sizes):
        args = get_args()
        return dataset_utils.build_train_valid_test_datasets(args.data_path, "mmap", args.split, sizes, seed=args.seed)

    def forward_step(data_iterator, stage, input_tensor):
        batch = megatron_bert.draw_batch(data_iterator)
        x = batch["text"] if input_tensor is None else input_tensor
        output = stage(x, batch["padding_mask"], tokentype_ids=batch["types"], lm_labels=batch["labels"])
        return megatron_bert.compute_loss(batch, output) if mpu.is_pipeline_last_stage() else output

    pretrain(datasets, model_provider, forward_step, argv=argv.split())


def test_bert_in_either_convention_learns_sentence_order_alike_on_any_layout(small_bert, tmp_path):
    flags = f"{small_bert} --num-layers 2 --micro-batch-size 2 --train-iters 4 --eval-iters 1 --device cpu"
    cut = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    train("examples/megatron_bert.py", tmp_path / "one", flags)
    train("examples/megatron_bert.py", tmp_path / "later", flags, tensor=2, pipeline=2, data=2)
    Job(4, bert_in_the_earlier_convention, f"{flags} {cut} --save {tmp_path}/earlier").succeeds()
    assert json.loads((tmp_path / "earlier/run.json").read_text())["recipe"]["sentence_task"] == "sop"
    for name, split, run in itertools.product(("lm loss", "sop loss"), ("train", "valid"), ("later", "earlier")):
        expected = curve(tmp_path / "one", name, split)
        assert expected and curve(tmp_path / run, name, split) == pytest.approx(expected, abs=1e-4)
    assert "sop loss" not in train("examples/megatron_bert.py", tmp_path / "plain", flags, "--bert-no-binary-head")
