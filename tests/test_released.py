"""Every release's datasets and checkpoints still open, whole. Nothing under tests/released may ever change.

`python -m tests.test_released` writes the folder of a new release.
"""

import json
import shutil

import numpy as np
import pytest

import megalite
from megalite.cli import main
from megalite.data.generated import generated_text, topic_of
from megalite.data.indexed import find_prefix, open_corpus
from tests.jobs import ROOT, curve, train

RELEASED = ROOT / "tests/released"
FLAGS = "--num-layers 1 --hidden-size 8 --global-batch-size 2 --train-iters 4 --log-interval 1 --eval-iters 0 --fp32"
MODELS = {  # the script, its data, and its flags
    "msa": (
        "pretrain_msa.py",
        "alignments",
        "--max-length 12 --max-aligns 4 --max-position-embeddings 12 --max-row-embeddings 4",
    ),
    "bert": ("pretrain_bert.py", "records", "--seq-length 12 --max-position-embeddings 12 --num-tokentypes 0"),
    "aft": ("pretrain_aft.py", "pairs", "--seq-length 96 --aft-bias-rank 2"),
    "classifier": ("finetune_classifier.py", "topics.csv", "--max-position-embeddings 12 --optimizer lamb"),
}
DATASETS = {
    "alignments": [],
    "records": [],
    "pairs": ["--tokenizer-type", "Character"],
    "sentences": ["--split-sentences", "--tokenizer-type", "Codes"],
}


def observe(folder, scratch):
    """What the files hold and give: each dataset's items, each model's output, and the loss of two more steps."""
    seen = {}
    for name in DATASETS:
        corpus = open_corpus(find_prefix(str(folder / name)))
        seen[name] = [*corpus.tokens.tolist(), *corpus.lengths.tolist(), *corpus.bounds.tolist(), len(corpus.name(0))]
    for name, (script, data, flags) in MODELS.items():
        train(script, scratch / name, FLAGS, flags, "--load", folder / name, "--train-data-path", folder / data)
        seen[f"{name} resumed"] = list(curve(scratch / name, "grad norm").values())
    msa, bert, aft, classifier = (megalite.load_model(folder / name, "cpu") for name in MODELS)
    outputs = {
        "contacts": msa.contacts(megalite.read_alignment(folder / "protein.a3m")),
        "embeddings": bert.embed(["a b"])[0],
        "reply": aft.generate_ids("the", greedy=True, max_new_tokens=5),
        "classes": classifier.classify(["the cook"]),
    }
    return seen | {name: np.ravel(output).tolist() for name, output in outputs.items()}


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("*")), ids=lambda folder: folder.name)
def test_a_release_s_files_give_what_they_gave(folder, tmp_path):
    seen = observe(folder, tmp_path)
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        assert seen[name] == pytest.approx(expected, abs=1e-4), name


def write_release(folder):
    (scratch := folder / "scratch").mkdir(parents=True)
    documents = generated_text()[:12]
    raw = {
        "alignments": ">query\nMKVLWAACDE\n>one\nMKILW-ACDE\n>two\nMRVLFAAC--\n",
        "records": '{"visits": [["a", "b"], ["c"]], "label": 1}\n{"visits": [["b"], ["a"]], "label": 0}\n',
        "pairs": "".join(json.dumps({"prompt": one[0], "reply": one[1]}) + "\n" for one in documents[:3]),
        "sentences": "\n\n".join(" ".join(one) for one in documents[:2]),
    }
    for name, flags in DATASETS.items():
        (scratch / name).write_text(raw[name])
        main(["preprocess", "--input", str(scratch / name), "--output-prefix", str(folder / name), *flags])
    (folder / "protein.a3m").write_text(raw["alignments"])
    (folder / "topics.csv").write_text("text,label\n" + "".join(f"{one[0]},{topic_of(one[0])}\n" for one in documents))
    for name, (script, data, flags) in MODELS.items():
        flags += " --exit-interval 2" + " --tokenizer-type Codes" * (name == "classifier")
        train(script, scratch / f"{name} run", FLAGS, flags, "--train-data-path", folder / data, tensor=2)
        shutil.copytree(scratch / f"{name} run/iter_0000002", folder / name / "iter_0000002")
    main(["fit-contacts", str(folder / "msa"), str(folder / "protein.a3m"), "--structure", str(_stripes(scratch))])
    (folder / "expected.json").write_text(json.dumps(observe(folder, scratch / "resumed")))
    shutil.rmtree(scratch)


def _stripes(scratch):
    np.save(scratch / "map.npy", np.indices((10, 10)).sum(0) % 2)
    return scratch / "map.npy"


if __name__ == "__main__":
    write_release(RELEASED / megalite.__version__)
