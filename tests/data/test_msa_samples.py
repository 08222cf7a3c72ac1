import numpy as np
import pytest

from megalite import UserError
from megalite.config import Config
from megalite.data.alignments import to_item
from megalite.data.indexed import Corpus
from megalite.data.msa_dataset import build_datasets
from megalite.data.samples import Order
from megalite.data.sources import Share, parse_split, split_documents
from megalite.formats.proteins import CLS, MASK
from megalite.model.msa.samples import MSASamples
from megalite.native import native
from tests.data import reference


def samples_of(*alignments, **flags):
    corpus = Corpus.in_memory("test", [[to_item(one)] for one in alignments])
    return MSASamples(Share(corpus, range(len(alignments)), None), Order(1, shuffled=True), Config(**flags).freeze())


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32])
def test_the_helper_builds_what_the_reference_does(dtype):
    random = np.random.default_rng(0)
    for _ in range(100):
        alignment = random.integers(5, 31, random.integers(1, 30, 2)).astype(dtype)
        sizes = random.integers([2, 1, 2], [40, 40, 400]).tolist()
        settings = int(random.integers(2**63)), *sizes, bool(random.integers(2)), random.choice([0, 0.15, 1])
        built = native.build_msa_sample(to_item(alignment), *settings)
        for ours, expected in zip(built, reference.msa_sample(alignment, *settings), strict=True):
            np.testing.assert_array_equal(ours, expected)


def test_masks_have_the_published_rates_and_are_fresh_each_epoch():
    alignment = np.random.default_rng(0).integers(5, 31, (200, 199), np.uint8)
    samples = samples_of(alignment, max_tokens=40000, max_length=200)
    sample = samples[0]
    scored = sample["labels"] >= 0
    assert (sample["text"][:, 0] == CLS).all() and not scored[:, 0].any()
    np.testing.assert_array_equal(sample["raw_msa_sample"], alignment)
    assert scored[:, 1:].mean() == pytest.approx(0.15, abs=1e-4)
    assert (sample["text"][scored] == MASK).mean() == pytest.approx(0.8, abs=0.02)
    assert (sample["text"][scored] == sample["labels"][scored]).mean() == pytest.approx(0.104, abs=0.015)
    assert (samples[0]["text"] == sample["text"]).all() and (samples[1]["labels"] != sample["labels"]).any()


@pytest.mark.parametrize("shift", [0, 2])
def test_a_protein_longer_than_the_position_table_fits_it(shift):
    samples = samples_of(np.full((2, 500), 5, np.uint8), max_position_embeddings=100, fake_input=bool(shift))
    assert max(int(samples.pack([samples.make_sample(i)])["positions"].max()) for i in range(50)) == 99


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_each_epoch_is_a_permutation(size):
    epochs = [[Order(7, True).item(epoch * size + i, size) for i in range(size)] for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(size))
    assert size < 16 or epochs[0] != epochs[1]


def test_every_prefix_of_a_blend_follows_the_weights():
    weights = np.array([0.7, 0.25, 0.05])
    dataset, index = native.build_blending_indices(weights, 1000)
    taken = np.cumsum(dataset[:, None] == np.arange(3), 0)
    assert np.abs(taken - np.arange(1, 1001)[:, None] * weights).max() < 1
    np.testing.assert_array_equal(index, taken[np.arange(1000), dataset] - 1)


@pytest.mark.parametrize(
    ("total", "text", "sizes"),
    [(1000, "969,30,1", [969, 30, 1]), (10, "969,30,1", [8, 1, 1]), (10, "1,0,1", [5, 0, 5]), (1, "9,1", [1, 0, 0])],
)
def test_a_split_divides_whole_items(total, text, sizes):
    assert [len(part) for part in split_documents(total, parse_split(text))] == sizes


def test_the_splits_share_no_item(alignments):
    datasets = build_datasets(Config(data_path=[str(alignments)], split="14,7,2"), [0, 0, 0])
    names = [dataset.name(i) for dataset in datasets for i in range(dataset.num_items)]
    assert sorted(names) == [f"family{i:02}" for i in range(23)]


def test_an_item_that_is_no_alignment_is_refused():
    corpus = Corpus.in_memory("words", [[np.arange(20, dtype=np.uint8)]])
    with pytest.raises(UserError, match="words: item_0 is no alignment"):
        MSASamples(Share(corpus, range(1), None), Order(0, False), Config().freeze())


@pytest.mark.parametrize("row_choice", ["first", "random", "weighted", "diverse"])
def test_a_sample_has_the_query_and_distinct_rows_and_depends_on_its_number_alone(row_choice):
    generator = np.random.default_rng(0)
    for depth in (1, 2, 9, 150, 700):
        alignment = generator.integers(5, 25, (depth, 30)).astype(np.uint8)
        one, other = (samples_of(alignment, max_tokens=31 * 70, row_choice=row_choice) for _ in range(2))
        other.make_sample(3)
        rows = one.make_sample(7).unmasked
        assert np.array_equal(rows, other.make_sample(7).unmasked) and np.array_equal(rows[0], alignment[0])
        assert len({*map(tuple, rows)} & {*map(tuple, alignment)}) == len(rows) == min(depth, 70)


def test_weighted_and_diverse_rows_pass_over_the_redundant_ones():
    """Of 100 rows below the query, 80 are the same. Each of the others has 80 times their weight."""
    alignment = np.random.default_rng(0).integers(5, 25, (101, 30)).astype(np.uint8)
    alignment[1:81] = alignment[1]

    def share_of_copies(row_choice):
        samples = samples_of(alignment, max_tokens=31 * 11, row_choice=row_choice)
        return np.mean([(samples.make_sample(index).unmasked[1:] == alignment[1]).all(1) for index in range(200)])

    assert share_of_copies("first") == 1
    assert share_of_copies("random") == pytest.approx(0.8, abs=0.03)
    assert 0.04 < share_of_copies("weighted") < 0.15
    assert share_of_copies("diverse") < 0.35
