"""`megalite.train`, callbacks and trackers."""

import gc
import json
import os
import signal
import threading
import weakref

import numpy as np
import pytest

import megalite
from megalite import UserError, read_alignment
from megalite.training import Callback, trackers
from tests.jobs import Job, curve, run_script, timeless, train


@pytest.fixture
def tiny(alignments):
    sizes = {"num_layers": 1, "hidden_size": 8, "max_tokens": 64, "train_iters": 6, "log_interval": 1}
    return {"data_path": alignments, "split": "14,7,2", "device": "cpu", "fp32": True, "compile": False, **sizes}


class Witness(Callback):
    def __init__(self):
        self.events = []

    def on_start(self, run):
        self.weight = weakref.ref(next(run.trainer.chunks.parameters()))
        self.events.append("start")

    def on_step(self, run, step):
        self.events.append(step.iteration)

    def on_evaluation(self, run, evaluation):
        evaluation.metrics["mine"] = 7.0
        self.events.append(evaluation.split)

    def on_save(self, run, path):
        self.events.append(path.name)

    def on_end(self, run):
        self.events.append("end")


def test_it_is_the_script_s_run_again_and_again_and_keeps_nothing(tiny, tmp_path):
    flags = [f"--{name.replace('_', '-')} {value}" for name, value in tiny.items() if not isinstance(value, bool)]
    train("pretrain_msa.py", tmp_path / "script", *flags)
    for name in ("first", "second"):
        witness = Witness()
        result = megalite.train("msa", callbacks=[witness], save=tmp_path / name, **tiny)
        assert curve(result.folder) == pytest.approx(curve(tmp_path / "script"), abs=1e-6)
        assert witness.events == ["start", 1, 2, 3, 4, 5, 6, "valid", "iter_0000006", "test", "end"]
        assert (result.iteration, result.metrics["valid/mine"], result.complete) == (6, 7.0, True)
        with pytest.raises(UserError, match=r"hiden_size is no setting.*Did you mean hidden_size"):
            megalite.train("msa", hiden_size=8)
        with pytest.raises(UserError, match="no such file"):
            megalite.train("aft", data_path=tmp_path / "absent", save=tmp_path / "failed")
    gc.collect()
    assert witness.weight() is None
    with pytest.raises(UserError, match="msa, bert, aft, classifier"):
        megalite.train("gpt")


class AtStep2(Callback):
    def __init__(self, act):
        self.act = act

    def on_step(self, run, step):
        if step.iteration == 2:
            self.act(run)


def test_a_callback_or_ctrl_c_stops_a_run_that_can_go_on(tiny, tmp_path):
    stopped = megalite.train(
        "msa", callbacks=[AtStep2(lambda run: run.stop())], save=tmp_path / "a", **tiny | {"train_iters": 9}
    )
    assert (stopped.complete, stopped.stopped_by) == (False, "a callback") and stopped.iteration < 9
    with pytest.raises(KeyboardInterrupt):
        interrupt = AtStep2(lambda run: signal.raise_signal(signal.SIGINT))
        megalite.train("msa", callbacks=[interrupt], save=tmp_path / "b", **tiny | {"train_iters": 9})
    for name in "ab":
        assert megalite.train("msa", save=tmp_path / name, **tiny | {"train_iters": 9}).complete
    assert timeless(tmp_path / "a") == timeless(tmp_path / "b")


def read_wandb(folder):
    """The records of the offline files, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, place, whole = path.read_bytes(), 7, b""  # LevelDB's log, after a header
        while place + 7 <= len(content):
            size, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
            whole += content[place + 7 : place + 7 + size]
            place += 7 + size
            place += -place % 32768 if -place % 32768 < 7 else 0
            if kind in (1, 4):
                records.append(Record.FromString(whole))
                whole = b""
    return records


def sweep_and_go_on(alignments, folder, settings):
    os.environ.update(WANDB_MODE="offline", MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db")
    os.environ.update(dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(folder)))
    os.environ.update(WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
    os.chdir(folder)
    run_script("examples/sweep.py", [str(alignments), str(folder), "3"])
    for _ in range(2):
        megalite.train("msa", save="cut", exit_interval=3, wandb_project="p", mlflow_experiment="e", **settings)

    import mlflow

    client = mlflow.MlflowClient()
    swept, (cut,) = (client.search_runs([client.get_experiment_by_name(name).experiment_id]) for name in ("sweep", "e"))
    return (
        {float(one.data.params["lr"]): one.data.metrics["valid/lm loss"] for one in swept},
        {one.step: one.value for one in client.get_metric_history(cut.info.run_id, "train/lm loss")},
        [one.path for one in client.list_artifacts(cut.info.run_id, "valid/contacts")],
        cut.info.status,
    )


def test_a_sweep_is_ranked_and_tracked_and_a_resumed_run_is_one_tracked_run(tiny, alignments, tmp_path):
    pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    (tmp_path / "maps").mkdir()
    for path in alignments.iterdir():
        np.save(tmp_path / "maps" / path.stem, np.eye(len(read_alignment(path).query)))
    job = Job(1, sweep_and_go_on, alignments, tmp_path, tiny | {"valid_structures": tmp_path / "maps"})
    ((swept, history, pictures, status),) = job.results()
    losses = {rate: curve(tmp_path / f"lr-{rate}", split="valid")[3] for rate in (1e-3, 3e-3, 1e-2)}
    header, *rows = (line.split() for line in job.output[job.output.index("rank  run") :].splitlines()[:4])
    assert header[-2:] == ["iteration", "lr"] and [float(row[-1]) for row in rows] == sorted(losses, key=losses.get)
    assert (swept, history, status) == (losses, curve(tmp_path / "cut"), "FINISHED")
    assert pictures == ["valid/contacts/0000006.png"] and "failed" not in job.output

    records = read_wandb(tmp_path / "cut")
    rows = [
        {"/".join([one.key, *one.nested_key]).strip("/"): json.loads(one.value_json) for one in record.history.item}
        for record in records
    ]
    assert {row["iteration"]: row["train/lm loss"] for row in rows if "train/lm loss" in row} == curve(tmp_path / "cut")
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    assert list((tmp_path / "cut").glob("wandb/*/files/media/images/**/*.png"))
    for rate in losses:
        updates = (one for record in read_wandb(tmp_path / f"lr-{rate}") for one in record.config.update)
        assert [float(one.value_json) for one in updates if one.key == "lr"] == [rate]


@pytest.mark.parametrize("method", ["open", "send_metrics"])
def test_a_tracker_that_fails_or_hangs_stops_nothing(method, tiny, monkeypatch, capsys):
    released = threading.Event()
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.5)
    for tracker, fault in (
        (trackers.MLflow, lambda *_: 1 / 0),
        (trackers.WeightsAndBiases, lambda *_: released.wait()),
    ):
        for name in ("open", "send_metrics", "finish"):
            monkeypatch.setattr(tracker, name, fault if name == method else lambda *_: None)
    assert megalite.train("msa", wandb_project="p", mlflow_experiment="e", **tiny).iteration == 6
    released.set()
    output = capsys.readouterr().out
    assert output.count("MLflow failed, and training goes on") == 1 and "Biases did not finish in time" in output
