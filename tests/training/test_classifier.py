import csv
import json
import shutil

import numpy as np
import pytest
import torch

from megalite import load_model
from megalite.model.finetune.settings import ClassifierSettings
from megalite.model.finetune.tasks import make_task
from tests.jobs import curve, saved_tensors, start, train

SCRIPT = "finetune_classifier.py"


def test_the_figures_are_those_worked_out_by_hand_and_nan_where_undefined():
    positive = np.array([0.9, 0.7, 0.6, 0.4, 0.2])
    probabilities = np.stack([1 - positive, positive], 1)
    compute_figures = make_task(ClassifierSettings()).compute_figures
    expected = {"accuracy": 0.8, "macro F1": 0.8, "MCC": 2 / 3, "AUROC": 5 / 6, "AUPRC": (1 + 2 / 3) / 2}
    assert compute_figures(np.array([1, 0, 1, 0, 0]), probabilities) == pytest.approx(expected)
    assert np.isnan(compute_figures(np.ones(5, int), probabilities)["AUROC"])


@pytest.fixture(scope="module")
def tuned(small_bert, texts, tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("tuned"), texts / "topics.csv"
    train("pretrain_bert.py", folder / "bert", small_bert, "--num-layers 4")
    flags = "--frozen-layers 2 --hidden-dropout 0.05 --epochs 6 --global-batch-size 8 --micro-batch-size 3"
    flags += " --lr 0.03 --pooling mean"
    paths = "--pretrained", folder / "bert", "--train-data-path", table, "--test-data-path", table
    return folder, train(
        SCRIPT, folder / "run", flags, "--scale-lr-by-world-size --log-interval 1", *paths, pipeline=2, data=2
    )


def test_frozen_layers_do_not_move_and_have_no_optimizer_state(tuned):
    before, after = saved_tensors(tuned[0] / "bert"), saved_tensors(tuned[0] / "run")
    for name in (name for name in after if name.startswith(("model.layers", "model.embedding", "model.tokens"))):
        frozen = not name.startswith(("model.layers.2", "model.layers.3"))
        assert torch.equal(before[name], after[name]) == frozen == (name.replace("model.", "exp_avg.") not in after)


def test_validation_picks_the_model_and_the_test_set_is_scored_once_with_it(tuned, texts, megalite, tmp_path):
    run, output = tuned[0] / "run", tuned[1]
    scores = curve(run, "MCC", "valid")
    assert len(scores) == 6 and "stratified tenth" in output and max(curve(run, "learning rate").values()) == 0.06
    best = max(scores, key=scores.get)
    assert best < max(scores), "this test needs a run whose best checkpoint is not its last"
    assert load_model(run, "cpu").checkpoint.state["iteration"] == best and list(curve(run, "loss", "test")) == [best]
    megalite("classify", run, texts / "topics.csv", "--output", tmp_path / "out.csv")
    guesses, truth, classes = (
        list(csv.DictReader(path.read_text().splitlines()))
        for path in (tmp_path / "out.csv", texts / "topics.csv", run / "test_classes.csv")
    )
    assert [row["id"] for row in guesses] == [str(number) for number in range(1, 54)]
    loss = -np.mean([np.log(float(guess[f"p({true['label']})"])) for guess, true in zip(guesses, truth, strict=True)])
    assert [loss] == pytest.approx(list(curve(run, "loss", "test").values()), abs=1e-4)
    assert sum(int(row["examples"]) for row in classes) == 53 and (run / "test_confusion.png").exists()


def test_evaluating_again_scores_the_best_checkpoint_and_keeps_the_run_s_results(tuned, texts, tmp_path):
    run = shutil.copytree(tuned[0] / "run", tmp_path / "run")
    before = {path: path.read_bytes() for path in run.iterdir() if path.is_file()}
    train(SCRIPT, run, "--skip-train --test-data-path", texts / "topics.csv")
    assert curve(run / "evaluation_1", "loss", "test") == pytest.approx(curve(run, "loss", "test"), abs=1e-5)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_no_other_checkpoint_stands_in_for_a_damaged_best(tuned, texts, megalite, tmp_path):
    run = shutil.copytree(tuned[0] / "run", tmp_path / "run")
    best = load_model(run, "cpu").checkpoint.path
    next(best.glob("shard*")).write_bytes(b"cut")
    megalite("classify", run, texts / "topics.csv", "--output", tmp_path / "out.csv", fails=[best.name, "the best"])
    start(SCRIPT, "--skip-train --load", run, "--test-data-path", texts / "topics.csv").fails_with(best.name)


def test_a_resumed_fine_tuning_run_keeps_its_dropout(tuned, texts, tmp_path):
    flags = "--train-iters 4 --log-interval 1 --pretrained", tuned[0] / "run", "--data-path", texts / "topics.csv"
    train(SCRIPT, tmp_path / "whole", *flags)
    train(SCRIPT, tmp_path / "cut", *flags, "--exit-interval 2")
    train(SCRIPT, tmp_path / "cut", *flags)
    assert curve(tmp_path / "cut", "loss") == curve(tmp_path / "whole", "loss")
    assert json.loads((tmp_path / "cut/iter_0000004/state.json").read_text())["recipe"]["hidden_dropout"] == 0.05


def test_an_output_never_replaces_an_input_and_no_name_leaves_the_output(tuned, texts, megalite, tmp_path):
    table = shutil.copy(texts / "topics.csv", tmp_path)
    (tmp_path / "link.csv").symlink_to(table)
    for command in ("classify", "embed"):
        megalite(command, tuned[0] / "run", tmp_path / "link.csv", "--output", table, fails=["is an input"])
    assert (tmp_path / "topics.csv").read_bytes() == (texts / "topics.csv").read_bytes()
    (tmp_path / "names.csv").write_text("id,text\n../../outside,the cook\n/root,the baker\n")
    megalite("embed", tuned[0] / "run", tmp_path / "names.csv", "--output", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz").files[:2] == ["residues/__/__/outside", "residues/_/root"]


def test_thousands_of_classes_give_a_table_of_all_and_a_picture_of_the_commonest(tmp_path):
    (tmp_path / "many.csv").write_text("text,label\n" + "".join(f"w{i},c{i // 3}\n" for i in range(4500)))
    flags = "--tokenizer-type Codes --num-layers 1 --hidden-size 8 --train-iters 1 --micro-batch-size 256 --data-path"
    assert "the commonest 40 of 1,500 classes" in train(SCRIPT, tmp_path / "run", flags, tmp_path / "many.csv")
    assert len((tmp_path / "run/valid_classes.csv").read_text().splitlines()) == 1501


def test_embeddings_have_a_row_a_token_and_their_mean(tuned, megalite, tmp_path):
    (tmp_path / "lines.txt").write_text("the baker\n" + "the cook slices the cake . " * 30)
    megalite("embed", tuned[0] / "bert", tmp_path / "lines.txt", "--output", tmp_path / "out.npz")
    saved = np.load(tmp_path / "out.npz")
    assert saved["names"].tolist() == ["1", "2"] and saved["residues/2"].shape == (180, 16)
    np.testing.assert_allclose(saved["mean"][0], saved["residues/1"].mean(0))


def test_records_of_codes_are_classified_with_their_segments(records, tmp_path):
    train(
        "pretrain_bert.py",
        tmp_path / "bert",
        "--num-layers 1 --train-iters 1 --bert-no-binary-head --data-path",
        records,
    )
    train(
        SCRIPT,
        tmp_path / "run",
        "--micro-batch-size 32 --lr 3e-3 --epochs 2 --pretrained",
        tmp_path / "bert",
        "--data-path",
        records,
    )
    assert max(curve(tmp_path / "run", "AUROC", "valid").values()) > 0.9
    moved = saved_tensors(tmp_path / "run")["exp_avg_sq.embedding.types.weight"].sum(1) > 0
    assert moved.nonzero().flatten().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("test", "flags", "parts"),
    [
        ("text,label\nthe cook,baker\n", "--label-column topic", ["topics.csv, line 1", "no column topic"]),
        ("text,label\nthe cook,baker\n,baker\n", "", ["test.csv, line 3", "empty"]),
        ("text,label\nthe cook,baker\n\nthe cook,pilot\n", "", ["test.csv, line 4", "'pilot' is not among"]),
        ("text,label\nthe cook,baker\nthe cook,\n", "", ["test.csv, line 3", "no label"]),
    ],
)
def test_a_bad_table_gets_its_file_and_line(texts, test, flags, parts, tmp_path):
    (tmp_path / "test.csv").write_text(test)
    paths = "--train-data-path", texts / "topics.csv", "--test-data-path", tmp_path / "test.csv"
    start(SCRIPT, "--tokenizer-type Codes", flags, *paths).fails_with(*parts)
