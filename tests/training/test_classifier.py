import csv

import numpy as np
import pytest
import torch

from megalite import load_model
from megalite.inference.classes import figures
from tests.jobs import curve, saved_tensors, start, train

SCRIPT = "finetune_classifier.py"


@pytest.mark.parametrize("classes", [2, 5])
def test_the_figures_are_scikit_learn_s(classes):
    metrics, dice = pytest.importorskip("sklearn.metrics"), np.random.default_rng(0)
    truth = dice.integers(classes, size=200)
    shares = (dice.random((200, classes)) + 0.3 * np.eye(classes)[truth]).round(1)  # with ties
    expected = {
        "macro F1": metrics.f1_score(truth, shares.argmax(1), average="macro"),
        "MCC": metrics.matthews_corrcoef(truth, shares.argmax(1)),
    }
    if classes == 2:
        expected |= {
            "AUROC": metrics.roc_auc_score(truth, shares[:, 1]),
            "AUPRC": metrics.average_precision_score(truth, shares[:, 1]),
        }
    assert figures(truth, shares) == pytest.approx(expected)


@pytest.fixture(scope="module")
def tuned(small_bert, texts, tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("tuned"), texts / "topics.csv"
    train("pretrain_bert.py", folder / "bert", small_bert)
    flags = "--frozen-layers 2 --epochs 6 --global-batch-size 8 --micro-batch-size 3 --lr 0.03 --pooling mean"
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
    assert load_model(run, "cpu").checkpoint.state["iteration"] == max(scores, key=scores.get)
    megalite("classify", run, texts / "topics.csv", "--output", tmp_path / "out.csv")
    guesses, truth, classes = (
        list(csv.DictReader(path.read_text().splitlines()))
        for path in (tmp_path / "out.csv", texts / "topics.csv", run / "test_classes.csv")
    )
    assert [row["id"] for row in guesses] == [str(number) for number in range(1, 54)]
    loss = -np.mean([np.log(float(guess[f"p({true['label']})"])) for guess, true in zip(guesses, truth, strict=True)])
    assert [loss] == pytest.approx(list(curve(run, "loss", "test").values()), abs=1e-4)
    assert sum(int(row["examples"]) for row in classes) == 53 and (run / "test_confusion.png").exists()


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
