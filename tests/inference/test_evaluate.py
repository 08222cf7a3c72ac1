"""`megalite evaluate`, and its yardsticks against their formulas."""

import csv
import shutil

import numpy as np
import pytest
from scipy.stats import spearmanr

from megalite import load_model, read_alignment
from megalite.cli import main
from megalite.evaluation import judging
from megalite.formats.proteins import AMINO_ACIDS, TOKENS
from megalite.inference.contacts import precision
from megalite.inference.pictures import choose_ticks
from megalite.inference.yardsticks import mean_field_dca
from tests.jobs import Job

TEM_1 = "BLAT_ECOLX_theta_0.2"


def read_rows(path):
    return {row["name"]: row for row in csv.DictReader(path.open())}


def plain_dca(rows):
    """Morcos et al. 2011, in float64."""
    length = rows.shape[1]
    weights = 1 / ((rows[:, None] == rows).mean(2) >= 0.8).sum(1)
    states = np.stack([*(rows == residue for residue in AMINO_ACIDS), ~np.isin(rows, AMINO_ACIDS)], 2)
    covariance = np.cov(states.reshape(len(rows), -1).T, aweights=weights, bias=True)
    inverse = np.linalg.inv(covariance + 4.5 / weights.sum() ** 0.5 * np.eye(21 * length))
    norms = np.linalg.norm(inverse.reshape(length, 21, length, 21)[:, :20, :, :20], axis=(1, 3))
    np.fill_diagonal(norms, 0)
    return norms - np.outer(norms.sum(0), norms.sum(0)) / norms.sum()


@pytest.mark.parametrize("depth", [30, 400], ids=["fewer rows than states", "more"])
def test_dca_is_its_formula(depth):
    generator = np.random.default_rng(0)
    rows = generator.choice([*AMINO_ACIDS[:3], TOKENS.index("-")], (depth, 10)).astype(np.uint8)
    rows[:, 7] = rows[:, 1]
    rows[::3] = rows[0]
    np.testing.assert_allclose(mean_field_dca(rows), plain_dca(rows), atol=1e-4)
    assert mean_field_dca(rows).argmax() in (17, 71)


