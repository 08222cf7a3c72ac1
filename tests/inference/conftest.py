import numpy as np
import pytest

from megalite import read_alignment
from tests.jobs import train


@pytest.fixture(scope="package")
def maps(alignments, tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("maps"), np.random.default_rng(0)
    for path in alignments.iterdir():
        upper = np.triu(generator.random((len(read_alignment(path).query),) * 2) < 0.3)
        np.savez(folder / path.stem, contacts=upper | upper.T)
    return folder


@pytest.fixture(scope="package")
def trained(small_msa, tmp_path_factory):
    train("pretrain_msa.py", run := tmp_path_factory.mktemp("run"), small_msa, tensor=2)
    return run
