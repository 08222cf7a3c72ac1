"""Programs that were written against a release keep working, and go on with the runs that the release began.

`tests/released/VERSION/scripts` has the release's own scripts, and `runs` a checkpoint that each wrote half-way through
a run. `runs/expected.json` has the metrics of the runs that never stopped, and every flag that the release took.
`python -m tests.test_released_scripts` writes them for a new release.
"""

import contextlib
import io
import json
import re
import runpy
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

import megalite
from megalite.cli import COMMANDS
from megalite.config import Config
from megalite.model import MSAModel
from tests.jobs import ROOT, timeless, train

RELEASES = sorted((ROOT / "tests/released").iterdir())
STOP = 3
FLAGS = "--num-layers 2 --hidden-size 8 --global-batch-size 2 --train-iters 6 --log-interval 1 --eval-interval 2 --fp32"
ALIGNMENTS = "--max-length 8 --max-aligns 3 --max-position-embeddings 12 --max-row-embeddings 4 --msa-shuffle"
RUNS = {  # each script's data and flags
    "pretrain_msa.py": ("alignments", ALIGNMENTS),
    "pretrain_bert.py": ("sentences", "--seq-length 16 --max-position-embeddings 16 --micro-batch-size 2"),
    "pretrain_aft.py": ("pairs", "--seq-length 96 --aft-bias-rank 2 --frequency-penalty 0.5 --lr-decay-style cosine"),
    "finetune_classifier.py": ("topics.csv", "--max-position-embeddings 12 --optimizer lamb --tokenizer-type Codes"),
    "examples/megatron_style.py": ("alignments", ALIGNMENTS),
    "examples/own_model.py": (None, "--kernel-size 3 --eval-iters 2"),
}
MPU_AXES = ("tensor_model", "pipeline_model", "data")
STAGE_CLASSES = ("Stage", "Model", "ModelFirstStage", "ModelIntermediateStage", "ModelLastStage")
SCRIPT_NAMES = "train_valid_test_datasets_provider model_provider forward_step main"
PUBLIC_NAMES = {  # of docs/api.md in 0.1.0
    "megalite": (
        "get_args get_timers get_tokenizer print_rank_0 IterCounter read_history load_model read_alignment UserError "
        "mpu"
    ),
    "megalite.training": "pretrain Sums",
    "megalite.training.reports": "ContactReports SampleReplies ClassifierReports",
    "megalite.inference": (
        "load_model MSAPredictor.contacts MSAPredictor.score MSAPredictor.embed MSAPredictor.row_attention "
        "Encoder.fill_mask Encoder.embed Generator.generate Generator.stream Generator.generate_ids "
        "Classifier.classify Classifier.embed Classifier.labels"
    ),
    "megalite.config": "Config",
    "megalite.model": (
        "Stage.make_layer Stage.build Stage.context Stage.run_layers Stage.kind Stage.shape_flags Context.split "
        "Dropout ClassifierStage.classify MSAStage.encode MSAStage.score "
        + " ".join(model + name for model in ("MSA", "Bert", "AFT") for name in STAGE_CLASSES)
    ),
    "megalite.model.msa_model": "bert_extended_attention_mask",
    "megalite.model.bert_model": "bert_extended_attention_mask",
    "megalite.model.transformer": "Collector.append Collector.dump",
    "megalite.data.msa_dataset": "build_datasets build_train_valid_test_datasets",
    "megalite.data.bert_dataset": "build_datasets build_train_valid_test_datasets",
    "megalite.data.aft_dataset": "build_datasets build_train_valid_test_datasets",
    "megalite.data.classifier_dataset": "build_datasets",
    "megalite.utils": "average_losses_across_data_parallel_group get_msa_masks_and_position_ids",
    "megalite.mpu": (
        "ColumnParallelLinear RowParallelLinear VocabParallelEmbedding vocab_parallel_cross_entropy split_parameter "
        "broadcast_data is_pipeline_first_stage is_pipeline_last_stage initialize_model_parallel "
        "destroy_model_parallel "
        + " ".join(f"{verb}_tensor_model_parallel_region" for verb in ("copy_to", "reduce_from", "scatter_to"))
        + " gather_from_tensor_model_parallel_region "
        + " ".join(f"get_{axis}_parallel_{what}" for axis in MPU_AXES for what in ("group", "rank", "world_size"))
    ),
    "pretrain_msa": SCRIPT_NAMES,
    "pretrain_bert": SCRIPT_NAMES,
    "pretrain_aft": SCRIPT_NAMES,
    "finetune_classifier": SCRIPT_NAMES,
}


