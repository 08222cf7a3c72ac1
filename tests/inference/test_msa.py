"""Contacts, scores and embeddings, against fair-esm and the formulas."""

import argparse
import csv
import shutil

import numpy as np
import pytest
import torch

from megalite import UserError, load_model, read_alignment
from megalite.cli import main
from megalite.formats.proteins import to_letters
from megalite.formats.structures import Match, Structures, read_contacts
from megalite.inference.alignments import choose_rows
from megalite.inference.contacts import fit_regression, precision
from megalite.inference.yardsticks import mutual_information
from tests.jobs import curve, train

esm = pytest.importorskip("esm")


def close(ours, theirs):
    torch.testing.assert_close(torch.as_tensor(ours).float(), theirs, atol=1e-4, rtol=0)


def in_fair_esm(path, alignment):
    """Their model from a released file, its alphabet, and the alignment's tokens."""
    with torch.serialization.safe_globals([argparse.Namespace]):
        model, alphabet = esm.pretrained.load_model_and_alphabet_local(str(path))
    rows = [("", to_letters(row)) for row in alignment.rows]
    return model.eval().requires_grad_(False), alphabet, alphabet.get_batch_converter()(rows)[2]


@pytest.fixture(scope="module", params=[1, 24], ids=["first release", "second release"])
def released(request, tmp_path_factory):
    """Random weights in the form of the released files, and the run that they import as."""
    folder, sizes = (
        tmp_path_factory.mktemp("esm"),
        {"layers": 2, "embed_dim": 24, "ffn_embed_dim": 40, "attention_heads": 3},
    )
    rest = {
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "activation_dropout": 0.1,
        "max_tokens": 2**14,
        "max_positions": 64,
    }
    rest |= {"embed_positions_msa": True, "arch": "msa_transformer"}
    torch.manual_seed(0)
    args = argparse.Namespace(**sizes, **rest, embed_positions_msa_dim=request.param)
    model = esm.MSATransformer(args, esm.Alphabet.from_architecture("MSA Transformer"))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    weights = {
        name.replace("row", "#").replace("column", "row").replace("#", "column"): w
        for name, w in model.state_dict().items()
    }
    contacts = {name: weights.pop(name) for name in list(weights) if "contact" in name}
    weights = {"encoder." + "sentence_encoder." * ("lm_head" not in name) + name: w for name, w in weights.items()}
    torch.save(
        {"args": argparse.Namespace(**{f"encoder_{k}": v for k, v in sizes.items()}, **rest), "model": weights},
        folder / "m.pt",
    )
    torch.save({"model": contacts}, folder / "m-contact-regression.pt")
    main(["import", str(folder / "m.pt"), "--output", str(folder / "run")])
    return folder


def test_an_imported_model_gives_fair_esm_s_results(released, alignments):
    ours, alignment = load_model(released / "run", "cpu"), read_alignment(alignments / "family13.a3m")
    theirs, alphabet, tokens = in_fair_esm(released / "m.pt", alignment)
    expected = theirs(tokens, repr_layers=[2], return_contacts=True)
    close(next(ours.row_attention(alignment))[1], expected["row_attentions"][0])
    close(ours.contacts(alignment), expected["contacts"][0])
    close(ours.embed(alignment), expected["representations"][2][0, 0, 1:])
    text = torch.nn.functional.pad(torch.tensor(alignment.rows).long(), (1, 0), value=2)
    logits = ours.module(text, position_ids=torch.arange(text.shape[1]) + 2)[0]
    close(
        logits[..., 5:31],
        expected["logits"][0][..., [alphabet.get_idx(letter) for letter in ours.tokenizer.tokens[5:31]]],
    )
    close(logits.logsumexp(-1), expected["logits"][0].logsumexp(-1))

    def change(place, new):
        logs = theirs(tokens.index_put(tuple(torch.tensor([[0], [0], [place]])), torch.tensor(alphabet.mask_idx)))[
            "logits"
        ][0, 0, place]
        return logs[alphabet.get_idx(new)] - logs[tokens[0, 0, place]]

    mutants = [f"{alignment.query[2]}13W", f"{alignment.query[2]}13W:{alignment.query[8]}19C"]
    close(ours.score(alignment, mutants, offset=10), torch.stack([change(3, "W"), change(3, "W") + change(9, "C")]))


