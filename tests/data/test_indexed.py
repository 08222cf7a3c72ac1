"""The dataset's files, and the cache of raw files."""

import gc
import os
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import pytest

from megalite import UserError
from megalite.config import Config
from megalite.data.indexed import Document, find_prefix, open_corpus, write_corpus
from megalite.data.msa_dataset import build_datasets
from tests.jobs import Job

DOCUMENTS = [Document("a", [np.array([1, 2, 3]), np.array([300])]), Document("b\n\u00e9", [np.array([5, 6])])]


@pytest.fixture
def prefix(tmp_path):
    write_corpus(str(tmp_path / "set_text_document"), DOCUMENTS, 1000, {})
    return str(tmp_path / "set_text_document")


def test_the_files_have_megatron_s_layout(prefix):
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ3i3q3q", 1, 8, 3, 3, 3, 1, 2, 0, 6, 8, 0, 2, 3)
    assert Path(prefix + ".idx").read_bytes() == index
    assert Path(prefix + ".bin").read_bytes() == struct.pack("<6H", 1, 2, 3, 300, 5, 6)
    assert find_prefix(prefix.removesuffix("_text_document")) == find_prefix(prefix + ".bin") == prefix
    assert open_corpus(prefix).name(1) == "b\n\u00e9"


def test_an_item_outlives_its_dataset(prefix):
    item = open_corpus(prefix)[2]
    gc.collect()
    assert item.tolist() == [5, 6]


@pytest.mark.parametrize(
    ("ending", "change", "cause"),
    [
        (".bin", lambda data: data[:-2], "has 10 bytes"),
        (".bin", lambda data: data[::-1], "are not the files"),
        (".idx", lambda data: data[:-1], "header promises"),
        (".idx", lambda data: data[:20], "cut short"),
        (".idx", lambda data: data[:34] + b"\2" + data[35:], "disagree"),
        (".json", lambda data: data[:9], "damaged"),
        (".json", lambda data: data.replace(b'"version": 2', b'"version": 99'), "Upgrade"),
    ],
)
def test_damaged_or_mismatched_files_are_refused(prefix, ending, change, cause):
    path = Path(prefix + ending)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=cause):
        open_corpus(prefix)


def write_until_killed(prefix):
    def documents():
        yield Document("new", [np.zeros(100_000)])
        os.kill(os.getpid(), signal.SIGKILL)

    write_corpus(prefix, documents(), 1000, {})


def test_killed_preprocessing_leaves_nothing_that_opens_and_spares_the_old_dataset(prefix):
    for name in (prefix, prefix + "2"):
        assert Job(1, write_until_killed, name).wait().statuses == [-signal.SIGKILL]
    assert len(open_corpus(prefix)) == 3 and find_prefix(prefix + "2") is None


def open_raw(folder, cache):
    corpus = build_datasets(Config(train_data_path=[str(folder)], data_cache_path=str(cache)), [0, 0, 0])[0].corpus
    return len(corpus), corpus.fingerprint


def test_of_processes_that_need_one_cache_one_builds_it(alignments, tmp_path):
    job = Job(4, open_raw, alignments, tmp_path)
    assert len(set(job.results())) == 1 and job.output.count("indexing") == 1


def test_a_stale_or_damaged_cache_is_rebuilt(alignments, tmp_path):
    folder, cache = shutil.copytree(alignments, tmp_path / "raw"), tmp_path / "cache"
    before, file = open_raw(folder, cache), folder / "family00.a3m"
    times = file.stat()
    file.write_text(">row0\nWWWWW\n")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))  # the same size and date
    after = open_raw(folder, cache)
    assert after[0] == before[0] and after != before
    next(cache.glob("*.bin")).write_bytes(b"cut")
    assert open_raw(folder, cache) == after
