"""Config files, and the file that repeats a run."""

import pytest
import yaml

import megalite
from megalite import UserError
from megalite.config import Config
from megalite.config.command_line import parse_command_line
from tests.jobs import timeless, train

MSA = {"model_type": "msa"}


@pytest.fixture
def parse(tmp_path):
    def run(text, flags="", defaults=MSA, own=None, encoding="utf-8"):
        (tmp_path / "run.yaml").write_text(text, encoding)
        return parse_command_line(["--config", str(tmp_path / "run.yaml"), *flags.split()], own, defaults).flatten()

    return run


def test_flags_win_over_the_file_and_that_over_its_preset(parse):
    text = "preset: paper\nnum_layers: 3\nlr: 0.5\nepochs: 2\nbf16: true\nlr-warmup-iters: 7"
    values = parse(text, "--lr 0.25 --train-iters 50 --fp32 --lr-warmup-fraction 0.1")
    names = "hidden_size", "num_layers", "lr", "epochs", "bf16", "lr_warmup_iters"
    assert [values[name] for name in names] == [768, 3, 0.25, None, False, 5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_mean_what_they_would_on_the_command_line(parse, encoding):
    lines = [
        "lr: 1e-4",
        "seed: 010",
        "save: no",
        "split: 90,5,5",
        "--hidden-size: 32",
        "data-path: 0.7 a 0.3 b",
        "no-compile: yes",
        "msa-shuffle: False",
        "checkpoint-activations: true",
        "load:",
        "DDP-impl: local",
    ]
    flags = "--lr 1e-4 --seed 010 --save no --split 90,5,5 --hidden-size 32 --data-path 0.7 a 0.3 b --no-compile"
    typed = parse("", f"{flags} --recompute-activations")
    assert parse("\r\n".join(lines), encoding=encoding) | {"given": None} == typed | {"given": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nhiden-size: 8", "line 2: hiden-size is no setting of this script. Did you mean hidden-size"),
        ("aft_window: 8", "aft_window is no setting"),
        ("lr: 1\nlr: 2", "line 2: lr is set a second time"),
        ("num-layers: 2.5", "line 1: num-layers is '2.5', but must be a whole number"),
        ("msa-shuffle: maybe", "must be true or false"),
        ("optimizer: sgd", "must be one of adam, lamb, muon"),
        ("lr: [1, 2]", "must be one value"),
        ("model:\n  hidden-size: 8", "line 1: settings are not nested"),
        ("- lr", "no mapping"),
        ("lr: 1\n\tseed: 2", "line 2: this is not YAML"),
        ("lr: !!python/object/apply:print [x]", "must be a number"),
    ],
)
def test_a_slip_is_named_with_its_line(parse, text, message):
    with pytest.raises(UserError, match=message):
        parse(text)


def test_a_script_s_own_flags_can_be_in_the_file(parse):
    def own(parser):
        parser.add_argument("--slope", type=float, required=True)
        parser.add_argument("--colour", default="red")

    values = parse("slope: 2\ncolour: blue", "--colour green", {}, own)
    assert (values["slope"], values["colour"]) == (2.0, "green")


def test_what_is_printed_is_yaml_that_gives_the_same_settings_and_can_be_lengthened(parse, capsys):
    flags = "--preset paper --tensor-model-parallel-size 2 --global-batch-size 8 --DDP-impl local --save 1e3"
    with pytest.raises(SystemExit) as stopped:
        parse("", f"{flags} --print-config")
    text = capsys.readouterr().out
    printed = yaml.safe_load(text)
    assert stopped.value.code == 0 and (printed["num-layers"], printed["seed"], printed["lr"]) == (12, 1234, 1e-4)
    one = "--tensor-model-parallel-size 1"
    assert parse(text, one) | {"given": None} == parse("", f"{flags} {one}") | {"given": None}
    assert parse(text, f"{one} --train-iters 900")["lr_decay_iters"] == 900


@pytest.mark.parametrize(
    ("model", "flags"),
    [("msa", "--modern"), ("bert", "--lr-decay-style WSD"), ("aft", "--seed 3"), ("classifier", "--pooling mean")],
)
def test_a_run_s_own_file_repeats_it(request, model, flags, tmp_path):
    script = "finetune_classifier.py" if model == "classifier" else f"pretrain_{model}.py"
    first = tmp_path / "first"
    flags = request.getfixturevalue(f"small_{model}"), flags, "--num-layers 1 --load", first
    train(script, first, *flags)
    train(script, tmp_path / "second", "--config", first / "config.yaml")
    assert timeless(tmp_path / "second") == timeless(first) and len(timeless(first)) > 12


def test_the_file_keeps_the_batch_and_the_data_s_own_split(tmp_path):
    rows = (f"{'MKVLA'[: 2 + i % 4]}{'W' * i},{i % 2},{['train', 'train', 'valid'][i % 3]}" for i in range(18))
    (tmp_path / "data.csv").write_text("sequence,label,split\n" + "\n".join(rows))
    flags = "--num-layers 1 --hidden-size 8 --epochs 1 --micro-batch-size 2 --data-path", tmp_path / "data.csv"
    train("finetune_classifier.py", tmp_path / "first", *flags, data=2)
    again = megalite.train("classifier", config=tmp_path / "first/config.yaml", save=tmp_path / "second")
    assert again.iteration == 3
    assert again.metrics["valid/loss"] == pytest.approx(timeless(tmp_path / "first")[-1]["loss"], abs=1e-5)


def test_a_script_s_own_flag_replaces_one_of_ours_that_has_its_name():
    def add_flags(parser):
        parser.add_argument("--architecture", default="mine")
        parser.add_argument("--config")

    args = Config.of(parse_command_line(["--architecture", "wide", "--config", "absent.json"], add_flags, MSA))
    assert (args.architecture, args.config) == ("wide", "absent.json")
    assert args.freeze().flatten()["architecture"] == "transformer"
