import json
import os
import sqlite3
import struct
import sys
import threading
from unittest.mock import Mock

import pytest

import gptmesh
from gptmesh.runs import trackers
from tests.helpers import logged, small_config, write_run_inputs


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def wandb_records(path):
    """A header of 7 bytes, then LevelDB's log: blocks of 32 KiB, which records may span."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or its last part.
            yield Record.FromString(record)
            record = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
def test_both_trackers_get_a_resumed_runs_config_and_metrics_in_one_run(tmp_path, caplog):
    inputs = write_run_inputs(tmp_path, report_to=["wandb", "mlflow"])
    for steps in (2, 4):
        gptmesh.train(*inputs, train_steps=steps)
    assert "failed" not in caplog.text
    expected = {
        f"{split}/loss": [(line["step"], line["loss"]) for line in logged(tmp_path / "run", split)]
        for split in ("train", "eval")
    }
    assert [step for step, _ in expected["train/loss"]] == [1, 2, 3, 4] and expected["eval/loss"]

    records = [
        r for path in sorted(tmp_path.glob("wandb/off*/*.wandb")) for r in wandb_records(path)
    ]
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    config = as_dict(item for record in records for item in record.config.update)
    assert (config["n_embd"], config["train_steps"]) == (16, 4)
    history = [as_dict(record.history.item) for record in records]
    for name, points in expected.items():
        assert [(row["step"], row[name]) for row in history if name in row] == points

    ask = sqlite3.connect(tmp_path / "mlflow.db").execute
    assert ask("select name, status from runs").fetchall() == [("run", "FINISHED")]
    assert dict(ask("select key, value from params"))["n_embd"] == "16"
    assert dict(ask("select key, value from tags"))["changed.train_steps"] == "4"
    for name, points in expected.items():
        assert (
            ask("select step, value from metrics where key = ? order by step", [name]).fetchall()
            == points
        )


@pytest.mark.parametrize("call", ["init", "log", "finish"])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_tracker_that_fails_or_hangs_costs_one_warning(
    call, hangs, tmp_path, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    run = wandb.init.return_value
    fault = (lambda *_, **__: threading.Event().wait(30)) if hangs else RuntimeError("refused")
    getattr(wandb if call == "init" else run, call).side_effect = fault
    monkeypatch.setattr(trackers, "TIMEOUT_SECONDS", 0.5 if hangs else 600)
    config = small_config(report_to="wandb", model_path=str(tmp_path))
    with trackers.reporting(config, resumed=False) as [tracker]:
        for step in range(3):
            tracker.scalars(step, {"train/loss": 1.0})
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert f"wandb failed ({'no answer in 0.5 s' if hangs else 'refused'})" in warning


@pytest.mark.slow
def test_the_calling_programs_own_mlflow_run_is_left_alone(tmp_path):
    import mlflow

    config = small_config(report_to="mlflow", model_path=str(tmp_path))
    with mlflow.start_run() as theirs:
        with trackers.reporting(config, resumed=False) as [tracker]:
            tracker.scalars(1, {"train/loss": 1.0})
        assert mlflow.active_run().info.run_id == theirs.info.run_id
    [[run_id]] = sqlite3.connect(tmp_path / "mlflow.db").execute("select run_uuid from metrics")
    assert run_id != theirs.info.run_id


def test_a_missing_library_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(gptmesh.InputError, match=r"pip install 'gptmesh\[mlflow\]'"):
        gptmesh.train(*write_run_inputs(tmp_path, report_to="mlflow"))
    assert not (tmp_path / "run/metrics.jsonl").exists()
