"""MLflow against its own server, and W&B offline."""

import json
import re
import socket
import struct
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests

import framework
from framework.utils.secrets import keys_with_secrets, redact, without_secrets
from tests.support import runs
from tests.support.launches import await_update, lab_command
from tests.support.processes import BIN, Command, free_port, wait_until

SECRET = "hunter2-hunter2"
NOTED = ["dataset._target_=lab.parts.Cached", "dataset.note=${oc.env:LAB_TOKEN}", "training.checkpoint_interval=10"]


def curves(run):
    found = {}
    for row in runs.history(run):
        for name in row.keys() - {"update", "split", "num_samples"}:
            found.setdefault(f"{name}/{row['split']}", []).append((row["update"], row[name]))
    return found


@pytest.fixture(scope="module")
def mlflow_url(tmp_path_factory):
    port = free_port()
    words = [BIN / "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    server = Command(words, tmp_path_factory.mktemp("mlflow"), {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})

    def is_up():
        with suppress(requests.RequestException):
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=2).ok

    try:
        wait_until(is_up, explain=lambda: server.output)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()


def ask(url, route, **values):
    call = requests.post if route.endswith("search") else requests.get
    answer = call(
        f"{url}/api/2.0/mlflow/{route}", timeout=30, **{"json" if call is requests.post else "params": values}
    )
    return answer.json()


def runs_in(url, experiment):
    found = ask(url, "experiments/get-by-name", experiment_name=experiment).get("experiment")
    return ask(url, "runs/search", experiment_ids=[found["experiment_id"]]).get("runs", []) if found else []


def by_key(entries):
    return {entry["key"]: entry["value"] for entry in entries}


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_a_killed_and_resumed_run_is_one_run_with_the_history_of_its_file(mlflow_url, start, warm, tmp_path):
    run, env = tmp_path / "run", {"MLFLOW_TRACKING_URI": mlflow_url, "LAB_TOKEN": SECRET}
    words = ["loggers=mlflow", *NOTED]

    def history(key):
        found = ask(mlflow_url, "metrics/get-history", run_id=tracked["info"]["run_id"], metric_key=key, max_results=99)
        return sorted((int(point["step"]), point["value"]) for point in found.get("metrics", []))

    # It is killed when the server has more than the checkpoint.
    command = lab_command(start, run, *words, program=[warm], fault="sleep200:0:train:29", env=env)
    await_update(run, 29, command)
    (tracked,) = wait_until(lambda: runs_in(mlflow_url, "lockstep"))
    wait_until(lambda: len(history("loss/train")) == 4)
    command.process.kill()
    command.assert_leaves_nothing(within=10)
    assert by_key(runs_in(mlflow_url, "lockstep")[0]["data"]["tags"])["lockstep.state"] == "lost"

    command = lab_command(start, run, *words, "training.max_updates=60", program=[warm], env=env)
    assert "Continuing from update 20" in (output := command.expect(0))
    assert "Warning" not in output
    command.assert_leaves_nothing()
    (tracked,) = runs_in(mlflow_url, "lockstep")
    assert {key: history(key) for key in curves(run)} == curves(run)
    assert (tracked["info"]["status"], tracked["info"]["run_name"]) == ("FINISHED", "run")
    params, tags, metrics = (by_key(tracked["data"][part]) for part in ("params", "tags", "metrics"))
    assert (params["optimizer.lr"], params["dataset.note"], tags["changed.training.max_updates"]) == (
        "0.1",
        "***",
        "60",
    )
    assert metrics["result/loss/val"] == runs.result(run)["val"]["loss"]
    assert SECRET not in json.dumps(tracked)
    pictures = ask(mlflow_url, "artifacts/list", run_id=tracked["info"]["run_id"], path="confusion/val")["files"]
    assert [Path(file["path"]).stem for file in pictures] == ["00000020", "00000040", "00000060"]


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_a_sweeps_trials_share_a_parent_and_a_failure_is_told(mlflow_url):
    mlflow = ["loggers=mlflow", f"loggers.mlflow.tracking_uri={mlflow_url}", "loggers.mlflow.experiment=swept"]
    grid = {"model.flaw": [None, "raises"]}
    framework.sweep(runs.NOISY, grid, overrides=[*mlflow, "training.max_updates=5"], at_once=1, folder="grid", argv=[])
    tracked = {run["info"]["run_name"]: run for run in runs_in(mlflow_url, "swept")}
    assert tracked.keys() == {"grid", "grid-001", "grid-002"}
    tags = [by_key(tracked[name]["data"]["tags"]) for name in ("grid-001", "grid-002")]
    assert {own["mlflow.parentRunId"] for own in tags} == {tracked["grid"]["info"]["run_id"]}
    assert tracked["grid-001"]["info"]["status"] == "FINISHED"
    # A run that fails in its first seconds may end before its uploader has imported MLflow.
    assert "doomed" in tags[1].get("lockstep.error", "") or "may lack" in Path("grid/output/002.log").read_text()


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_mlflow_gets_its_experiment_by_id_names_that_stay_apart_and_no_secret(mlflow_url, monkeypatch):
    made = requests.post(f"{mlflow_url}/api/2.0/mlflow/experiments/create", json={"name": "mine"}, timeout=30)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", made.json()["experiment_id"])
    monkeypatch.setenv("LAB_TOKEN", SECRET)
    tags = {"api_key": "secret-1", "source": "http://me:secret-2@127.0.0.1/rows.csv", "price ($)": 1, "price (€)": 2}
    own = {"_target_": "framework.training.MLflow", "tracking_uri": mlflow_url.replace("://", "://me:secret-3@")}
    own |= {"tags": tags, "name": "run ${oc.env:LAB_TOKEN}"}
    config = {"defaults": ["digits"], "loggers": {"mlflow": own}, "training": {"max_updates": 1}}
    framework.train(config, ["env.save_dir=run"])
    (tracked,) = runs_in(mlflow_url, "mine")
    assert tracked["info"]["run_name"] == "run ***"
    assert sorted(own for key, own in by_key(tracked["data"]["tags"]).items() if key.startswith("price")) == ["1", "2"]
    printed = Path("run/logs/mlflow.log").read_text()
    assert mlflow_url.partition("://")[2] in printed
    assert not re.findall(rf"{SECRET}|secret-\d", json.dumps(tracked) + printed)


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
@pytest.mark.parametrize("server", ["down", "silent"])
def test_a_tracker_that_is_down_or_silent_costs_one_warning(server, one_process, capsys, request):
    before = set(psutil.Process().children(recursive=True))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if server == "silent" else free_port()
        url = f"http://me:{SECRET}@127.0.0.1:{port}"
        seconds = f"loggers.mlflow.upload_seconds={4 if server == 'silent' else 60}"
        runs.train("run", "loggers=mlflow", f"loggers.mlflow.tracking_uri='{url}'", seconds)
    (warning,) = capsys.readouterr().err.splitlines()
    assert ("not complete" if server == "silent" else "failed") in warning
    assert SECRET not in warning + Path("run/logs/mlflow.log").read_text()
    assert runs.history("run") == runs.history(one_process)
    assert set(psutil.Process().children(recursive=True)) <= before
    if server == "down":
        runs.train(
            "run",
            "loggers=mlflow",
            f"loggers.mlflow.tracking_uri={(url := request.getfixturevalue('mlflow_url'))}",
            "loggers.mlflow.experiment=late",
        )
        assert [tracked["info"]["status"] for tracked in runs_in(url, "late")] == ["FINISHED"]


