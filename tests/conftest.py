import json
import os
import random

import numpy as np
import pytest
import torch

from megalite.cli import main
from megalite.data.generated import generated_text, topic_of
from tests.jobs import ROOT

_needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


def pytest_configure():
    """The tests run side by side, so a second thread would only spin while it waits for a core."""
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that they start
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # spares Inductor a trial build for each of the CPU's vector units


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=_needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Raw files are indexed in a folder of the tests' own. Downloaded models stay where they are."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(home, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    folder = ROOT / os.environ.get("MEGALITE_TEST_DATA", "../shared/data")
    if not folder.is_dir():
        pytest.skip("the real data are not here: set MEGALITE_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def alignments(tmp_path_factory):
    """A folder of 23 small alignments, no two of one shape; the first has one row, and the second one column."""
    folder, random = tmp_path_factory.mktemp("alignments"), np.random.default_rng(0)
    letters = np.array(list("ACDEFGHIKLMNPQRSTVWY-"))
    for number in range(23):
        rows, columns = 1 + number * 5 % 11, 1 if number == 1 else 5 + number
        query = random.integers(20, size=columns)
        ids = np.where(random.random((rows, columns)) < 0.25, random.integers(21, size=(rows, columns)), query)
        ids[0] = query
        text = "".join(f">row{i}\n{''.join(row)}\n" for i, row in enumerate(letters[ids]))
        (folder / f"family{number:02}.a3m").write_text(text)
    return folder


@pytest.fixture(scope="session")
def small_msa(alignments):
    """The flags of a model that takes a step in a few milliseconds."""
    return (
        f"--data-path {alignments} --split 14,7,2 --num-layers 2 --hidden-size 16 --max-tokens 128 --max-length 20 "
        "--msa-shuffle --global-batch-size 4 --train-iters 12 --log-interval 1 --fp32 --no-compile"
    )


_SMALL = "--num-layers 2 --hidden-size 16 --global-batch-size 4 --train-iters 12 --log-interval 1 --fp32 --no-compile"


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """A folder with 60 documents, 61 dialogue pairs and 53 labelled sentences, of many lengths."""
    folder, documents = tmp_path_factory.mktemp("texts"), generated_text()
    (folder / "documents.txt").write_text("\n\n".join(" ".join(one) for one in documents[:60]))
    pairs = ({"prompt": one[0], "reply": " ".join(one[1 : 2 + len(one) % 3])} for one in documents[:61])
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (folder / "topics.csv").write_text(
        "text,label\n" + "".join(f"{' '.join(one)},{topic_of(one[0])}\n" for one in documents[:53])
    )
    return folder


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    """Records of visits, with a planted rule: the label says whether E11.9 is among the codes."""
    path, generator = tmp_path_factory.mktemp("records") / "records.jsonl", random.Random(0)
    with path.open("w") as file:
        for _ in range(1600):
            visits = [
                [f"I{generator.randrange(20)}.{generator.randrange(2)}" for _ in range(generator.randint(1, 3))]
                for _ in range(generator.randint(1, 4))
            ]
            if label := generator.randrange(2):
                generator.choice(visits).append("E11.9")
            print(json.dumps({"visits": visits, "label": label}), file=file)
    return path


@pytest.fixture(scope="session")
def small_bert(texts):
    """Its 73 tokens are a prime number, and its pairs are of every length."""
    return f"{_SMALL} --data-path {texts}/documents.txt --split 50,7,3 --tokenizer-type Codes --seq-length 48"


@pytest.fixture(scope="session")
def small_aft(texts):
    flags = "--split 50,7,4 --tokenizer-type Character --seq-length 160 --aft-window 5"
    return f"{_SMALL} --data-path {texts}/pairs.jsonl {flags}"


@pytest.fixture(scope="session")
def small_classifier(texts):
    return f"{_SMALL} --data-path {texts}/topics.csv --split 7,2,1 --tokenizer-type Codes --seq-length 40 --lr 0.01"


@pytest.fixture(scope="session")
def hub():
    """Gives the folder of a public model, or skips the test where that cannot be had."""

    def download(name, weights=True):
        try:
            return pytest.importorskip("huggingface_hub").snapshot_download(
                name, allow_patterns=["*.json", "*.txt", *["model.safetensors"] * weights]
            )
        except Exception as error:
            pytest.skip(f"{name} is not available: {error!r:.100}")

    return download


@pytest.fixture
def megalite(capsys):
    """Runs the `megalite` command and gives its output. With `fails`, that must be one error with those parts."""

    def run(*words, fails=()):
        capsys.readouterr()
        if not fails:
            main(list(map(str, words)))
            return "".join(capsys.readouterr())
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, words)))
        message = capsys.readouterr().err
        assert stopped.value.code == 1 and message.count("error: ") == 1
        for part in fails:
            assert str(part) in message
        return message

    return run


@pytest.fixture(scope="session")
def assay(alignments, tmp_path_factory):
    """A table with a row for each alignment's query, and a label of each kind that follows from its letters."""
    path = tmp_path_factory.mktemp("assay") / "assay.csv"
    rows = ["id,sequence,split,weight,charge,a,b,words,states"]
    for number, file in enumerate(sorted(alignments.iterdir())[2:]):
        query = file.read_text().split()[1]
        weight = "NA" if number == 3 else 5000 + 110 * len(query)
        charge = sum(map(query.count, "KR")) - sum(map(query.count, "DE")) + number / 100
        words = ";".join(letter for letter in "AWY" if letter in query)
        states = "".join("H" if letter in "AELMQK" else "E" if letter in "VIYFW" else "C" for letter in query)
        split = ("train", "train", "valid", "train", "test")[number % 5]
        labels = f"{weight},{charge},{int('A' in query)},{'' if number == 5 else int('W' in query)},{words},{states}"
        rows.append(f"{file.stem},{query},{split},{labels}")
    path.write_text("\n".join(rows) + "\n")
    return path


@pytest.fixture(scope="session")
def small_tuning(assay):
    """Its longer proteins are over the length."""
    return f"{_SMALL} --data-path {assay} --seq-length 16 --max-tokens 64 --lr 0.01"


@pytest.fixture(scope="session")
def small_msa_tuning(small_tuning, alignments):
    return f"{small_tuning} --alignments {alignments} --msa-shuffle"
