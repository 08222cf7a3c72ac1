import json
import re
import subprocess
import sys

import pytest

from megalite.cli import report
from megalite.plots import decode_png
from tests.jobs import curve, train


@pytest.fixture(scope="module")
def run(small_msa, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train("pretrain_msa.py", folder, small_msa, tensor=2)
    return folder


def test_inspect_describes_a_checkpoint_a_dataset_and_an_alignment(megalite, run, alignments, tmp_path):
    text = megalite("inspect", run)
    assert "iteration 12" in text and "--hidden-size 16" in text and "12 steps on 48 samples" in text
    megalite("preprocess", "--input", alignments, "--output-prefix", tmp_path / "set")
    text = megalite("inspect", tmp_path / "set")
    assert "23 items" in text and "rows: 1 to 11" in text and "columns: 1 to 27" in text
    assert "11 rows x 7 columns" in megalite("inspect", alignments / "family02.a3m")
    megalite("inspect", tmp_path / "absent", fails=["absent: no such file"])


def test_report_draws_a_picture_or_a_page_in_which_names_stay_text(megalite, run, tmp_path):
    pytest.importorskip("matplotlib")
    other = tmp_path / "<script>$x_$"
    other.mkdir()
    (other / "metrics.jsonl").write_text(json.dumps({"iteration": 1, "split": "train", "<b>loss": 2.5}))
    megalite("report", run, other, "--output", tmp_path / "curves.png")
    assert decode_png((tmp_path / "curves.png").read_bytes()).std() > 0.05
    (line, *_) = report._draw({"run": report._read(run)}, ["lm loss"]).axes[0].lines
    assert dict(zip(*line.get_data(), strict=True)) == curve(run)
    megalite("report", run, other, "--output", tmp_path / "curves.html")
    page = (tmp_path / "curves.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] and "url(" not in page and "://" not in page
    assert f"<th>valid lm loss</th><td>{curve(run, split='valid')[12]:.6g}</td><td></td>" in page
    assert f"<th>train MFU</th><td>{curve(run, 'MFU')[12]:.1%}</td>" in page
    megalite("report", tmp_path, "--output", tmp_path / "none.png", fails=["metrics.jsonl"])


def test_help_does_not_import_torch():
    program = "import sys, megalite.cli as c\ntry: c.main(['--help'])\nfinally: assert 'torch' not in sys.modules"
    assert "preprocess" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_report_ranks_runs_by_their_results_with_the_settings_that_differ(megalite, tmp_path):
    runs = {"late": ([0.1, 0.6], 0.1), "early": ([0.9, 0.2], 0.2), "broken": ([None, None], 0.3)}
    for name, (figures, rate) in runs.items():
        (tmp_path / name).mkdir()
        lines = ({"iteration": i, "split": "valid", "loss": rate, "MCC": one} for i, one in enumerate(figures, 1))
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        about = {"data_fingerprint": "", "best_by": "MCC", "settings": {"lr": rate, "seed": 1, "save": name}}
        (tmp_path / name / "run.json").write_text(json.dumps(about))
    folders = [tmp_path / name for name in runs]
    assert [line.split() for line in megalite("report", *folders).splitlines()] == [
        ["rank", "run", "valid", "MCC", "iteration", "lr"],
        ["1", "early", "0.9000", "1", "0.2"],
        ["2", "late", "0.6000", "2", "0.1"],
        ["3", "broken", "undefined", "1", "0.3"],
    ]
    assert megalite("report", *folders, "--rank-by", "loss").splitlines()[1].split()[1] == "late"
    megalite("report", *folders, "--rank-by", "F1", fails=["They have: loss, MCC"])
