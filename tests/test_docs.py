"""The examples, and the commands and programs in the docs, at a tiny size."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from megalite import load_model, read_alignment, specs
from megalite.cli import main
from megalite.data.generated import generated_text
from tests.jobs import ROOT, Job, curve, run_script, train

SIZE = "--num-layers 4 --hidden-size 16"
SHORT = "--global-batch-size 8 --micro-batch-size 1 --eval-iters 1 --device cpu"
ELSEWHERE = (
    "make ",
    "pip ",
    "sbatch ",
    "examples/",
    "python -m benchmarks",
    "python tools/f",
    "megalite check",
)  # each has its own test
_NAMES = "ALA CYS ASP GLU PHE GLY HIS ILE LYS LEU MET ASN PRO GLN ARG SER THR VAL TRP TYR"
THREE = dict(zip("ACDEFGHIKLMNPQRSTVWY", _NAMES.split(), strict=True))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def user_files(alignments, texts, records, tmp_path_factory):
    """The files that the docs name. A tiny model stands in a folder under each Hugging Face name, which then wins."""
    folder, generator = tmp_path_factory.mktemp("docs"), np.random.default_rng(0)
    for name in ("alignments", "assays", "books", "structures", "deeploc"):
        (folder / name).mkdir()
    for path in sorted(alignments.iterdir())[-6:]:
        shutil.copy(path, folder / "alignments")
        np.save(folder / "structures" / path.stem, (generator.random((len(read_alignment(path).query),) * 2) < 0.3))
    query = read_alignment(shutil.copy(path, folder / "protein.a3m")).query
    atoms = (
        f"ATOM  {i:5}  CA  {THREE[a]} A{i:4}    {3.8 * (i % 5):8.3f}{i:8.3f}{0:8.3f}  1.00  0.00"
        for i, a in enumerate(query, 1)
    )
    proteins = ["".join(generator.choice(list(THREE), 20)) for _ in range(24)]
    table = "id,sequence,location\n" + "".join(f"p{i},{one},{'ab'[i % 2]}\n" for i, one in enumerate(proteins))
    mutants = "".join(f"{old}{place}{'WY'[old == 'W']},{place / 8}\n" for place, old in enumerate(query, 1))
    words = sorted({*(texts / "documents.txt").read_text().lower().replace(".", " . ").split()})
    files = {
        "protein.pdb": "\n".join(atoms),
        **dict.fromkeys(["mutants.csv", f"assays/{path.stem}.csv"], f"mutant,DMS_score\n{mutants}"),
        "fitness.csv": "sequence,target\n" + "".join(f"{one},{i / 8}\n" for i, one in enumerate(proteins)),
        "states.csv": "sequence,label\n" + "".join(f"{one},{'HHEC' * 5}\n" for one in proteins),
        "functions.csv": "sequence,label\n" + "".join(f"{one},{one[0]};{one[1]}\n" for one in proteins),
        "vocab.txt": "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]),
        "books/one.txt": (texts / "documents.txt").read_text(),
        **{
            name: "\n".join(one[i][:12] for one in generated_text()[:40])
            for i, name in enumerate(["prompts.txt", "replies.txt"])
        },
        "proteins.fasta": "".join(f">p{i}\n{one}\n" for i, one in enumerate(proteins)),
        "records.jsonl": records.read_text(),
        **dict.fromkeys(["train.csv", "test.csv", "deeploc/train.csv", "deeploc/test.csv"], table),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    for name, data in (("google-bert/bert-base-uncased", "books"), ("facebook/esm2_t6_8M_UR50D", "proteins.fasta")):
        train("pretrain_bert.py", folder / "scratch" / data, f"{SIZE} --train-iters 0 --data-path", folder / data)
        main(["export", str(folder / "scratch" / data), "--output", str(folder / name)])
    train("pretrain_msa.py", folder / "scratch/msa", f"{SIZE} --train-iters 0 --eval-iters 0")
    main(["export", str(folder / "scratch/msa"), "--output", str(folder / "esm_msa1b_t12_100M_UR50S.pt")])
    return folder


@pytest.fixture
def workplace(user_files, monkeypatch, tmp_path):
    monkeypatch.chdir(shutil.copytree(user_files, tmp_path / "work"))
    (tmp_path / "work/examples").symlink_to(ROOT / "examples")
    return tmp_path / "work"


def tiny(words):
    flags = [SHORT, "--epochs 1" if "--epochs" in words or "finetune_classifier.py" in words else "--train-iters 2"]
    if "--max-tokens" not in words and "pretrain_msa.py" in words:
        flags.append("--max-tokens 256")
    if "pairformer" in words:
        flags.append("--pair-size 8")
    if "--preset" in words or not {"--load", "--pretrained", "--config"} & set(words):
        flags += [SIZE, "--num-attention-heads 4" * ("pretrain_aft.py" not in words)]
    return " ".join(flags).split()


def run_command(command, megalite, folder):
    words = shlex.split(command, comments=True)
    if words[0] == "megalite":
        megalite(*words[1:], *["--prompt", "the cook"] * (words[1] == "generate" and "--prompt" not in command))
        return
    ranks = int(words[1].split("=")[1]) if words[0] == "torchrun" else 1
    script, *flags = words[2:] if words[0] == "torchrun" else words[1:]
    flags += [] if script.startswith("tools/") else tiny(words)
    Job(ranks, run_script, script, flags, partial(os.chdir, folder)).succeeds()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_commands_and_programs_work(page, workplace, megalite):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S):
        if language == "python":
            exec(block, {})
        for command in block.replace("\\\n", " ").splitlines() if language == "sh" else []:
            if not command.startswith(ELSEWHERE) and "-m megalite check" not in command:
                run_command(command, megalite, workplace)


EXAMPLES = {
    "pretrain_bert.sh": (f"books out --train-iters 2 {SIZE}", "out/exported/model.safetensors"),
    "characters.sh": (f"books out --train-iters 2 {SIZE}", "out/finished.txt"),
    "dialogue.sh": (f"prompts.txt replies.txt out --epochs 1 {SIZE}", "out/run/finished.txt"),
    "finetune_deeploc.sh": ("deeploc out --epochs 1", "out/test_confusion.png"),
    "four_layouts.sh": ("out --train-iters 2 --hidden-size 16 --eval-iters 0", "out/layouts.png"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_script_runs(name, workplace, megalite, tmp_path):
    """Stand-ins note the script's commands, which then run in processes that have PyTorch imported already."""
    for program in ("python", "torchrun", "megalite"):
        (tmp_path / program).write_text(f'#!/bin/bash\necho {program} "${{@@Q}}" >> {tmp_path}/commands\n')
        (tmp_path / program).chmod(0o755)
    command = [ROOT / "examples" / name, *EXAMPLES[name][0].split(), "--device", "cpu"]
    subprocess.run(command, check=True, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    for program, *words in map(shlex.split, (tmp_path / "commands").read_text().splitlines()):
        if program == "megalite":
            megalite(*words)
            continue
        launch, (module, *flags) = words[: words.index("-m")], words[words.index("-m") + 1 :]
        ranks = int(launch[-1].removeprefix("--nproc_per_node=")) if program == "torchrun" else 1
        Job(ranks, run_script, f"{module}.py", flags, partial(os.chdir, workplace)).succeeds()
    assert (workplace / EXAMPLES[name][1]).exists()


def test_a_model_of_one_s_own_gets_layouts_a_plan_and_load_model_from_its_spec(megalite, monkeypatch, tmp_path):
    monkeypatch.setattr(specs, "_registered", {})
    plan = megalite("plan", "--spec", ROOT / "examples/own_model.py", "--hidden-size", 32, "--kernel-size", 5)
    script = specs.find_spec("gated-convolution").script_path
    flags = "--train-iters 20 --hidden-size 32 --kernel-size 5 --log-interval 1"
    train(script, tmp_path / "one", flags)
    train(script, tmp_path / "many", flags, "--exit-interval 8", tensor=2, pipeline=2)
    train(script, tmp_path / "many", flags, pipeline=3)
    losses = curve(tmp_path / "one")
    assert curve(tmp_path / "many") == pytest.approx(losses, abs=1e-4) and losses[20] < 0.8 * losses[1]
    model = load_model(tmp_path / "many", "cpu")
    assert f"gated-convolution: {sum(one.numel() for one in model.module.parameters()):,} parameters" in plan
    assert model.next_symbol([3, 9, 14] * 4) == load_model(tmp_path / "one", "cpu").next_symbol([3, 9, 14] * 4)


def test_a_short_fuzz_finds_nothing():
    command = [sys.executable, ROOT / "tools/fuzz.py", "--minutes", "0.05", "--helper", "installed"]
    assert "no crash" in subprocess.check_output(command, text=True)
