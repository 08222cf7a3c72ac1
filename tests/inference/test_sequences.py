"""Scores and contacts of a protein BERT, against `transformers`."""

import csv

import numpy as np
import pytest
import torch

from megalite import load_model
from megalite.checkpoint.regression import Regression
from megalite.cli import main
from tests.jobs import train

transformers = pytest.importorskip("transformers")

ESM = "facebook/esm2_t6_8M_UR50D"
PROTEIN = "MTYKLILNGKTLKGETTTEAVDAATAEKVFKQYANDNGVDGEWTYDDATKTFTVTE"


@pytest.fixture(scope="module")
def esm_2(hub, tmp_path_factory):
    main(["import", hub(ESM), "--output", str(run := tmp_path_factory.mktemp("esm") / "run")])
    return run


def their_scores(folder, sequence, mutants):
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(" ".join(sequence), return_tensors="pt")["input_ids"]

    def change(text):
        place = int(text[1:-1])
        logs = model(ids.index_fill(1, torch.tensor(place), tokenizer.mask_token_id)).logits[0, place]
        return logs[tokenizer.convert_tokens_to_ids(text[-1])] - logs[ids[0, place]]

    return [float(sum(map(change, mutant.split(":")))) for mutant in mutants]


def test_esm_2_s_scores_and_contacts_are_transformers(esm_2, hub, device):
    ours = load_model(esm_2, device, "fp32")
    mutants = ["M1A", "E56W", "V39F:D40W", "G41A", "G41C"]
    assert ours.score(PROTEIN, mutants) == pytest.approx(their_scores(hub(ESM), PROTEIN, mutants), abs=1e-4)
    theirs = transformers.EsmModel.from_pretrained(hub(ESM), attn_implementation="eager").requires_grad_(False)
    inputs = transformers.AutoTokenizer.from_pretrained(hub(ESM))(PROTEIN, return_tensors="pt")
    expected = theirs.predict_contacts(inputs["input_ids"], inputs["attention_mask"])[0]
    np.testing.assert_allclose(ours.contacts(PROTEIN), expected, atol=1e-4)


def test_a_long_protein_s_position_is_read_in_the_window_that_it_is_most_central_in(esm_2, hub):
    ours = load_model(esm_2, "cpu").score(PROTEIN, ["T2A", "T55A"], max_columns=24)
    expected = their_scores(hub(ESM), PROTEIN[:24], ["T2A"]) + their_scores(hub(ESM), PROTEIN[-24:], ["T23A"])
    assert ours == pytest.approx(expected, abs=1e-4)


def test_a_bert_trained_here_is_scored_windowed_and_fitted(alignments, maps, megalite, tmp_path):
    fasta = tmp_path / "queries.fasta"
    queries = {path.stem: path.read_text().split()[1] for path in sorted(alignments.iterdir())[5:]}
    fasta.write_text("".join(f">{name} a remark\n{query}\n" for name, query in queries.items()))
    flags = "--split 1 --num-layers 2 --hidden-size 16 --seq-length 22 --train-iters 5 --lr 0.01 --fp32 --no-compile"
    train("pretrain_bert.py", run := tmp_path / "run", flags, "--data-path", fasta)
    megalite("export", run, "--output", tmp_path / "exported")

    query = queries["family10"]
    (tmp_path / "one.fasta").write_text(f">BLAT/11-{10 + len(query)}\n{query.lower()}*\n")
    megalite("score", run, tmp_path / "one.fasta", "--output", tmp_path / "scan.csv")
    scan = list(csv.DictReader((tmp_path / "scan.csv").open()))
    assert len(scan) == 19 * len(query) and scan[0]["mutant"][:3] == f"{query[0]}11"
    (expected,) = their_scores(tmp_path / "exported", query, [scan[0]["mutant"].replace("11", "1")])
    assert float(scan[0]["score"]) == pytest.approx(expected, abs=1e-4)

    megalite("fit-contacts", run, fasta, "--structure", maps)
    model = load_model(run, "cpu")
    assert len(Regression.of(model.checkpoint).weights) == 2 * model.settings.network.num_attention_heads
    assert "overlapping windows" in megalite("contacts", run, fasta, "--output", tmp_path / "maps")
    longest = np.load(tmp_path / "maps/family22.npy")
    assert longest.shape == (27, 27) and np.isnan(longest[0, -1]) and 0 < longest[0, 19] < 1


def test_a_bert_of_text_is_refused(small_bert, alignments, megalite, tmp_path):
    train("pretrain_bert.py", tmp_path / "run", small_bert, "--train-iters 1")
    words = "score", tmp_path / "run", alignments / "family05.a3m", "--output", tmp_path / "scan.csv"
    megalite(*words, fails=["is no model of proteins"])


def test_evaluate_reproduces_the_known_figures_of_an_assay_and_a_family(esm_2, real_data, megalite, tmp_path):
    proteins = real_data / "protein"
    inputs = proteins / "stability/alignments/1aoy.a3m.gz", *(proteins / "families/valid").glob("1h75_1_A.*")
    evidence = "--structure", proteins / "contacts", "--mutants", proteins / "stability/assays"
    megalite("evaluate", esm_2, *inputs, *evidence, "--output", tmp_path)
    assay, family = csv.DictReader((tmp_path / "summary.csv").open())
    assert float(assay["spearman_frequencies"]) == pytest.approx(0.412, abs=1e-3)  # as the data's own table has it
    assert float(family["precision_dca"]) > float(family["precision"]) > 0.3 and not family["spearman"]
