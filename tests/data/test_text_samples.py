import json

import numpy as np
import pytest

from megalite.config import Config
from megalite.data import aft_dataset
from megalite.data.indexed import Corpus, Document, open_corpus, write_corpus
from megalite.data.loader import balance
from megalite.data.samples import Order
from megalite.data.sources import Share
from megalite.model.aft.samples import Windows
from megalite.model.bert.samples import BertSamples
from megalite.native import native
from megalite.tokenizer.lists import NullTokenizer

TOKENIZER = NullTokenizer({"type": "NullTokenizer", "size": 100_000})


def counting(content="sentences", longest=9):
    """Document `d` counts up from `1000 d`, so a token shows where it came from."""
    generator = np.random.default_rng(0)
    sizes = [
        generator.integers(1, longest, generator.integers(1, 9) if content == "sentences" else 1) for _ in range(40)
    ]
    return Corpus.in_memory(
        "test",
        [np.split(1000 * d + np.arange(own.sum()), own.cumsum()[:-1]) for d, own in enumerate(sizes)],
        content=content,
    )


def bert_samples(corpus, **flags):
    share = Share(corpus, range(corpus.num_documents), None)
    return BertSamples(share, Order(0, True), Config(**flags).freeze(), TOKENIZER)


def runs(samples, index):
    sample = samples[index]
    tokens = np.where(sample["labels"] >= 0, sample["labels"], sample["text"])[sample["padding_mask"] > 0]
    assert tokens[0] == TOKENIZER.cls and tokens[-1] == TOKENIZER.sep
    return [part[1:] for part in np.split(tokens[:-1], np.flatnonzero(tokens[:-1] == TOKENIZER.sep))], sample


@pytest.mark.parametrize("task", ["nsp", "sop"])
def test_a_pair_s_label_says_whether_its_second_part_follows_its_first(task):
    samples = bert_samples(counting(), seq_length=16, sentence_task=task)
    labels = []
    for index in range(400):
        (a, b), sample = runs(samples, index)
        labels.append(sample["is_random"])
        assert (b[0] != a[-1] + 1) == labels[-1] and sample["types"].sum() == len(b) + 1
        assert not labels[-1] or (a[0] == b[-1] + 1 if task == "sop" else a[0] // 1000 != b[0] // 1000)
    assert np.mean(labels) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(("content", "longest"), [("sentences", 30), ("text", 90)])
def test_with_no_second_task_an_epoch_has_each_token_once(content, longest):
    corpus = counting(content, longest)
    samples = bert_samples(corpus, seq_length=16, bert_no_binary_head=True)
    assert (
        sorted(token for index in range(samples.num_items) for token in runs(samples, index)[0][0])
        == corpus.tokens.tolist()
    )


def test_an_over_long_record_keeps_its_latest_visits():
    corpus = Corpus.in_memory(
        "test", [[np.arange(9), np.array([0, 0, 0, 1, 1, 1, 2, 2, 3]), np.array([1])]], content="records"
    )
    (tokens,), sample = runs(bert_samples(corpus, seq_length=7, sentence_task="label"), 0)
    assert tokens.tolist() == [6, 7, 8] and sample["types"][:5].tolist() == [0, 2, 2, 3, 3] and sample["is_random"] == 1


def test_masks_take_whole_words_at_the_published_rates_and_never_a_special_token():
    kinds, tokens = np.array([0, 1, 2, 0, 1], np.uint8), np.tile([0, 1, 2, 2, 1], 20000)
    masked, labels = native.mask_tokens(tokens, kinds, np.array([4]), 7, 0.15, 3)
    scored = (labels >= 0).reshape(-1, 5)
    assert scored.sum() == 12000 and not scored[:, 0].any() and (scored[:, 1:4] == scored[:, 1:2]).all()
    assert [np.mean(masked[labels >= 0] == token) for token in (3, 4)] == pytest.approx([0.8, 0.1], abs=0.02)
    assert (masked == tokens)[labels < 0].all() and (labels == tokens)[labels >= 0].all()


def test_held_out_windows_score_each_token_once_and_training_ones_move():
    corpus, settings = counting(), Config(seq_length=13).freeze()
    share = Share(corpus, range(5, 30), None)
    held_out, training = (Windows(share, Order(0, shuffled), settings, TOKENIZER) for shuffled in (False, True))
    labels = np.concatenate([held_out[index]["labels"] for index in range(held_out.num_items)])
    assert labels[labels >= 0].tolist() == [token for token in corpus.tokens if 5000 < token < 30000]
    assert len({training._start(epoch * training.num_items) % 13 for epoch in range(9)}) > 3


def test_pairs_are_framed_dropped_and_weighted(tmp_path, capsys):
    pairs = [("a b", "a"), ("a", "c a"), ("a a a a", "b b")]
    (tmp_path / "pairs.jsonl").write_text("\n".join(json.dumps({"prompt": a, "reply": b}) for a, b in pairs))
    config = Config(
        train_data_path=[str(tmp_path)],
        tokenizer_type="Codes",
        seq_length=5,
        score_reply_only=True,
        frequency_penalty=0.5,
    )
    samples = aft_dataset.build_datasets(config, [0, 0, 0])[0]
    a, b, c, sos, eos = 5, 6, 7, config.tokenizer.sos, config.tokenizer.eos
    assert "1 of 3 pairs are over" in capsys.readouterr().out
    batch = samples.pack(sorted(map(samples.make_sample, range(2)), key=lambda sample: -sample.tokens[1]))
    assert batch["tokens"].tolist() == [a, b, sos, a, a, sos, c, a] and batch["labels"].tolist() == [a, eos, c, a, eos]
    assert batch["weights"].tolist() == pytest.approx(np.array([0.5, 0.5, 0.75, 0.5, 0.5]) / 0.55)


def test_samples_are_dealt_to_even_the_load():
    costs = [9, 1, 8, 1, 7, 2, 9, 1, 3]
    hands = balance(range(9), costs, 2)
    assert sorted(hands[0] + hands[1]) == list(range(9)) and list(map(len, hands)) == [5, 4]
    assert abs(np.subtract(*(sum(costs[i] for i in hand) for hand in hands))) <= 1


def test_megatron_core_reads_our_files_and_we_read_its(tmp_path):
    theirs, generator = pytest.importorskip("megatron.core.datasets.indexed_dataset"), np.random.default_rng(0)
    for size, dtype in ((200, np.uint8), (60000, np.uint16), (100_000, np.int32)):
        documents = [
            [generator.integers(size, size=generator.integers(1, 9)) for _ in range(generator.integers(1, 4))]
            for _ in range(20)
        ]
        write_corpus(ours := str(tmp_path / f"ours{size}"), (Document("", one) for one in documents), size, {})
        builder = theirs.IndexedDatasetBuilder(f"{tmp_path}/{size}.bin", dtype)
        for document in documents:
            builder.add_document(np.concatenate(document), list(map(len, document)))
        builder.finalize(f"{tmp_path}/{size}.idx")
        for dataset in (theirs.IndexedDataset(ours), open_corpus(f"{tmp_path}/{size}")):
            assert [dataset[i].tolist() for i in range(len(dataset))] == [
                item.tolist() for one in documents for item in one
            ]
        assert theirs.IndexedDataset(ours).document_indices.tolist() == dataset.bounds.tolist()
