"""Alignment files as the field's programs write them."""

import csv
import hashlib

import pytest

from megalite.data.alignments import find_alignments
from megalite.tokenizer import ProteinTokenizer


def read(path):
    return [list(map(ProteinTokenizer().detokenize, one.rows)) for one in find_alignments([str(path)])]


def test_real_files_give_their_known_rows(real_data):
    with (real_data / "protein/formats.tsv").open() as table:
        for known in csv.DictReader(table, delimiter="\t"):
            rows = read(real_data / "protein/formats" / known["file"])[int(known["alignment"])]
            found = len(rows), len(rows[0]), hashlib.sha256("\n".join(rows).encode()).hexdigest()[:16]
            assert found == (int(known["rows"]), int(known["columns"]), known["sha256"]), known["file"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("colabfold_empty.a3m", "is empty"), ("hmmer_20aa-alitest.fa", "not aligned"), ("hmmer_MADE1.sto.gz", "DNA")],
)
def test_real_files_that_are_no_alignments_are_refused(real_data, megalite, name, cause):
    megalite("inspect", real_data / "protein/not_alignments" / name, fails=[name, cause])
