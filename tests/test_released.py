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
_SHAPES = MODELS["msa"][2]
_TUNED = "--max-position-embeddings 12 --seq-length 12"
SINCE_0_2_0 = {
    "modern": ("pretrain_msa.py", "complex", f"{_SHAPES} --modern --normalization RMSNorm --relative-position-bias"),
    "pairformer": ("pretrain_msa.py", "complex", "--architecture pairformer --optimizer muon --ffn-hidden-size 8"),
    "regression": ("finetune_classifier.py", "assay.csv", f"{_TUNED} --label-column charge --lora-rank 2"),
    "multilabel": ("finetune_classifier.py", "assay.csv", f"{_TUNED} --label-column a b"),
    "token": ("finetune_classifier.py", "assay.csv", f"{_TUNED} --label-column states"),
    "msa-regression": ("finetune_classifier.py", "assay.csv", f"{_TUNED} --label-column charge {{on_alignments}}"),
    "pair-token": (
        "finetune_classifier.py",
        "assay.csv",
        "--label-column states --architecture pairformer --ffn-hidden-size 8 {on_alignments}",
    ),
}
DATASETS = {
    "complex": [],
    "alignments": [],
    "records": [],
    "pairs": ["--tokenizer-type", "Character"],
    "sentences": ["--split-sentences", "--tokenizer-type", "Codes"],
}


def list_models(folder):
    on_alignments = f"--alignments {folder / 'protein.a3m'} --max-aligns 4 --max-row-embeddings 4"
    models = MODELS if folder.name == "0.1.0" else MODELS | SINCE_0_2_0
    return {
        name: (script, data, flags.format(on_alignments=on_alignments))
        for name, (script, data, flags) in models.items()
    }


def observe(folder, scratch):
    """What the files hold and give: each dataset's items, each model's output, and the loss of two more steps."""
    seen = {}
    for name in DATASETS.keys() - ({"complex"} if folder.name == "0.1.0" else set()):
        corpus = open_corpus(find_prefix(str(folder / name)))
        seen[name] = [*corpus.tokens.tolist(), *corpus.lengths.tolist(), *corpus.bounds.tolist(), len(corpus.name(0))]
        seen[name] += corpus.chain_lengths(0)
    for name, (script, data, flags) in list_models(folder).items():
        train(script, scratch / name, FLAGS, flags, "--load", folder / name, "--train-data-path", folder / data)
        seen[f"{name} resumed"] = list(curve(scratch / name, "grad norm").values())
    models = {name: megalite.load_model(folder / name, "cpu") for name in list_models(folder)}
    protein = megalite.read_alignment(folder / "protein.a3m")
    outputs = {
        "contacts": models["msa"].contacts(protein),
        "embeddings": models["bert"].embed(["a b"])[0],
        "reply": models["aft"].generate_ids("the", greedy=True, max_new_tokens=5),
        "classes": models["classifier"].classify(["the cook"]),
    }
    if folder.name != "0.1.0":
        outputs["modern embeddings"] = models["modern"].embed(protein)
        outputs["pairformer contacts"] = models["pairformer"].contacts(protein)
        outputs["numbers"] = models["regression"].predict([protein.query])
        outputs["several labels"] = models["multilabel"].classify([protein.query])
        outputs["residues"] = models["token"].classify([protein.query])[0]
        outputs["numbers on alignments"] = models["msa-regression"].predict([protein])
        outputs["residues on alignments"] = models["pair-token"].classify([protein])[0]
        config = ["--config", folder / "config.yaml", "--train-data-path", folder / "complex"]
        train("pretrain_msa.py", scratch / "repeated", *config)
        outputs["config.yaml"] = list(curve(scratch / "repeated").values())
    return seen | {name: np.ravel(output).tolist() for name, output in outputs.items()}


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("*")), ids=lambda folder: folder.name)
def test_a_release_s_files_give_what_they_gave(folder, tmp_path):
    seen = observe(folder, tmp_path)
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        assert seen[name] == pytest.approx(expected, abs=1e-4), name


def write_release(folder):
    """`folder` is relative, so that the files name no path of the machine that wrote them."""
    (scratch := folder / "scratch").mkdir(parents=True)
    documents = generated_text()[:12]
    alignment = ">query\nMKVLWAACDE\n>one\nMKILW-ACDE\n>two\nMRVLFAAC--\n"
    raw = {
        "alignments": alignment,
        "complex": f"#6,4\t1,1\n{alignment}",
        "records": '{"visits": [["a", "b"], ["c"]], "label": 1}\n{"visits": [["b"], ["a"]], "label": 0}\n',
        "pairs": "".join(json.dumps({"prompt": one[0], "reply": one[1]}) + "\n" for one in documents[:3]),
        "sentences": "\n\n".join(" ".join(one) for one in documents[:2]),
    }
    for name, flags in DATASETS.items():
        (scratch / name).write_text(raw[name])
        main(["preprocess", "--input", str(scratch / name), "--output-prefix", str(folder / name), *flags])
    (folder / "protein.a3m").write_text(alignment)
    (folder / "topics.csv").write_text("text,label\n" + "".join(f"{one[0]},{topic_of(one[0])}\n" for one in documents))
    (folder / "assay.csv").write_text("sequence,charge,a,b,states\n" + "".join(map(_describe_mutant, range(12))))
    for name, (script, data, flags) in list_models(folder).items():
        flags += " --exit-interval 2" + " --tokenizer-type Codes" * (name == "classifier")
        train(script, scratch / f"{name} run", FLAGS, flags, "--train-data-path", folder / data, tensor=2)
        shutil.copytree(scratch / f"{name} run/iter_0000002", folder / name / "iter_0000002")
    shutil.copy(scratch / "modern run/config.yaml", folder)
    for name in ("msa", "pairformer"):
        main(["fit-contacts", str(folder / name), str(folder / "protein.a3m"), "--structure", str(_stripes(scratch))])
    (folder / "expected.json").write_text(json.dumps(observe(folder, scratch / "resumed")))
    shutil.rmtree(scratch)


def _describe_mutant(number):
    sequence = "MKVLWAACD" + "ACDEFGHIKLMN"[number]
    return f"{sequence},{number / 4},{number % 2},{number % 3 // 2},HHHEEECCC{'HEC'[number % 3]}\n"


def _stripes(scratch):
    np.save(scratch / "map.npy", np.indices((10, 10)).sum(0) % 2)
    return scratch / "map.npy"


if __name__ == "__main__":
    write_release(RELEASED.relative_to(ROOT) / megalite.__version__)
