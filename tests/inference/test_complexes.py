"""Chain breaks, from the file or the flag, against a structure whose contacts are known."""

import csv

import numpy as np
import pytest

from megalite import read_alignment
from megalite.formats.structures import Structures, read_contacts
from megalite.inference.contacts import BETWEEN, precision

gemmi = pytest.importorskip("gemmi")

FIRST = "MKTAYIAKQRQISFVKSHFSRQLEERLGLI"
SECOND = "DAEFRHDSGYEVHH"
CHAINS = np.repeat([0, 1], [len(FIRST), len(SECOND)])


def write_structure(path, chains):
    """Each chain is a straight line of atoms, at its own height."""
    lines = []
    for name, sequence, height in chains:
        for number, letter in enumerate(sequence, 1):
            residue = gemmi.expand_one_letter(letter, gemmi.ResidueKind.AA)
            for atom in ("CA", "CB")[: 1 + (letter != "G")]:
                place = f"{3.8 * number:8.3f}{height:8.3f}{0:8.3f}"
                lines.append(f"ATOM  {len(lines) + 1:5}  {atom}  {residue} {name}{number:4}    {place}  1.00  0.00")
        lines.append("TER")
    path.write_text("\n".join(lines) + "\n")


@pytest.fixture
def dimer(tmp_path):
    """The file has the chains in the other order, and first a copy of one that touches nothing."""
    write_structure(tmp_path / "dimer.pdb", [("A", SECOND, 90), ("B", SECOND, 7.5), ("C", FIRST, 0)])
    rows = FIRST + SECOND, FIRST + "-" * len(SECOND), "-" * len(FIRST) + SECOND
    (tmp_path / "plain.a3m").write_text("".join(f">{number}\n{row}\n" for number, row in enumerate(rows)))
    (tmp_path / "dimer.a3m").write_text(f"#{len(FIRST)},{len(SECOND)}\t1,1\n" + (tmp_path / "plain.a3m").read_text())
    return tmp_path


def test_each_chain_is_matched_and_precision_keeps_within_and_between_apart(dimer):
    alignment = read_alignment(dimer / "dimer.a3m")
    match = Structures([str(dimer / "dimer.pdb")]).find("dimer")
    truth = read_contacts(match, alignment.query, alignment.chain_lengths)
    assert (truth[: len(FIRST), len(FIRST) :] == np.eye(len(FIRST), len(SECOND))).all()
    assert precision(truth, truth, BETWEEN, chains=CHAINS) == 1
    assert precision(truth, truth, "long", chains=CHAINS) == 0
    assert precision(truth, truth, "long") > 0


def test_the_flag_gives_what_the_header_does(trained, dimer, megalite):
    structure = "--structure", dimer / "dimer.pdb"
    by_header = megalite("contacts", trained, dimer / "dimer.a3m", *structure, "--output", dimer / "a")
    by_flag = megalite(
        "contacts", trained, dimer / "plain.a3m", *structure, "--chain-breaks", 30, "--output", dimer / "b"
    )
    assert "between" in by_header and by_header.split("between")[1][:60] == by_flag.split("between")[1][:60]

    megalite("evaluate", trained, dimer / "dimer.a3m", *structure, "--output", dimer / "c")
    (row,) = csv.DictReader((dimer / "c/summary.csv").open())
    between = np.load(dimer / "a/dimer.npy")[: len(FIRST), len(FIRST) :]
    best = np.argsort(-between, None)[: len(SECOND)]
    assert float(row["precision_between"]) == pytest.approx(np.eye(*between.shape).ravel()[best].mean())


def test_a_break_or_a_chain_that_does_not_fit_is_named(trained, dimer, megalite):
    words = "contacts", trained, dimer / "dimer.a3m", "--output", dimer / "out"
    megalite(*words, "--chain-breaks", 44, fails=["--chain-breaks 44", "from 1 to 43"])
    write_structure(dimer / "one.pdb", [("A", FIRST, 0)])
    megalite(*words, "--structure", dimer / "one.pdb", fails=["columns 31 to 44", "any other chain"])
