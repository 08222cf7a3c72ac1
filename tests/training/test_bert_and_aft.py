"""What is BERT's own and AFT's own in a run."""

import json
import math

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from megalite import get_args, load_model, mpu, read_history
from megalite.config.command_line import parse_command_line
from megalite.data import aft_dataset, bert_dataset
from megalite.model import AFTModel, BertModelFirstStage, BertModelLastStage
from megalite.optim.schedule import Schedule
from megalite.training import pretrain
from tests.jobs import Job, curve, start, timeless, train

BERT, AFT = "pretrain_bert.py", "pretrain_aft.py"


def test_records_with_a_planted_rule_train_with_head_size_11(records, tmp_path):
    flags = "--num-layers 2 --hidden-size 44 --seq-length 24 --micro-batch-size 32 --epochs 4 --lr 2e-3 --split 4,1"
    train(BERT, tmp_path, flags, "--mask-prob 0.05 --data-path", records, pipeline=2)
    assert curve(tmp_path, "sentence accuracy", "valid")[160] > 0.9


def test_a_corpus_that_bert_cannot_use_gets_its_cause(megalite, tmp_path):
    (tmp_path / "lines.txt").write_text("One sentence.\n\nAnother one.\n\nA third.\n\nThe last.\n")
    flags = "--tokenizer-type Character --data-path", tmp_path / "lines.txt"
    start(BERT, *flags).fails_with("has one sentence", "--bert-no-binary-head")
    start(BERT, *flags, "--sentence-task label").fails_with("needs records with a label")
    (tmp_path / "ids.txt").write_text("1 2 3\n\n4 99 5\n")
    flags = "--tokenizer-type NullTokenizer --data-path", tmp_path / "ids.txt"
    start(BERT, *flags, "--vocab-size 50").fails_with("ids.txt, line 3: token 2 is outside the vocabulary")
    start(BERT, *flags, "--vocab-size 100 --split 1,1,1").fails_with("leaves the test split empty")


def megatron_style(model, flags):
    def datasets(sizes):
        args = get_args()
        if model == "aft":
            return aft_dataset.build_train_valid_test_datasets(
                args.data_path, "mmap", args.split, sizes, args.seq_length, args.seed, True
            )
        return bert_dataset.build_train_valid_test_datasets(
            args.data_path, "mmap", args.split, sizes, args.seq_length, binary_head=True
        )

    def bert_step(data_iterator, stage, hidden):
        keys = ["text", "types", "labels", "loss_mask", "padding_mask", "is_random"]
        batch = mpu.broadcast_data(keys, data_iterator and next(data_iterator), torch.int64)
        if hidden is None:
            return stage(batch["text"], batch["padding_mask"], tokentype_ids=batch["types"])
        losses, logits = stage(hidden, batch["padding_mask"], lm_labels=batch["labels"])
        loss = losses.sum() / batch["loss_mask"].sum()
        return loss + torch.nn.functional.cross_entropy(logits, batch["is_random"]), {"lm loss": loss}

    def aft_step(data_iterator, stage, _):
        batch = mpu.broadcast_data(
            ["tokens", "labels", "loss_mask"], data_iterator and next(data_iterator), torch.int64
        )
        loss = stage(batch["tokens"], labels=batch["labels"]).sum() / batch["loss_mask"].sum()
        return loss, {"lm loss": loss}

    def bert():
        return BertModelFirstStage(2) if mpu.is_pipeline_first_stage() else BertModelLastStage(2, add_binary_head=True)

    functions = (AFTModel, aft_step) if model == "aft" else (bert, bert_step)
    pretrain(datasets, *functions, args_defaults={"lr": 1e-3}, argv=flags.split())


@pytest.mark.parametrize(("model", "axis"), [("bert", "pipeline"), ("aft", "tensor")])
def test_megatron_s_padded_calls_give_our_own_script_s_run(request, model, axis, tmp_path):
    flags = f"{request.getfixturevalue(f'small_{model}')} --micro-batch-size 4 --lr 1e-3 --device cpu"
    flags += " --max-position-embeddings 160"
    train(f"pretrain_{model}.py", tmp_path / "ours", flags)
    Job(2, megatron_style, model, f"{flags} --{axis}-model-parallel-size 2 --save {tmp_path}/theirs").succeeds()
    assert curve(tmp_path / "theirs") == pytest.approx(curve(tmp_path / "ours"), abs=1e-4)


@pytest.fixture(scope="module")
def dialogue(small_aft, tmp_path_factory):
    run = tmp_path_factory.mktemp("dialogue")
    flags = small_aft.replace("--train-iters 12", "--epochs 3") + " --tokenizer-type Codes --seq-length 32 --lr 0.02"
    return run, flags, train(AFT, run, flags, "--sample-interval 20")


