"""What kind of file an input is taken for, and what an alignment keeps of what its file says."""

import pytest

from megalite import read_alignment
from megalite.data.indexed import find_prefix, open_corpus
from megalite.formats.alignments import find_alignments
from megalite.formats.inputs import find_input
from megalite.formats.mutants import Assay
from megalite.formats.proteins import to_letters

ONE, OTHER = "MKVLAAGIWDEF", "HHPQRSTY"


@pytest.mark.parametrize(
    ("name", "text", "content", "items"),
    [
        ("a.txt", "A multiple sequence alignment puts proteins in rows.\nIts columns differ.\n\nMore.\n", "text", 2),
        ("a.txt", f"{' '.join(ONE)}\n" * 30, "sequences", 30),
        ("a.csv", f"id,sequence\na,{ONE}\nb,{OTHER}\n", "sequences", 2),
        ("a.txt", f"```fasta\n>q\n{ONE}\n>r\n{ONE}\n```\n", "alignments", 1),
    ],
)
def test_a_file_is_taken_for_what_it_holds(name, text, content, items, megalite, tmp_path):
    (tmp_path / name).write_text(text)
    megalite("preprocess", "--input", tmp_path / name, "--output-prefix", tmp_path / "set")
    corpus = open_corpus(find_prefix(str(tmp_path / "set")))
    assert (corpus.content, len(corpus)) == (content, items)
    assert content != "sequences" or to_letters(corpus[0]) == ONE


@pytest.mark.parametrize("queries", [[ONE + OTHER], [ONE + "-" * 8, "-" * 12 + OTHER]], ids=["paired", "unpaired"])
def test_a_complex_keeps_both_chains(queries, megalite, tmp_path):
    rows = [*queries, "-" * 12 + "HHPQRSTW"]
    (tmp_path / "complex.a3m").write_text("#12,8\t1,1\n" + "".join(f">10{i}\n{row}\n" for i, row in enumerate(rows)))
    assert list(map(to_letters, read_alignment(tmp_path / "complex.a3m").rows)) == [ONE + OTHER, rows[-1]]
    assert "chains of 12 and 8" in megalite("inspect", tmp_path / "complex.a3m")


def test_a_database_s_entries_have_their_index_s_names_in_the_data_s_order(tmp_path):
    first, second = f">q\n{ONE}\n\0", f">q\n{OTHER}\n\0"
    (tmp_path / "db_a3m.ffdata").write_text(first + second)
    (tmp_path / "db_a3m.ffindex").write_text(f"globin\t{len(first)}\t{len(second)}\nkinase\t0\t{len(first)}\n")
    found = [(one.name, one.query) for one in find_alignments([str(tmp_path / "db_a3m.ffdata")])]
    assert found == [("kinase", ONE), ("globin", OTHER)]


def test_mutants_are_numbered_by_the_header_where_that_fits(capsys, tmp_path):
    (tmp_path / "a.a3m").write_text(f">ENZYME/24-35\n{ONE}\n")
    alignment = read_alignment(tmp_path / "a.a3m")
    for names in ("M24A\nV26C\n", "M1A\nV3C\n"):
        (tmp_path / "mutants.csv").write_text(f"mutant\n{names}")
        assay = Assay.read(find_input(str(tmp_path / "mutants.csv")), None, alignment, None)
        assert [mutant[0].place for mutant in assay.mutants] == [0, 2]
    assert Assay.of_all_singles(alignment, None).rows[0] == ["M24A"]
