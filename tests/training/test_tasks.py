"""Regression, many labels, a label a residue, adapters, and fine-tuning on alignments."""

import csv
import shutil

import numpy as np
import pytest
import torch
from scipy import stats

import megalite as package
from megalite import UserError, load_model, read_alignment
from megalite.checkpoint.convert import read_weights
from megalite.model.finetune.tasks.multilabel import compute_f_max
from tests.jobs import curve, saved_tensors, start, train

SCRIPT = "finetune_classifier.py"
TINY = {"num_layers": 1, "hidden_size": 8, "train_iters": 2, "device": "cpu"}


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def column(rows, name):
    return np.array([float(row[name].replace("NA", "nan") or "nan") for row in rows])


@pytest.fixture(scope="module")
def encoders(assay, alignments, tmp_path_factory):
    """Tiny runs of each form to start from. Their weights are large, so that each layer counts."""
    folder = tmp_path_factory.mktemp("encoders")
    flags = (
        "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --init-method-std 0.3 --train-iters 0 --eval-iters 0"
    )
    train("pretrain_bert.py", folder / "esm", "--preset esm2-8m", flags, "--data-path", assay)
    train("pretrain_bert.py", folder / "bert", flags, "--data-path", assay)
    train("pretrain_msa.py", folder / "msa", flags, "--data-path", alignments)
    return folder


def tune(run, encoder, data, flags, **options):
    common = "--epochs 3 --micro-batch-size 4 --lr 0.01 --hidden-dropout 0 --fp32 --no-compile"
    return train(SCRIPT, run, common, flags, "--pretrained", encoder, "--data-path", data, **options)


def test_regression_s_figures_are_those_of_its_predictions_in_the_user_s_units(encoders, assay, megalite, tmp_path):
    output = tune(tmp_path, encoders / "esm", assay, "--label-column weight --label-column charge")
    assert "the task is regression" in output and "1 of 42 values are missing" in output
    megalite("predict", tmp_path, assay, "--output", tmp_path / "out.csv")
    rows, predictions = read_rows(assay), read_rows(tmp_path / "out.csv")
    assert [row["id"] for row in predictions] == [row["id"] for row in rows]
    is_test, is_train = (np.array([row["split"] == split for row in rows]) for split in ("test", "train"))
    expected = []
    for name in ("weight", "charge"):
        measured, predicted = column(rows, name)[is_test], column(predictions, f"prediction({name})")[is_test]
        squared = np.mean((measured - predicted) ** 2)
        figures = stats.spearmanr(measured, predicted)[0], stats.pearsonr(measured, predicted)[0], squared**0.5
        expected.append([*figures, squared / np.nanvar(column(rows, name)[is_train])])
    (line,) = (line for line in package.read_history(tmp_path) if line["split"] == "test")
    assert [line[name] for name in ("spearman", "pearson", "rmse", "loss")] == pytest.approx(np.mean(expected, 0), 1e-4)
    assert line["examples"] == 4 and (tmp_path / "test_predictions.png").exists()
    assert read_rows(tmp_path / "test_summary.csv")[1]["model"] == "ridge on composition"
    start(SCRIPT, "--task class --data-path", assay, "--load", tmp_path).fails_with("--task is regression there")


def test_a_missing_value_takes_no_loss(tmp_path):
    rows = [f"{'MKVLAW'[i % 6 :]}{'A' * i},{i * 0.37:.2f},train" for i in range(8)]
    (tmp_path / "whole.csv").write_text("sequence,target,split\n" + "\n".join([*rows, "MKW,1,valid"]))
    (tmp_path / "gaps.csv").write_text("sequence,target,split\n" + "\n".join([*rows, "WW,,train", "MKW,1,valid"]))
    settings = TINY | {"train_iters": None, "epochs": 2, "micro_batch_size": 9, "hidden_dropout": 0, "log_interval": 1}
    whole, gaps = (
        package.train("classifier", data_path=tmp_path / f"{name}.csv", **settings) for name in ("whole", "gaps")
    )
    for name in ("train/loss", "train/grad norm", "valid/rmse"):
        assert gaps.metrics[name] == pytest.approx(whole.metrics[name], 1e-4)


def test_ridge_gives_the_published_figure_on_gb1_s_own_split(real_data, tmp_path):
    result = package.train(
        "classifier", data_path=real_data / "protein/gb1.csv.gz", micro_batch_size=256, save=tmp_path, **TINY
    )
    assert (result.metrics["valid/examples"], result.metrics["test/examples"]) == (299, 5743)
    ridge = read_rows(tmp_path / "test_summary.csv")[1]
    assert ridge["model"] == "ridge on one-hot residues" and float(ridge["spearman"]) == pytest.approx(0.750, abs=0.003)


