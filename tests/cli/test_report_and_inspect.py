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