def test_each_epoch_has_a_checkpoint_and_a_mean_loss(dialogue):
    run, _, output = dialogue
    assert "epoch 2, batch 3/13" in output and "epoch's mean lm loss" in output
    assert (
        sorted(int(path.name[5:]) for path in run.glob("iter_*")) == list(curve(run, "epoch", "epoch")) == [13, 26, 39]
    )
    assert curve(run, split="epoch")[26] == pytest.approx(
        np.mean([curve(run)[step] for step in range(14, 27)]), rel=0.03
    )


def samples_in(run):
    events = [event for path in (run / "tensorboard").iterdir() for event in LegacyEventFileLoader(str(path)).Load()]
    return [
        value.tensor.string_val[0]
        for event in events
        for value in event.summary.value
        if value.tag == "samples/text_summary"
    ]


def test_samples_are_the_same_on_any_layout_and_leave_the_run_alone(dialogue, tmp_path):
    run, flags, output = dialogue
    train(AFT, tmp_path / "quiet", flags)
    assert timeless(tmp_path / "quiet") == timeless(run) and "  model: " in output
    for more in ("--exit-interval 21", ""):
        train(AFT, tmp_path / "four", flags, "--sample-interval 20", more, tensor=2, pipeline=2)
    assert samples_in(tmp_path / "four") == samples_in(run) and len(samples_in(run)) == 1


def test_the_frequency_penalty_changes_the_gradient(dialogue, tmp_path):
    run, flags, _ = dialogue
    train(AFT, tmp_path, flags, "--frequency-penalty 0.8 --exit-interval 1")
    assert curve(tmp_path)[1] == curve(run)[1] != curve(tmp_path, "penalized loss")[1]
    assert abs(curve(tmp_path, "grad norm")[1] / curve(run, "grad norm")[1] - 1) > 0.05


def test_the_plateau_schedule_follows_validation_on_all_ranks_and_across_a_resume(small_aft, tmp_path):
    flags = small_aft, "--lr 2 --lr-decay-style plateau --lr-plateau-patience 1 --eval-interval 1 --exit-interval 6"
    train(AFT, tmp_path, *flags, data=2), train(AFT, tmp_path, *flags, pipeline=2)
    rate, best = 2.0, math.inf
    for step, loss in curve(tmp_path, split="valid").items():
        assert curve(tmp_path, "learning rate")[step] == rate
        rate, best = rate / (1 + (loss >= best)), min(best, loss)
    assert rate < 1 and step == 12


def test_the_dialogue_preset_has_its_rate():
    config = parse_command_line(["--preset", "dialogue"], None, {"model_type": "aft"})
    for step in (1, 5000, 9000):
        assert Schedule().rate(config.optimizer, step) == pytest.approx(256**-0.5 * max(step, 5000) ** -0.5)


def test_generation_is_greedy_decoding_of_the_full_pass_and_stops_at_eos(dialogue, megalite, tmp_path):
    model, prompt = load_model(dialogue[0], "cpu"), "the baker warms the soup ."
    text = [*model.tokenizer.tokenize(prompt), model.tokenizer.sos]
    reply = model.generate_ids(prompt, greedy=True, max_new_tokens=12)
    guesses = model.module(torch.tensor([text + reply]))[0, len(text) - 1 :].argmax(1).tolist()
    assert guesses[:-1] == reply and (len(reply) == 12 or guesses[-1] == model.tokenizer.eos)
    for same in ({"top_k": 1}, {"top_p": 0.0}, {"temperature": 0}):
        assert model.generate(prompt, max_new_tokens=12, **same) == model.tokenizer.detokenize(reply)
    assert max(len(model.generate_ids(prompt, seed=seed, max_new_tokens=500)) for seed in range(5)) < 500
    varied = model.generate_ids(prompt, greedy=True, repetition_penalty=100, max_new_tokens=6)
    assert len(set(varied)) == len(varied)
    (tmp_path / "prompts.txt").write_text(f"{prompt}\n{prompt * 20}\n")  # the second is longer than the model takes
    lines = megalite("generate", dialogue[0], "--prompts", tmp_path / "prompts.txt", "--seed", 3).splitlines()
    assert len(lines) == 2 and lines[0] == model.generate(prompt, seed=3)
    megalite("fill-mask", dialogue[0], "[MASK]", fails=["kind aft"])


def test_a_checkpoint_of_another_vocabulary_is_refused_with_both(dialogue, texts, megalite, tmp_path):
    megalite(
        "preprocess",
        "--input",
        texts / "pairs.jsonl",
        "--tokenizer-type",
        "Character",
        "--output-prefix",
        tmp_path / "set",
    )
    start(AFT, "--load", dialogue[0], "--data-path", tmp_path / "set").fails_with("Codes with", "Character with")


def test_a_profile_has_a_trace_and_the_parts_of_a_step(small_aft, tmp_path):
    timers = train(AFT, tmp_path, small_aft, "--profile", pipeline=2).split("timers: ")[1]
    assert all(part in timers for part in ("data", "forward", "backward", "communication", "optimizer"))
    assert json.loads((tmp_path / "profile/stage1.json").read_text())["traceEvents"] and read_history(tmp_path)
