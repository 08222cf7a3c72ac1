"""Starting, refusing, evaluating and recording a run."""

import csv
import importlib.util
import json
import os
import shutil

import pytest

from megalite import UserError, read_history
from megalite.config import Config
from megalite.config.command_line import parse_command_line
from megalite.training.job import explain_too_few_gpus
from tests.jobs import curve, saved_tensors, start, timeless, train

MSA = "pretrain_msa.py"


@pytest.fixture(scope="module")
def trained(small_msa, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    assert "starting anew" in train(MSA, run, small_msa, "--eval-interval 4 --save-interval 4")
    return run


@pytest.mark.parametrize(
    ("flags", "sizes", "parts"),
    [
        ("--data-path no/such.a3m", {"data": 2}, ["no/such.a3m", "no such file"]),
        ("--num-attention-heads 4", {"tensor": 3}, ["--num-attention-heads 4", "--tensor-model-parallel-size 3"]),
        ("--global-batch-size 3", {"data": 2}, ["--global-batch-size 3", "data-parallel size 2"]),
        ("--num-layers 1", {"pipeline": 2}, ["--num-layers 1", "fewer stages"]),
        ("--tensor-model-parallel-size 2", {}, ["torchrun --nproc_per_node=2"]),
        ("--hiden-size 8", {"data": 2}, ["did you mean --hidden-size?"]),
        ("--hidden-dropout 1", {}, ["--hidden-dropout is 1.0", "below 1"]),
        ("--load no/run", {}, ["no/run does not exist"]),
    ],
)
def test_bad_flags_get_one_message_before_any_training(small_msa, flags, sizes, parts):
    assert "iteration" not in start(MSA, small_msa, flags, **sizes).fails_with(*parts).output


def test_a_ragged_alignment_gets_one_message(tmp_path):
    (tmp_path / "ragged.a3m").write_text(">query\nMKVLW\n>short\nMKV\n")
    start(MSA, "--data-path", tmp_path, tensor=2).fails_with("ragged.a3m, line 3", "3 columns, but the first has 5")


@pytest.mark.parametrize(("gpus", "first"), [(1, "1 x.py --tensor-model-parallel-size 1"), (7, "6 x.py\n")])
def test_too_few_gpus_get_the_commands_that_work(gpus, first):
    message = explain_too_few_gpus(Config(world_size=8, tensor_model_parallel_size=2).freeze(), gpus, 8, ["x.py"])
    assert f"--nproc_per_node={first}" in message and "--nproc_per_node=8 x.py --device cpu" in message


def test_flags_win_over_a_preset_and_that_over_a_script_s_defaults():
    config = Config.of(
        parse_command_line(["--lr", "1", "--preset", "paper", "--lr", "2"], None, {"num_layers": 3, "seed": 5})
    )
    assert (config.lr, config.num_layers, config.seed, config.ffn_hidden_size) == (2, 12, 5, 3072)
    with pytest.raises(UserError, match="--bf16 and --fp32 exclude"):
        parse_command_line(["--bf16", "--fp32"])


def test_the_run_s_folder_has_its_records(trained):
    lines = read_history(trained)
    assert (trained / "latest_checkpointed_iteration.txt").read_text() == "12\n" and lines[-1]["split"] == "valid"
    assert {"lm loss", "masked accuracy", "grad norm", "learning rate", "tokens per second", "MFU"} <= lines[0].keys()
    with (trained / "metrics.csv").open() as file:
        assert [float(row["lm loss"]) for row in csv.DictReader(file)] == [line["lm loss"] for line in lines]
    assert json.loads((trained / "run.json").read_text())["layout"]["tensor"] == 1
    assert {file.suffix for file in (trained / "iter_0000012").iterdir()} == {".json", ".safetensors"}


def test_a_finished_run_is_left_as_it_is(trained, small_msa, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    assert "nothing is left to train" in train(MSA, run, small_msa)
    assert read_history(run) == read_history(trained)
    assert (run / "run.json").read_bytes() == (trained / "run.json").read_bytes()


def test_evaluation_scores_each_item_once_whatever_the_batch(trained, small_msa, tmp_path):
    train(MSA, tmp_path, small_msa, "--skip-train --global-batch-size 6 --load", trained, data=3)
    assert curve(tmp_path, split="valid")[12] == pytest.approx(curve(trained, split="valid")[12], abs=1e-5)
    assert not list(tmp_path.glob("iter_*"))


def test_finetuning_takes_the_weights_alone(trained, alignments, tmp_path):
    train(MSA, tmp_path, "--finetune --train-iters 0 --data-path", alignments, "--load", trained, tensor=2)
    theirs, ours = saved_tensors(trained, "model."), saved_tensors(tmp_path)
    assert all(ours[f"model.{name}"].equal(theirs[name]) and not ours[f"exp_avg.{name}"].any() for name in theirs)


def test_a_checkpoint_of_another_size_is_refused_with_both_values(trained, small_msa):
    start(MSA, small_msa, "--hidden-size 32 --load", trained).fails_with("--hidden-size is 16 there and 32 here")


def test_a_resumed_run_says_what_changed(trained, small_msa):
    job = start(MSA, small_msa, "--seed 9 --global-batch-size 2 --split 10,11,2 --load", trained / "iter_0000008")
    for change in ("--seed changed from 1234 to 9", "--global-batch-size changed from 4 to 2", "data changed from 14"):
        assert change in job.succeeds().output


def test_evaluation_takes_the_checkpoint_s_sampling_and_says_how_much_it_scored(trained, alignments, tmp_path):
    output = train(MSA, tmp_path, "--skip-train --split 14,7,2 --data-path", alignments, "--load", trained)
    assert curve(tmp_path, split="valid")[12] == pytest.approx(curve(trained, split="valid")[12], abs=1e-5)
    assert "--msa-shuffle True" in output and "9 of 23 items" in output


def test_extending_a_run_says_how_the_rate_jumps(trained, small_msa):
    output = start(MSA, small_msa, "--train-iters 14 --lr-plateau-factor 0.1 --load", trained).succeeds().output
    assert "the learning rate jumps from 0.00025 to 0.000429" in output
    assert "--lr-plateau-factor changed from 0.5 to 0.1" in output


def test_a_setting_that_is_misspelt_or_no_choice_is_refused(capsys):
    with pytest.raises(UserError, match="--bert-norm is 'Post', but must be one of post, pre"):
        Config(bert_norm="Post")
    with pytest.raises(UserError, match="Did you mean 'hidden_size'"):
        parse_command_line([], None, {"hiden_size": 8})
    assert parse_command_line([], None, {"colour": "red"}).extra == {"colour": "red"}
    assert "'colour', which megalite does not read" in capsys.readouterr().out


def test_epochs_are_counted_in_samples_when_the_batch_size_changes(alignments, tmp_path):
    flags = "--split 14,7,2 --epochs 3 --hidden-size 16 --num-layers 1 --data-path", alignments
    train(MSA, tmp_path, *flags, "--global-batch-size 2 --exit-interval 9")
    train(MSA, tmp_path, *flags, "--global-batch-size 7")
    assert json.loads((max(tmp_path.glob("iter_*")) / "state.json").read_text())["progress"]["samples"] == 42


def close_the_output():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)


def test_a_run_whose_reader_has_gone_saves_and_stops(small_msa, tmp_path):
    train(MSA, tmp_path, small_msa, "--train-iters 100000", patch=close_the_output)
    assert len(list(tmp_path.glob("iter_*"))) == 1 and not (tmp_path / "finished.txt").exists()


def test_an_epoch_is_each_item_once(alignments, tmp_path):
    flags = "--split 14,7,2 --epochs 2 --global-batch-size 4 --hidden-size 16 --data-path"
    train(MSA, tmp_path, flags, alignments, data=4)
    assert json.loads((tmp_path / "iter_0000008/state.json").read_text())["progress"]["samples"] == 28


def test_the_newest_checkpoints_and_the_best_are_kept(small_msa, tmp_path):
    flags = "--keep-checkpoints 2 --save-interval 1 --eval-interval 1 --lr 3 --lr-warmup-iters 400"
    train(MSA, tmp_path, small_msa, flags, "--train-iters 30 --lr-decay-style constant")
    losses = curve(tmp_path, split="valid")
    best = min(losses, key=losses.get)
    assert best < 29 and sorted(int(path.name[5:]) for path in tmp_path.glob("iter_*")) == [best, 29, 30]
    assert (tmp_path / "best_checkpointed_iteration.txt").read_text() == f"{best}\n"


def test_a_small_model_beats_the_column_profile_on_real_families(real_data, tmp_path):
    families = real_data / "protein/families"
    flags = "--num-layers 2 --hidden-size 64 --max-tokens 2048 --max-length 64 --msa-shuffle --lr 3e-3"
    paths = "--train-data-path", families / "train", "--valid-data-path", families / "valid"
    train(MSA, tmp_path, flags, "--train-iters 500 --hidden-dropout 0", *paths)
    assert curve(tmp_path, split="valid")[500] < 1.9


def test_a_script_s_help_has_only_its_own_flags(capsys):
    with pytest.raises(SystemExit):
        parse_command_line(["--help"], None, {"model_type": "aft"})
    text = capsys.readouterr().out
    assert "--aft-window" in text and not any(flag in text for flag in ("--max-aligns", "--mask-prob", "--pooling"))


def test_an_interleaved_schedule_refuses_a_micro_batch_count_by_name(small_msa):
    flags = "--num-layers 4 --num-layers-per-virtual-pipeline-stage 1 --global-batch-size 3"
    start(MSA, small_msa, flags, pipeline=2).fails_with("micro-batches (3 for each replica)", "2 stages")


@pytest.mark.skipif(importlib.util.find_spec("amp_C") is not None, reason="apex is installed")
def test_without_apex_its_flag_says_how_to_get_it(small_msa):
    start(MSA, small_msa, "--use-apex").fails_with("github.com/NVIDIA/apex", "another project")


def test_a_wsd_run_extended_from_before_its_decay_is_the_longer_run(small_msa, tmp_path):
    flags = small_msa, "--num-layers 1 --lr-decay-style WSD --eval-iters 0 --keep-checkpoints 1"
    train(MSA, tmp_path / "short", *flags, "--train-iters 10 --lr-warmup-fraction 0.2")
    assert sorted(path.name for path in (tmp_path / "short").glob("iter_*")) == ["iter_0000008", "iter_0000010"]
    train(MSA, tmp_path / "extended", *flags, "--train-iters 20 --load", tmp_path / "short/iter_0000008")
    train(MSA, tmp_path / "long", *flags, "--train-iters 20 --lr-warmup-iters 2")
    assert timeless(tmp_path / "extended") == timeless(tmp_path / "long")[8:]


def test_a_growing_batch_resumes_on_another_layout_and_ends_at_its_samples(small_msa, tmp_path):
    flags = small_msa.replace("--train-iters 12", "--train-samples 32 --rampup-batch-size 1 1 9 --num-layers 1")
    train(MSA, tmp_path / "whole", flags)
    train(MSA, tmp_path / "cut", flags, "--exit-interval 4", data=2)
    train(MSA, tmp_path / "cut", flags)
    assert curve(tmp_path / "cut") == pytest.approx(curve(tmp_path / "whole"), abs=1e-4)
    state = json.loads((max((tmp_path / "cut").glob("iter_*")) / "state.json").read_text())
    assert (state["iteration"], state["progress"]["samples"]) == (11, 1 + 1 + 1 + 2 + 2 + 3 + 5 * 4)


def test_another_optimizer_s_state_is_refused_by_name(trained, small_msa):
    start(MSA, small_msa, "--optimizer muon --load", trained).fails_with("--optimizer adam", "--finetune")