def test_a_model_trained_here_gives_its_own_contacts_in_fair_esm(trained, alignments, maps, megalite, tmp_path):
    run, alignment = shutil.copytree(trained, tmp_path / "run"), read_alignment(alignments / "family13.a3m")
    for fitted in (False, True):
        if fitted:
            megalite("fit-contacts", run, alignments / "family20.a3m", alignments / "family21.a3m", "--structure", maps)
        megalite("export", run, "--output", tmp_path / "m.pt")
        theirs, _, tokens = in_fair_esm(tmp_path / "m.pt", alignment)
        close(load_model(run, "cpu").contacts(alignment), theirs.predict_contacts(tokens)[0])
    files = [alignments / f"family{number}.a3m" for number in (19, 21, 22)]
    assert "mean of 2" in megalite("contacts", run, "--fp32", *files, "--structure", maps, "--output", tmp_path / "out")
    rows = list(csv.DictReader((tmp_path / "out/precision.summary.csv").read_text().splitlines()))
    assert float(rows[3]["short L"]) == pytest.approx(
        (float(rows[0]["short L"]) + float(rows[2]["short L"])) / 2, abs=1e-4
    )
    best, scores = (
        next(csv.DictReader((tmp_path / "out/family22.csv").read_text().splitlines())),
        np.load(tmp_path / "out/family22.npy"),
    )
    assert scores[int(best["i"]) - 1, int(best["j"]) - 1] == np.triu(scores, 6).max()


def test_an_imported_model_trains_on_any_layout(released, alignments, tmp_path):
    flags = "--train-iters 2 --log-interval 1 --max-length 20 --data-path", alignments, "--load", released / "run"
    (
        train("pretrain_msa.py", tmp_path / "one", *flags),
        train("pretrain_msa.py", tmp_path / "six", *flags, tensor=3, pipeline=2),
    )
    assert curve(tmp_path / "six") == pytest.approx(curve(tmp_path / "one"), abs=1e-4)


def test_contact_precision_in_validation_is_the_command_s_on_any_layout(trained, alignments, maps, tmp_path):
    files = [alignments / f"family{number}.a3m" for number in (21, 22)]
    flags = "--skip-train --load", trained, "--valid-structures", maps, "--valid-data-path", *files
    train("pretrain_msa.py", tmp_path, *flags, tensor=2, pipeline=2, data=2)
    model = load_model(trained, "cpu")
    expected = np.mean(
        [precision(model.contacts(read_alignment(f)), np.load(maps / f"{f.stem}.npz")["contacts"]) for f in files]
    )
    assert curve(tmp_path, "contact precision", "valid") == {12: pytest.approx(expected)}
    assert b"PNG" in next((tmp_path / "tensorboard").iterdir()).read_bytes()


def test_pairs_that_share_no_window_are_nan(trained, alignments):
    scores = load_model(trained, "cpu").contacts(read_alignment(alignments / "family22.a3m"), max_columns=10)
    apart = np.abs(np.subtract(*np.indices((27, 27))))
    assert np.isnan(scores[apart >= 10]).all() and not np.isnan(scores[apart <= 5]).any()


def test_rows_are_cut_by_each_rule_and_the_query_stays():
    rows = np.array([[0, 0, 0], [0, 0, 1], [0, 0, 0], [1, 1, 1], [2, 2, 0]])
    assert choose_rows(rows, 3, "diverse").tolist() == rows[[0, 3, 4]].tolist()
    assert all(choose_rows(rows, 2, "random", seed)[0].tolist() == [0, 0, 0] for seed in range(5))


def test_the_regression_finds_planted_weights():
    torch.manual_seed(0)
    features = torch.randn(300, 300, 3)
    truth = torch.bernoulli((features @ torch.tensor([2.0, -1.0, 0.0]) - 4).sigmoid()).numpy()
    weights, bias = fit_regression([(features, truth)])
    assert [*weights, bias] == pytest.approx([2, -1, 0, -4], abs=0.12)