def train_released(release, script, run, *flags, **layout):
    data, own_flags = RUNS[script]
    paths = ["--train-data-path", release / data, "--valid-data-path", release / data] if data else []
    train(release / "scripts" / Path(script).name, run, FLAGS, own_flags, *paths, *flags, **layout)


def flags_in_help(script, *words):
    sys.argv = [str(script), *words, "--help"]
    text = io.StringIO()
    with contextlib.redirect_stdout(text), pytest.raises(SystemExit):
        if words:
            megalite.cli.main()
        else:
            runpy.run_path(str(script), run_name="__main__")
    return sorted(set(re.findall(r"^ +(--[\w-]+)", text.getvalue(), re.MULTILINE)))


def expected_of(release):
    return json.loads((release / "runs/expected.json").read_text())


@pytest.mark.parametrize("script", RUNS)
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_run_that_a_release_began_goes_on_as_if_it_had_never_stopped(release, script, tmp_path):
    run = shutil.copytree(release / "runs" / Path(script).stem, tmp_path / "run")
    train_released(release, script, run)
    expected = expected_of(release)["metrics"][script]
    assert len(expected) > STOP
    lines = [{name: line[name] for name in theirs} for line, theirs in zip(timeless(run), expected, strict=True)]
    assert lines == [pytest.approx(line, abs=1e-4) for line in expected]


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_no_flag_is_lost(release, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    for name, flags in expected_of(release)["flags"].items():
        script = release / "scripts" / Path(name).name if name.startswith("examples/") else ROOT / name
        today = flags_in_help(script) if name in RUNS else flags_in_help("megalite", name)
        assert set(flags) <= set(today), name


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_every_released_name_imports(module):
    for name in PUBLIC_NAMES[module].split():
        value = import_module(module)
        for part in name.split("."):
            assert hasattr(value, part), name
            value = getattr(value, part)


def test_a_config_can_be_assigned_to_and_a_model_follows_it():
    config = Config(hidden_size=8)
    config.num_layers = 3
    config.a_script_s_own = "value"
    model = MSAModel(config=config)
    assert len(model.layers) == 3
    assert config.ffn_hidden_size == 32
    assert model.config.a_script_s_own == "value"


def write_release(release):
    (release / "scripts").mkdir()
    expected = {"metrics": {}, "flags": {name: flags_in_help("megalite", name) for name in COMMANDS}}
    for script in RUNS:
        shutil.copy(ROOT / script, release / "scripts")
        expected["flags"][script] = flags_in_help(ROOT / script)
        with tempfile.TemporaryDirectory() as scratch:
            unbroken = Path(scratch, "unbroken")
            stopped = Path(scratch, "stopped")
            train_released(release, script, unbroken)
            train_released(release, script, stopped, f"--exit-interval {STOP}")
            for checkpoint in stopped.glob("iter_*"):  # a classifier has its best beside its last
                shutil.copytree(checkpoint, release / "runs" / Path(script).stem / checkpoint.name)
            expected["metrics"][script] = [line for line in timeless(unbroken) if line["iteration"] > STOP]
    (release / "runs/expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_release(ROOT / "tests/released" / megalite.__version__)
