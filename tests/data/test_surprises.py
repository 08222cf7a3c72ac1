"""Data that would be doubled, leaked, passed over or destroyed."""

import shutil

import numpy as np
import pytest

from megalite.config import Config
from megalite.config.groups import InputSettings
from megalite.data.alignments import thin
from megalite.data.indexed import find_prefix, open_corpus
from megalite.data.msa_dataset import build_datasets
from megalite.files import UniqueNames
from megalite.formats.proteins import GAP
from megalite.messages import forget_notices


@pytest.fixture
def build(capsys):
    def run(**flags):
        forget_notices()
        datasets = build_datasets(Config(**flags), [0, 0, 0])
        return datasets, capsys.readouterr().out

    return run


def test_a_file_that_is_given_twice_is_read_once(build, alignments):
    (train, *_), output = build(train_data_path=[str(alignments), str(alignments / "family03.a3m")])
    assert train.num_items == 23 and "family03.a3m is given twice" in output


def test_held_out_items_that_are_in_training_are_counted(build, alignments, tmp_path):
    shutil.copy(alignments / "family05.a3m", tmp_path / "renamed.a3m")
    (tmp_path / "new.a3m").write_text(">q\nMKV\n")
    _, output = build(train_data_path=[str(alignments)], valid_data_path=[str(tmp_path)])
    assert "has 1 of the valid set's 2 records, such as renamed" in output
    assert "also has" not in build(data_path=[str(alignments)], split="14,7,2")[1]


def test_a_blend_weight_that_is_never_drawn_is_named(build, alignments):
    files = [str(alignments / name) for name in ("family03.a3m", "family04.a3m")]
    assert "weight 1e-07 is too small" in build(train_data_path=["1", files[0], "1e-7", files[1]])[1]
    assert "too small" not in build(train_data_path=["1", files[0], "0.1", files[1]])[1]


@pytest.mark.parametrize("sharded", [False, True])
def test_merging_twice_in_one_folder_gives_the_same_dataset(sharded, alignments, megalite, tmp_path):
    for part in range(2):
        flags = ["--shard", f"{part}/2"] if sharded else ["--include", f"family{part}*"]
        megalite("preprocess", "--input", alignments, *flags, "--output-prefix", tmp_path / f"part{part}")
    for _ in range(2):
        megalite("merge", "--input", tmp_path, "--output-prefix", tmp_path / "all")
        assert len(open_corpus(find_prefix(str(tmp_path / "all")))) == (23 if sharded else 20)
    for inputs in ([tmp_path], [tmp_path / "part0", tmp_path / "part1"]):
        megalite("merge", "--input", *inputs, "--output-prefix", tmp_path / "part0", fails=["would be overwritten"])


def test_a_prefix_with_a_document_and_a_sentence_dataset_is_refused(texts, megalite, tmp_path):
    flags = "--input", texts / "documents.txt", "--tokenizer-type", "Codes", "--output-prefix", tmp_path / "set"
    megalite("preprocess", *flags)
    assert f"--data-path {tmp_path}/set_text_sentence" in megalite("preprocess", *flags, "--split-sentences")
    megalite("inspect", tmp_path / "set", fails=["set_text_document or", "stale"])


@pytest.mark.parametrize("identity", [0.0, 0.5, 0.8, 0.9, 0.99])
def test_thinning_by_the_index_keeps_what_comparing_all_pairs_does(identity):
    generator = np.random.default_rng(0)
    rows = generator.integers(5, 25, (600, 100)).astype(np.uint8)
    for row in range(200, 600):  # near the threshold, on either side
        rows[row] = rows[generator.integers(row)]
        changed = generator.permutation(100)[: max(0, round(100 * (1 - identity)) + generator.integers(-2, 3))]
        rows[row, changed] = generator.integers(5, 25, len(changed))
        rows[row, : generator.integers(20) * (row % 3 == 0)] = GAP
    kept = [0]
    for index, row in list(enumerate(rows))[1:]:
        if ((rows[kept] == row)[:, row != GAP].mean(1) <= identity).all():
            kept.append(index)
    np.testing.assert_array_equal(thin(rows, InputSettings(max_identity=identity)), rows[kept])


def test_a_repeated_name_gets_its_number_without_a_search():
    names = UniqueNames()
    assert [names.make(name) for name in ("a", "a~2", "a", "a")] == ["a", "a~2", "a~3", "a~4"]
    names.given.discard("a~3")  # a search from the start would find this gap
    assert names.make("a") == "a~5"
