from collections import Counter

import pytest

from megalite import UserError
from megalite.config import Config
from megalite.data import msa_dataset
from tests.jobs import curve, train

CLUSTERS = {f"family{number:02}": f"family{0 if number < 12 else number // 2 * 2:02}" for number in range(23)}


@pytest.fixture
def table(tmp_path):
    """One cluster of 12, five of 2, and one of 1. It is saved as a spreadsheet would save it."""
    lines = "".join(f"{cluster}\t{member}\r\n" for member, cluster in CLUSTERS.items())
    (tmp_path / "clusters.tsv").write_bytes(lines.encode("utf-8-sig"))
    return str(tmp_path / "clusters.tsv")


def build_datasets(**settings):
    return msa_dataset.build_datasets(Config(**settings), [0, 0, 0])


def names_in(samples, count=None):
    return [samples.name(index) for index in range(count or samples.num_items)]


def test_an_epoch_has_each_cluster_once_and_any_member_may_stand_for_it(alignments, table):
    samples, *_ = build_datasets(data_path=[str(alignments)], split="1", clusters=table)
    drawn = names_in(samples, 7 * 600)
    for start in range(0, len(drawn), 7):
        assert len({CLUSTERS[name] for name in drawn[start : start + 7]}) == 7
    counts = Counter(drawn)
    assert counts["family22"] == 600 and 250 < counts["family12"] < 350
    assert all(25 < counts[f"family{number:02}"] < 75 for number in range(12))


def test_no_cluster_is_divided_and_evaluation_sees_every_member(alignments, table):
    splits = build_datasets(data_path=[str(alignments)], split="3,2,2", clusters=table)
    names = [set(names_in(splits[0], 900)), *(set(names_in(split)) for split in splits[1:])]
    assert [len({CLUSTERS[name] for name in own}) for own in names] == [3, 2, 2]
    assert sum(map(len, names)) == len(set.union(*names)) == 23


def test_training_leaves_out_the_clusters_of_a_held_out_path(alignments, table, capsys):
    paths = {"train_data_path": [str(alignments)], "valid_data_path": [str(alignments / "family05.a3m")]}
    samples, *_ = build_datasets(**paths, clusters=table)
    assert min(names_in(samples, 200)) == "family12"
    assert "leaves out 1 cluster" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tb\tc\n", "line 1: it has 3 cells"),
        ("a\tb\nc\tb\n", "line 2: b is in a second"),
        ("a\tb\n", "names no item"),
    ],
)
def test_a_bad_table_is_refused(alignments, tmp_path, text, message):
    (tmp_path / "table.tsv").write_text(text)
    with pytest.raises(UserError, match=message):
        build_datasets(data_path=[str(alignments)], clusters=str(tmp_path / "table.tsv"))


@pytest.mark.parametrize("script", ["pretrain_msa.py", "pretrain_bert.py"])
def test_two_ranks_draw_what_one_does(script, alignments, table, tmp_path):
    flags = f"--clusters {table} --split 5,2 --num-layers 1 --hidden-size 16 --global-batch-size 4 --train-iters 4"
    flags += " --log-interval 1 --fp32 --no-compile"
    if script == "pretrain_msa.py":
        flags += f" --data-path {alignments} --max-tokens 64 --row-choice weighted"
    else:
        records = (f">{name}\n{(alignments / f'{name}.a3m').read_text().split()[1]}\n" for name in CLUSTERS)
        (tmp_path / "queries.fasta").write_text("".join(records))
        flags += f" --data-path {tmp_path}/queries.fasta --seq-length 16"
    train(script, tmp_path / "one", flags)
    train(script, tmp_path / "two", flags, data=2)
    assert curve(tmp_path / "two") == pytest.approx(curve(tmp_path / "one"), abs=1e-4)
