"""Alignment files as the field's programs write them."""

import bz2
import csv
import gzip
import hashlib
import lzma
import random
import sys
import textwrap

import numpy as np
import pytest

from megalite.config.groups import InputSettings
from megalite.data.alignments import thin
from megalite.formats import inputs
from megalite.formats.alignments import find_alignments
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


def random_rows(generator):
    """Rows with lower-case insertions, and what they should read as."""
    width = generator.randint(12, 90)
    rows = [
        "".join(generator.choices("ACDEFGHIKLMNPQRSTVWY" + "-" * 4 * bool(row), k=width))
        for row in range(generator.randint(1, 6))
    ]
    inserts = {place: generator.randint(1, 3) for place in generator.sample(range(width), 3)}
    cells = [
        [
            letter + "".join(generator.choices("aw." if row else ".", k=inserts.get(place, 0)))
            for place, letter in enumerate(text)
        ]
        for row, text in enumerate(rows)
    ]
    return ["".join(row) for row in cells], rows


def fasta(rows, generator):
    wrap = generator.choice([7, 60, 999])
    records = [
        ">same name // x\n" + "\n".join(textwrap.wrap(row + "*" * (wrap == 60), wrap, break_on_hyphens=False))
        for row in rows
    ]
    return "#12\t1\n>ss_pred\nCCHH\n" * (wrap == 7) + "\n".join(records) + "\n"


def blocks(rows, head, between, tail):
    parts = [
        "".join(f"seq/{i}   {row[at : at + 25]}\n" for i, row in enumerate(rows)) + between
        for at in range(0, len(rows[0]), 25)
    ]
    return head + "\n".join(parts) + tail


WRITERS = {
    "a2m": lambda rows, generator: fasta(rows, generator) + "\0",
    "a3m": lambda rows, generator: fasta([row.replace(".", "") for row in rows], generator) + "\0",
    "sto": lambda rows, _: blocks(rows, "# STOCKHOLM 1.0\n#=GF DR http://x\n\n", "#=GC RF xx\n", "//\n"),
    "aln": lambda rows, _: blocks(
        [row.upper().replace(".", "-") for row in rows], "CLUSTAL W\n\n", "        *:.\n", "//\n"
    ),
    "txt": lambda rows, _: "\n".join(row.upper().replace(".", "-") for row in rows) + "\n//",
}
PACKERS = [bytes, gzip.compress, bz2.compress, lzma.compress, lambda data: zstd().compress(data)]


def zstd():
    return pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


@pytest.mark.parametrize("form", WRITERS)
def test_random_alignments_come_back_from_each_format_encoding_and_compression(form, tmp_path):
    generator = random.Random(0)
    for _ in range(40):
        written, expected = zip(*(random_rows(generator) for _ in range(generator.randint(1, 3))), strict=True)
        text = "\n".join(WRITERS[form](rows, generator) for rows in written).replace(
            "\n", generator.choice(["\n", "\r\n", "\r"])
        )
        (tmp_path / "file").write_bytes(
            generator.choice(PACKERS)(text.encode(generator.choice(["utf-8", "utf-8-sig", "utf-16"])))
        )
        assert read(tmp_path / "file") == list(expected)


def test_every_letter_and_gap_reads_alike_at_every_place_in_a_row(tmp_path):
    plain = "ABCDEFGHIJKLMNOPQRSTUVWXYZ-_~"
    for shift in range(33):
        rows = ["W" * (shift + len(plain)), "W" * shift + plain, "W" * shift + " \t" + plain.lower()]
        (tmp_path / "file").write_text("".join(f">row\n{row}\n" for row in rows).rstrip())
        expected = "W" * shift + "ABCDEFGHIXKLMNOPQRSTUVWXYZ---"
        assert read(tmp_path / "file") == [[rows[0], expected, expected]]


def test_thinning_follows_its_rule():
    generator = np.random.default_rng(0)
    rows = generator.choice([5, 6, 30], (60, 12)).astype(np.uint8)
    rows[0], kept = 5, [0]
    for index, row in list(enumerate(rows))[1:]:
        residues = row != 30
        if residues.mean() >= 0.6 and all((rows[other] == row)[residues].mean() <= 0.7 for other in kept):
            kept.append(index)
    assert (
        len(kept) > 5
        and thin(rows, InputSettings(min_coverage=0.6, max_identity=0.7, max_rows=5)).tolist()
        == rows[kept[:5]].tolist()
    )


def test_input_that_expands_without_end_is_refused(megalite, monkeypatch, tmp_path):
    monkeypatch.setattr(inputs, "FREE_BYTES", 1 << 20)
    (tmp_path / "bomb.a3m.xz").write_bytes(lzma.compress(b">a\n" + b"AAAA\n" * 4_000_000))
    megalite("inspect", tmp_path / "bomb.a3m.xz", fails=["expands over"])