def test_f_max_is_that_worked_out_by_hand():
    truth = np.array([[1, 0, 1], [0, 1, np.nan], [0, 0, 0]])
    probabilities = np.array([[0.9, 0.5, 0.3], [0.1, 0.6, 0.99], [0.4, 0.1, 0.1]])
    # At 0.55 the precisions are 1 and 1, and the recalls 1/2 and 1. At 0.3 they are 2/3, 1 and 0, and 1 and 1.
    assert compute_f_max(truth, probabilities) == pytest.approx(2 * 0.75 / 1.75)


def test_labels_in_columns_in_one_cell_or_in_a_list_are_one_run(assay, tmp_path):
    from sklearn.metrics import average_precision_score

    rows = read_rows(assay)
    has = np.array([[letter in row["sequence"] for letter in "AWY"] for row in rows], int)
    lines = (f"{row['sequence']},{row['split']},{a},{w},{y}" for row, (a, w, y) in zip(rows, has, strict=True))
    (tmp_path / "columns.csv").write_text("sequence,split,A,W,Y\n" + "\n".join(lines))
    lists = (
        {"sequence": row["sequence"], "split": row["split"], "labels": [*filter(None, row["words"].split(";"))]}
        for row in rows
    )
    (tmp_path / "lists.jsonl").write_text("\n".join(str(one).replace("'", '"') for one in lists))
    forms = [
        {"data_path": assay, "label_column": "words", "label_separator": ";"},
        {"data_path": tmp_path / "columns.csv", "label_column": ["A", "W", "Y"]},
        {"data_path": tmp_path / "lists.jsonl"},
    ]
    first, *others = (
        package.train("classifier", save=tmp_path / str(i), **form, **TINY) for i, form in enumerate(forms)
    )
    assert all(other.metrics["test/loss"] == first.metrics["test/loss"] for other in others)
    model = load_model(first.folder, "cpu")
    probabilities = model.classify([row["sequence"] for row in rows])
    expected = average_precision_score(has[4::5], probabilities[4::5])
    assert model.labels == ["A", "W", "Y"] and first.metrics["test/average precision"] == pytest.approx(expected)
    assert model.predict([rows[0]["sequence"]]) == [
        [one for one, p in zip("AWY", probabilities[0], strict=True) if p >= 0.5]
    ]


def as_fasta(path, rows, letters, header=lambda row: ""):
    path.write_text(
        "".join(f">{row['id']}{header(row)}\r\n{letters(row)[:10]}\r\n{letters(row)[10:]}\r\n" for row in rows)
    )
    return path


@pytest.fixture
def flip_files(assay, tmp_path):
    """The first two residues of each protein are unresolved."""
    rows = read_rows(assay)

    def split(row):
        return f" SET={row['split'].replace('valid', 'train')} VALIDATION={row['split'] == 'valid'}"

    return {
        "data_path": as_fasta(tmp_path / "sequences.fasta", rows, lambda row: row["sequence"]),
        "label_file": as_fasta(tmp_path / "labels.fasta", rows[::-1], lambda row: "XX" + row["states"][2:], split),
        "mask_file": as_fasta(tmp_path / "mask.fasta", rows, lambda row: "00".ljust(len(row["states"]), "1")),
    }


