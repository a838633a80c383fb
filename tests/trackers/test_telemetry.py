"""Libraries do not report to their makers, unless the user has said so."""

import os

import psutil

import framework
from framework.training import MLflow
from framework.utils.commands import exit_code_of
from tests.support.processes import free_port

OFF = {"ORT_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
CHOSEN = {"WANDB_ERROR_REPORTING": "true"}


def test_commands_runs_and_uploaders_turn_off_what_the_user_has_not_set(monkeypatch, tmp_path):
    for name in OFF:
        monkeypatch.delenv(name)
    monkeypatch.setenv(*next(iter(CHOSEN.items())))
    seen = []

    class Look:
        def on_end(self, run):
            seen.append(dict(os.environ))

    exit_code_of(lambda: Look().on_end(None))
    monkeypatch.setattr("__main__.Look", Look, raising=False)
    framework.train("digits", ["training.max_updates=1", "env.save_dir=run", "callbacks.look._target_=__main__.Look"])
    tracker = MLflow(tmp_path, f"http://127.0.0.1:{free_port()}", upload_seconds=0)
    seen.append(psutil.Process(tracker._process.pid).environ())
    tracker.close()
    assert [{name: own.get(name) for name in OFF | CHOSEN} for own in seen] == [OFF | CHOSEN] * 3
    assert not OFF.keys() & os.environ.keys()