def test_scores_go_beside_the_table_s_own_columns(trained, alignments, megalite, tmp_path):
    file, table, out = alignments / "family13.a3m", tmp_path / "mutants.csv", tmp_path / "scores.csv"
    query = read_alignment(file).query
    names = [f"{letter}{place}W" for place, letter in enumerate(query, 24)]
    table.write_text("note,mutant,DMS_score\n" + "".join(f"=x,{name},{-i}\n" for i, name in enumerate(names)))
    message = f"mutants.csv, line 2: {names[0]} has the wild type {query[0]}, but the query has {query[7]}"
    megalite(
        "score", trained, file, "--mutants", table, "--output", out, "--offset", 16, fails=[message, "--offset 23"]
    )
    output = megalite(
        "score",
        trained,
        file,
        "--mutants",
        table,
        "--output",
        out,
        "--offset",
        23,
        "--max-rows",
        4,
        "--ensemble",
        2,
        "--device",
        "cpu",
    )
    rows = list(csv.DictReader(out.read_text().splitlines()))
    scores = [float(row["score"]) for row in rows]
    expected = load_model(trained, "cpu").score(read_alignment(file), names, 23, max_rows=4, ensemble=2)
    assert scores == pytest.approx(expected, abs=1e-5) and (rows[1]["note"], rows[1]["DMS_score"]) == ("'=x", "-1")
    rho = np.corrcoef(np.argsort(np.argsort(scores)), -np.arange(len(names)))[0, 1]
    assert float(output.split("DMS_score: ")[1].split()[0]) == pytest.approx(rho, abs=0.01)  # ties share a rank
    assert f"scored {19 * len(query)} mutants" in megalite("score", trained, file, "--output", out)


def test_real_structures_give_the_known_maps_and_the_yardstick_its_known_precision(real_data):
    structures = Structures([str(real_data / "protein/structures")])
    for name in ("1h75_1_A", "2fyt_1_A", "2zc3_1_C", "3o14_1_A"):
        alignment = read_alignment(next((real_data / "protein/families/valid").glob(f"{name}.*")))
        known, ours = (
            np.load(real_data / f"protein/contacts/{name}.npz")["contacts"],
            read_contacts(structures.find(name), alignment.query),
        )
        far = np.triu(~np.isnan(ours), 6)
        assert (ours != known)[far].sum() < 0.1 * known[far].sum()
    query = "WW" + alignment.query[:50] + "WWWW" + alignment.query[50:]  # residues that the structure lacks
    shifted = read_contacts(structures.find(name), query)
    assert np.isnan(shifted[[0, 1, 53]]).all() and np.array_equal(shifted[2:40, 70:], ours[:38, 64:], equal_nan=True)
    family = read_alignment(next((real_data / "protein/families").rglob("PF00254_2PPN_A.*")))
    truth = np.load(real_data / "protein/contacts/PF00254_2PPN_A.npz")["contacts"]
    assert precision(mutual_information(family.rows), truth) == pytest.approx(0.25, abs=0.03)


def test_an_mmcif_file_s_best_chain_is_found_among_protein_and_dna(real_data):
    gemmi, path = pytest.importorskip("gemmi"), str(real_data / "protein/structures/2q2k.cif.gz")
    chain = gemmi.read_structure(path)[0]["A"].get_polymer()
    query, places = (
        chain.make_one_letter_sequence(),
        np.array([(r.find_atom("CB", "*") or r.get_ca()).pos.tolist() for r in chain]),
    )
    structures = Structures([path])
    assert [structures.find(name).chain for name in ("2q2k", "2q2k_A", "2Q2KB", "x/2q2k_A/hits")] == [
        None,
        "A",
        "B",
        "A",
    ]
    match = structures.find("2q2k_A")
    assert (read_contacts(match, query) == (np.linalg.norm(places[:, None] - places, axis=-1) < 8)).all()
    assert np.nansum(read_contacts(Match(match.file, None), query)) > 5 * len(query)
    with pytest.raises(UserError, match="the query is not chain A"):
        read_contacts(match, "W" * 60)


def test_load_model_on_each_device_gives_the_cpu_s_results(trained, alignments, device):
    alignment = read_alignment(alignments / "family13.a3m")
    expected = load_model(trained, "cpu").embed(alignment)
    np.testing.assert_allclose(load_model(trained, device, "fp32").embed(alignment), expected, atol=1e-3)
    np.testing.assert_allclose(load_model(trained, device, "bf16").embed(alignment), expected, atol=0.15)
    assert device == "cpu" or not torch.backends.cuda.cudnn_sdp_enabled()


def test_no_output_replaces_an_input(trained, alignments, maps, megalite, tmp_path):
    file = alignments / "family13.a3m"
    megalite("contacts", trained, file, "--structure", maps, "--output", maps, fails=["is also --structure"])
    truth = tmp_path / "family13.npy"
    np.save(truth, np.load(maps / "family13.npz")["contacts"])
    before = truth.read_bytes()
    megalite("contacts", trained, file, "--structure", truth, "--output", tmp_path, fails=["is an input"])
    (table := tmp_path / "mutants.csv").write_text("mutant\nWT\n")
    megalite("score", trained, file, "--mutants", table, "--output", table, fails=["is an input"])
    assert truth.read_bytes() == before and table.read_text() == "mutant\nWT\n" and len(list(tmp_path.iterdir())) == 2