def test_each_unmasked_residue_is_scored_once_and_long_proteins_through_windows(
    flip_files, assay, megalite, capsys, tmp_path
):
    settings = TINY | {"train_iters": 30, "lr": 0.03, "micro_batch_size": 4, "seq_length": 12}
    result = package.train("classifier", save=tmp_path / "run", **flip_files, **settings)
    assert "17 examples over 10 tokens, predicted through overlapping windows" in capsys.readouterr().out
    megalite("predict", result.folder, flip_files["data_path"], "--output", tmp_path / "out.csv")
    rows, predictions = read_rows(assay), read_rows(tmp_path / "out.csv")
    assert [len(row["label"]) for row in predictions] == [len(row["sequence"]) for row in rows]
    truth, guessed = (
        "".join(row[name][2:] for row in table[4::5]) for name, table in (("states", rows), ("label", predictions))
    )
    assert result.metrics["test/accuracy"] == pytest.approx(np.mean(np.array(list(truth)) == list(guessed)))
    majority = float(read_rows(result.folder / "test_summary.csv")[1]["accuracy"])
    assert result.metrics["test/accuracy"] > 0.9 > majority == pytest.approx(truth.count("C") / len(truth))

    model, sequence = load_model(result.folder, "cpu"), rows[-1]["sequence"]
    whole, start_alone, middle_alone = model.classify([sequence, sequence[:10], sequence[5:15]])
    assert model.labels == ["C", "E", "H"] and len(whole) == 27
    np.testing.assert_allclose(whole[:12], np.concatenate([start_alone[:7], middle_alone[2:7]]), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("label_file", "XX", "X", "family02 has 7 residues and 6 labels"),
        ("mask_file", ">family05", ">other", "mask.fasta has no record family05"),
        ("mask_file", "001", "002", "the mask of family02 has more than 0 and 1"),
    ],
)
def test_files_of_labels_that_do_not_fit_name_the_record(flip_files, name, old, new, message):
    flip_files[name].write_text(flip_files[name].read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        package.train("classifier", **flip_files, **TINY)


@pytest.mark.parametrize(
    ("cell", "settings", "message"),
    [
        (">100", {}, "line 41: '>100' is no number"),
        ("1", {"select_by": "mcc"}, "--select-by mcc is no figure of --task regression"),
        ("1", {"class_weights": True}, "--class-weights is for classes"),
        ("1", {"lora_rank": 2, "optimizer": "muon"}, "finds no matrix to train"),
    ],
)
def test_what_regression_cannot_use_is_refused(cell, settings, message, tmp_path):
    rows = [f"MK{'A' * i},{i / 8}" for i in range(39)]
    (tmp_path / "data.csv").write_text("\n".join(["sequence,fitness", *rows, f"MKW,{cell}"]))
    with pytest.raises(UserError, match=message):
        package.train("classifier", data_path=tmp_path / "data.csv", **settings, **TINY)


@pytest.mark.parametrize("encoder", ["esm", "bert"])
@pytest.mark.parametrize("labels", ["weight charge", "a b", "states"])
def test_each_task_exports_with_its_adapters_merged_and_equal_outputs(
    encoders, encoder, labels, assay, megalite, tmp_path
):
    transformers = pytest.importorskip("transformers")
    tune(tmp_path / "run", encoders / encoder, assay, f"--lora-rank 2 --label-column {labels}")
    megalite("export", tmp_path / "run", "--output", tmp_path / "out")
    sequences = [row["sequence"] for row in read_rows(assay)[:3]]
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(sequences, padding=True, return_tensors="pt")
    kind = getattr(transformers, f"AutoModelFor{'Token' if labels == 'states' else 'Sequence'}Classification")
    theirs, report = kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert all(
        "contact" in name or "inv_freq" in name for name in (*report["missing_keys"], *report["unexpected_keys"])
    )
    logits, ours = theirs.requires_grad_(False)(**inputs).logits, load_model(tmp_path / "run", "cpu")
    if labels == "states":
        np.testing.assert_allclose(ours.classify(sequences)[0], logits[0, 1:8].softmax(1), atol=1e-5)
    elif labels == "a b":
        np.testing.assert_allclose(ours.classify(sequences), logits.sigmoid(), atol=1e-5)
    else:
        np.testing.assert_allclose(ours.predict(sequences), logits, rtol=1e-5, atol=1e-4)


def test_adapters_train_as_peft_s_do_and_the_rest_has_no_state(encoders, assay, megalite, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    flags = "--lora-rank 2 --lora-alpha 6 --label-column a --micro-batch-size 13 --lr 0.01 --lr-decay-style constant"
    flags += " --lr-warmup-iters 0 --weight-decay 0 --clip-grad 0 --log-interval 1 --eval-iters 0"
    for name, steps in (("start", 0), ("end", 6)):
        train(
            SCRIPT,
            tmp_path / name,
            flags,
            f"--train-iters {steps} --pretrained",
            encoders / "esm",
            "--data-path",
            assay,
        )
    megalite("export", tmp_path / "start", "--output", tmp_path / "out")
    base = transformers.EsmForSequenceClassification.from_pretrained(tmp_path / "out")
    config = peft.LoraConfig(
        r=2, lora_alpha=6, target_modules=r".*layer\.\d.*(query|key|value|dense)", task_type="SEQ_CLS"
    )
    theirs = peft.get_peft_model(base, config)
    first = read_weights(load_model(tmp_path / "start", "cpu").checkpoint)
    for index, layer in enumerate(base.esm.encoder.layer):
        own = layer.attention.self
        modules = [
            own.query,
            own.key,
            own.value,
            layer.attention.output.dense,
            layer.intermediate.dense,
            layer.output.dense,
        ]
        factors = torch.cat([first[f"layers.{index}.{name}.lora_a"] for name in ("mixer.qkv", "mixer.out", "mlp.up")])
        for module, a in zip(modules, [*factors.split(2), first[f"layers.{index}.mlp.down.lora_a"]], strict=True):
            module.lora_A["default"].weight.data = a.clone()

    rows = [row for row in read_rows(assay) if row["split"] == "train"]
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        [row["sequence"] for row in rows], padding=True, return_tensors="pt"
    )
    trained = [one for one in theirs.parameters() if one.requires_grad]
    peer = torch.optim.Adam(trained, 0.01)
    losses = curve(tmp_path / "end", "loss")
    for step in range(1, 7):
        expected = theirs(**inputs, labels=torch.tensor([int(row["a"]) for row in rows])).loss
        assert losses[step] == pytest.approx(expected.item(), abs=1e-4)
        peer.zero_grad(), expected.backward(), peer.step()

    after = saved_tensors(tmp_path / "end")
    moments = {name.removeprefix("exp_avg."): one for name, one in after.items() if name.startswith("exp_avg.")}
    assert sum(one.numel() for one in moments.values()) == sum(one.numel() for one in trained)
    assert all(after[f"model.{name}"].equal(weight) != (name in moments) for name, weight in first.items())


def test_a_run_with_adapters_is_a_whole_model_to_start_from(encoders, assay, tmp_path):
    tune(tmp_path / "first", encoders / "esm", assay, "--lora-rank 2 --label-column a")
    train(
        SCRIPT,
        tmp_path / "next",
        "--train-iters 0 --label-column a --pretrained",
        tmp_path / "first",
        "--data-path",
        assay,
    )
    first, following = (load_model(tmp_path / name, "cpu").classify(["MKVLA"]) for name in ("first", "next"))
    np.testing.assert_array_equal(first, following)


@pytest.mark.parametrize("labels", ["a", "a b", "charge", "states"])
def test_an_msa_model_learns_each_task_and_predicts_what_it_was_scored_on(
    encoders, labels, assay, alignments, megalite, tmp_path
):
    run = tmp_path / "run"
    tune(
        run, encoders / "msa", assay, f"--label-column {labels} --alignments {alignments} --max-tokens 80 --msa-shuffle"
    )
    megalite("predict", run, assay, "--alignments", alignments, "--output", tmp_path / "table.csv")
    megalite("predict", run, alignments, "--output", tmp_path / "folder.csv")
    rows, predictions = read_rows(assay)[4::5], read_rows(tmp_path / "table.csv")[4::5]
    assert [row["id"] for row in read_rows(tmp_path / "folder.csv")[6::5]] == [row["id"] for row in rows]
    (line,) = (line for line in package.read_history(run) if line["split"] == "test")
    if labels == "charge":
        assert line["rmse"] == pytest.approx(
            np.mean((column(rows, "charge") - column(predictions, "prediction")) ** 2) ** 0.5, 1e-4
        )
    elif labels == "states":
        pairs = [
            pair
            for row, guess in zip(rows, predictions, strict=True)
            for pair in zip(row["states"], guess["label"], strict=True)
        ]
        assert line["accuracy"] == pytest.approx(np.mean([true == guess for true, guess in pairs]))
    else:
        names = {"a": {"a": "p(1)"}, "a b": {"a": "p(a)", "b": "p(b)"}}[labels]
        likelihoods = [np.abs(1 - column(rows, name) - column(predictions, own)) for name, own in names.items()]
        assert line["loss"] == pytest.approx(-np.log(likelihoods).mean(), abs=1e-4)


def test_one_alignment_serves_a_table_of_mutants_and_its_rows_count(encoders, alignments, megalite, tmp_path):
    path = shutil.copy(alignments / "family20.a3m", tmp_path)
    alignment = read_alignment(path)
    query = alignment.query
    mutants = [f"{old}{place}{'AW'[old == 'A']}" for place, old in enumerate(query, 1)]
    sequences = [query[:place] + mutant[-1] + query[place + 1 :] for place, mutant in enumerate(mutants)]
    losses = []
    for name, texts in (("mutant", mutants), ("sequence", sequences)):
        (tmp_path / "data.csv").write_text(
            f"{name},DMS_score\n" + "\n".join(f"{text},{i / 8}" for i, text in enumerate(texts))
        )
        tune(tmp_path / name, encoders / "msa", tmp_path / "data.csv", f"--alignments {path}")
        losses.append(curve(tmp_path / name, "loss", "valid"))
    model = load_model(tmp_path / "mutant", "cpu")
    predictions = model.predict(["WT", *mutants], alignment)
    assert losses[0] == losses[1] and len(set(predictions)) == 26
    assert predictions[0] == pytest.approx(model.predict([alignment])[0], abs=1e-5)
    assert abs(predictions[0] - model.predict([alignment._replace(rows=alignment.rows[:1])])[0]) > 1e-4

    megalite("export", tmp_path / "mutant", "--output", tmp_path / "out", fails=["no other library's format"])
    start(SCRIPT, "--pretrained", encoders / "msa", "--data-path", tmp_path / "data.csv").fails_with("Add --alignments")
    with pytest.raises(UserError, match="has no alignment named 1"):
        package.train("classifier", data_path=tmp_path / "data.csv", alignments=alignments, **TINY)