@pytest.fixture
def folders(alignments, maps, tmp_path):
    """Laid out as ProteinGym and OpenProteinSet do it, with one bad file and some that match nothing."""
    for folder in ("msas/family21/a3m", "maps", "assays"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(alignments / "family17.a3m", tmp_path / f"msas/{TEM_1}.a3m")
    shutil.copy(alignments / "family21.a3m", tmp_path / "msas/family21/a3m/uniclust30.a3m")
    shutil.copy(alignments / "family19.a3m", tmp_path / "msas/<b>lone.a3m")
    (tmp_path / "msas/broken.a3m").write_text(">a\nACDEF\n>b\nACD\n")
    for name in ("family21", "family03"):
        shutil.copy(maps / f"{name}.npz", tmp_path / "maps")
    query = read_alignment(alignments / "family17.a3m").query
    for seed, study in enumerate(("Stiffler_2015", "Firnberg_2014")):
        values = np.random.default_rng(seed).normal(size=len(query))
        lines = [f"{old}{place + 1}{'WY'[old == 'W']},{values[place]}" for place, old in enumerate(query)]
        (tmp_path / f"assays/BLAT_ECOLX_{study}.csv").write_text("\n".join(["mutant,DMS_score", *lines]))
    return [str(tmp_path / "msas"), "--structure", str(tmp_path / "maps"), "--mutants", str(tmp_path / "assays")]


def test_each_figure_is_that_of_the_python_interface_on_the_same_rows(trained, folders, maps, megalite, tmp_path):
    output = megalite("evaluate", trained, *folders, "--max-rows", 5, "--output", tmp_path / "out")
    assert "broken.a3m" in output and "no input is named after family03.npz" in output
    summary = read_rows(tmp_path / "out/summary.csv")
    assert "broken.a3m" in summary["broken"]["note"] and len(summary) == 4

    model = load_model(trained, "cpu")
    family = read_alignment(tmp_path / "msas/family21/a3m/uniclust30.a3m")
    truth = np.load(maps / "family21.npz")["contacts"]
    row = summary["family21/a3m/uniclust30"]
    assert float(row["precision"]) == pytest.approx(precision(model.contacts(family, max_rows=5), truth))
    assert float(row["precision_dca"]) == pytest.approx(precision(plain_dca(family.rows[:5]), truth))
    assert float(row["perplexity"]) == pytest.approx(np.exp(model.masked_loss(family, max_rows=5)))

    protein = read_alignment(tmp_path / f"msas/{TEM_1}.a3m")
    ours, counted = [], []
    for path in (tmp_path / "assays").iterdir():
        mutants, measured = zip(*list(csv.reader(path.open()))[1:], strict=True)
        counts = np.array(
            [
                [1 + (column == TOKENS.index(letter)).sum() for letter in (mutant[-1], mutant[0])]
                for mutant, column in zip(mutants, protein.rows[:5].T, strict=True)
            ]
        )
        ours.append(spearmanr(model.score(protein, mutants, max_rows=5), np.float64(measured))[0])
        counted.append(spearmanr(counts[:, 0] / counts[:, 1], np.float64(measured))[0])
    assert float(summary[TEM_1]["spearman"]) == pytest.approx(np.mean(ours))
    assert float(summary[TEM_1]["spearman_frequencies"]) == pytest.approx(np.mean(counted), abs=0.02)  # ties

    losses = [float(row["loss"]) for row in summary.values() if row["loss"]]
    mean = read_rows(tmp_path / "out/means.csv")["loss"]
    assert min(losses) <= float(mean["low"]) < float(mean["mean"]) < float(mean["high"]) <= max(losses) + 1e-9
    assert float(mean["mean"]) == pytest.approx(np.mean(losses))
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;lone" in page and "<b>" not in page and page.count('src="data:image/png') == page.count("src=") > 2


def test_two_ranks_give_one_s_figures_and_a_second_start_redoes_only_what_changed(trained, folders, megalite, tmp_path):
    words = ["evaluate", str(trained), *folders, "--output"]
    Job(2, main, [*words, str(tmp_path / "two")]).succeeds()
    megalite(*words, tmp_path / "one")
    one, two = (read_rows(tmp_path / name / "summary.csv") for name in ("one", "two"))
    assert list(one) == list(two)
    for name in one.keys() - {"broken"}:
        assert float(two[name]["loss"]) == pytest.approx(float(one[name]["loss"]), abs=1e-5)

    assert "the figures of 3 inputs were in" in megalite(*words, tmp_path / "one")
    (tmp_path / "assays/BLAT_ECOLX_Stiffler_2015.csv").write_text("mutant,DMS_score\nX1A,1\n")
    output = megalite(*words, tmp_path / "one")
    assert "the figures of 2 inputs were in" in output and "Stiffler_2015.csv" in output
    assert "were in" not in megalite(*words, tmp_path / "one", "--max-rows", 2)


def evaluate_with_large_pictures(words):
    judging.draw_contacts = lambda *_: bytes(3 << 20)
    main(words)


def test_a_rank_s_pictures_may_be_more_than_the_store_takes_at_once(trained, tmp_path):
    for folder in ("msas", "maps"):
        (tmp_path / folder).mkdir()
    for name in "abcde":
        (tmp_path / f"msas/{name}.a3m").write_text(">query\nMKVLWAACDE\n>one\nMKILW-ACDE\n")
        np.save(tmp_path / f"maps/{name}.npy", np.eye(10))
    words = ["evaluate", trained, tmp_path / "msas", "--structure", tmp_path / "maps", "--output", tmp_path / "out"]
    Job(2, evaluate_with_large_pictures, list(map(str, words))).succeeds()
    assert list(read_rows(tmp_path / "out/summary.csv")) == list("abcde")
    assert (tmp_path / "out/report.html").stat().st_size > 5 * (4 << 20)


def test_with_no_good_input_it_fails(trained, folders, megalite, tmp_path):
    megalite("evaluate", trained, tmp_path / "msas/broken.a3m", "--output", tmp_path / "out", fails=["broken.a3m"])


@pytest.mark.parametrize(("first", "last"), [(1, 1), (1, 7), (1, 99), (24, 286), (1, 1021)])
def test_no_tick_lies_past_the_ends(first, last):
    ticks = choose_ticks(first, last)
    assert first <= ticks[0] and ticks[-1] <= last and len(ticks) <= 8


def test_a_picture_s_title_names_the_family_where_the_file_does_not(folders, tmp_path):
    assert read_alignment(tmp_path / "msas/family21/a3m/uniclust30.a3m").title == "family21"
    assert read_alignment(tmp_path / f"msas/{TEM_1}.a3m").title == TEM_1