def wandb_records(path):
    """Its files are logs in LevelDB's format: blocks of 32 KB, with a header of 7 bytes before each part."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pending = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (room := -place % 32768) and room < 7:
            place += room
        _, size, kind = struct.unpack_from("<IHB", content, place)
        pending, place = pending + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.slow
def test_wandb_gets_each_step_once_over_two_starts(start, warm, tmp_path):
    run, words, env = tmp_path / "run", ["loggers=wandb", *NOTED], {"LAB_TOKEN": SECRET}
    command = lab_command(start, run, *words, program=[warm], fault="sleep200:0:train:29", env=env)
    record = run / "trackers" / "wandb" / "run.json"
    wait_until(lambda: record.exists() and json.loads(record.read_text())["sent"].get("train") == 28)
    command.process.kill()
    command.assert_leaves_nothing(within=10)
    assert "Warning" not in lab_command(start, run, *words, program=[warm], env=env).expect(0)

    files = sorted(run.glob("trackers/wandb/wandb/offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (2, 1)
    records, logged = [own for file in files for own in wandb_records(file)], {}
    for history in (own.history.item for own in records if own.HasField("history")):
        row = {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in history}
        for key, value in row.items():
            logged.setdefault(key, []).append((row["update"], value))
    assert {key: logged[key] for key in curves(run)} == curves(run)
    assert [update for key in logged if key.startswith("confusion/val") for update, _ in logged[key]][:3] == [
        20,
        40,
        50,
    ]
    assert [own.exit.exit_code for own in records if own.HasField("exit")] == [1, 0]
    assert b"optimizer.lr" in files[0].read_bytes()
    assert not [path for path in run.glob("trackers/**/*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_secrets_are_known_by_their_variable_their_key_or_their_place_in_a_url(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", SECRET)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "never-mind")
    settings = {
        "dataset.note": f"Bearer {SECRET}",
        "dataset.train": ["https://me:pw@127.0.0.1/a.tar?Signature=abc", "s3://bucket/b-?.tar"],
        "model.options": [{"password": "x"}],
        "model.pad_token": "never-mind",
    }
    assert without_secrets(settings) == {
        "dataset.note": "Bearer ***",
        "dataset.train": ["https://***@127.0.0.1/a.tar?***", "s3://bucket/b-?.tar"],
        "model.options": [{"password": "***"}],
        "model.pad_token": "never-mind",
    }
    recorded = keys_with_secrets(settings)
    monkeypatch.delenv("MY_API_KEY")
    assert (without_secrets(settings, recorded)["dataset.note"], redact(SECRET)) == ("***", SECRET)
