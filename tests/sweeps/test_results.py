"""The table, its files and the code snapshot, from folders that are written by hand."""

import csv
import json
import os

import pytest
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

import framework
from framework.cli import lockstep
from framework.config.snapshot import take_snapshot
from framework.sweeps.ledger import Ranking, SweepFolder, Trial
from framework.utils.files import write_json, write_text
from tests.support.runs import NOISY

# Rate, seed, accuracy on val. The test split ranks them the other way round.
FINISHED = [(0.1, 0, 0.5), (0.1, 1, 0.7), (0.2, 0, 0.9), (0.2, 1, 0.8), (0.3, 0, None)]


@pytest.fixture
def sweep(tmp_path):
    folder = SweepFolder(tmp_path / "sweep")
    with folder.editing() as ledger:
        ledger.ranking = Ranking(metric="accuracy", maximise=True)
        for number, (rate, seed, accuracy) in enumerate([*FINISHED, ("=1+[b]", 0, 0)], start=1):
            values = {"optimizer.lr": rate, "model": "mlp", "training.seed": seed}
            trial = Trial(name=f"{number:03}", values=values, settings=values, state="queued", submitted_at="2000")
            ledger.trials.append(trial)
            status = {"state": "finished" if number < 6 else "failed", "updated_at": "2001", "error": "it broke\nbadly"}
            write_json(folder.run(trial).status, status | {"update": 1})
            write_json(
                folder.run(trial).result, {"val": {"accuracy": accuracy}, "test": {"accuracy": 1 - (accuracy or 0)}}
            )
    return folder


def status_lines(folder, capsys):
    assert lockstep.main(["status", str(folder.root)]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.strip("─ ")]


def test_the_table_is_ranked_on_val_over_seeds_and_shows_only_what_varies(sweep, capsys):
    assert status_lines(sweep, capsys) == [
        "optimizer.lr val accuracy test accuracy state trials",
        "0.2 0.85 ± 0.071 0.15 ± 0.071 2 finished 003 004",
        "0.1 0.6 ± 0.14 0.4 ± 0.14 2 finished 001 002",
        "0.3 not finite 1 finished 005",
        "=1+[b] - - failed 006",
        "006 failed: it broke",
        f"5 finished, 1 failed, in {sweep.root}",
    ]
    rows = list(csv.DictReader((sweep.root / "results.csv").open()))
    assert [row["optimizer.lr"] for row in rows] == ["0.2", "0.1", "0.3", "'=1+[b]"]
    assert (float(rows[1]["val/accuracy std"]), rows[3]["causes"]) == (pytest.approx(0.02**0.5), "006 failed: it broke")
    best = json.loads((sweep.root / "results.json").read_text())["rows"][0]
    assert (best["values"], best["mean"]["val/accuracy"]) == ({"optimizer.lr": 0.2}, pytest.approx(0.85))


def test_tensorboards_hparams_view_gets_one_group_a_setting(sweep, capsys):
    for _ in range(2):
        status_lines(sweep, capsys)
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(sweep.tensorboard))
    events.Reload()
    context = backend_context.Context(TBContext(data_provider=data_provider.MultiplexerDataProvider(events, "")))
    request = api_pb2.ListSessionGroupsRequest(slice_size=9, allowed_statuses=api_pb2.Status.values())
    groups = list_session_groups.Handler(RequestContext(), context, "", request).run().session_groups
    found = {
        group.hparams["optimizer.lr"].number_value: next(
            m.value for m in group.metric_values if m.name.tag == "val/accuracy"
        )
        for group in groups[:2]
    }
    assert found == pytest.approx({0.1: 0.6, 0.2: 0.85})


def test_trials_from_before_and_after_an_edit_of_the_config_are_not_averaged(sweep, capsys):
    with sweep.editing() as ledger:
        ledger.trials[3].settings["training.clip_norm"] = 1
    assert status_lines(sweep, capsys)[:3] == [
        "optimizer.lr training.clip_norm val accuracy test accuracy state trials",
        "0.2 - 0.9 0.1 finished 003",
        "0.2 1 0.8 0.2 finished 004",
    ]


def test_a_ledger_that_is_damaged_or_newer_and_a_foreign_folder_are_refused(sweep, tmp_path, capsys):
    for content, message in (('{"trials": 3}', "is damaged"), ('{"format_version": 99}', "Upgrade Lockstep")):
        sweep.ledger.write_text(content)
        assert lockstep.main(["status", str(sweep.root)]) == 2
        assert message in capsys.readouterr().err
    write_text(tmp_path / "mine" / "results.csv", "precious")
    with pytest.raises(framework.ConfigError, match=r"has its own results\.csv"):
        framework.sweep(NOISY, folder="mine")
    assert os.listdir(tmp_path / "mine") == ["results.csv"]


def test_a_queue_that_does_not_answer_is_not_taken_for_an_empty_one(sweep, tmp_path, monkeypatch):
    write_text(tmp_path / "bin" / "squeue", "#!/bin/sh\necho 'Socket timed out' >&2; exit 1\n")
    (tmp_path / "bin" / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    with sweep.editing() as ledger:
        ledger.trials[5].slurm_job = "7"
    with pytest.raises(framework.LockstepError, match="squeue failed: Socket timed out"):
        framework.sweep(NOISY, slurm={}, folder=sweep.root)
    assert len(sweep.read().trials) == 6


def test_sbatch_gets_the_sites_variables_and_jobs_that_the_ledger_lacks_stop_a_second_submission(tmp_path, monkeypatch):
    clients = {"scontrol": "true", "squeue": "cat queue", "srun": "true"}
    clients["sbatch"] = "env >seen; echo '5|PENDING|None' >queue; echo 'Socket timed out' >&2; exit 1"
    for name, script in clients.items():
        write_text(tmp_path / "bin" / name, f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "queue").touch()
    for name, value in {"PATH": f"{tmp_path}/bin:/usr/bin", "SLURM_CONF": "site", "SLURM_MEM_PER_CPU": "1"}.items():
        monkeypatch.setenv(name, value)
    for message in ("Socket timed out", "jobs that the ledger lacks: 5"):
        with pytest.raises(framework.LockstepError, match=message):
            framework.sweep(NOISY, slurm={})
    assert [line for line in (tmp_path / "seen").read_text().splitlines() if line.startswith("SLURM")] == [
        "SLURM_CONF=site"
    ]


def test_a_snapshot_copies_code_and_links_data(tmp_path):
    project = tmp_path / "project"
    copied = ["parts.py", "words.txt", "configs/model/a.yaml", "src/deep/net.py"]
    linked = ["data/cats/1.jpg", "env/pyvenv.cfg", "env/bin/x.py", "sweeps/old/sweep.json", "sweeps/old/code/x.py"]
    for name in (*copied, *linked, ".git/config"):
        write_text(project / name, "old")
    write_text(project / "big.bin", "0" * 1_000_001)
    (project / "src" / "loop").symlink_to(project)
    (project / "words.txt").chmod(0o755)
    first = take_snapshot(project / "sweeps" / "old" / "code", [project])
    assert take_snapshot(first.root.parent, [project]) == first
    assert os.access(first.copy_of(project) / "words.txt", os.X_OK)
    (project / "late data").mkdir()
    assert (take_snapshot(first.root.parent, [project]).copy_of(project) / "late data").is_dir()
    for name in (*copied, *linked, "big.bin"):
        (project / name).write_text("new")
    copy = first.copy_of(project)
    assert {name for name in (*copied, *linked, "big.bin") if (copy / name).read_text() == "old"} == set(copied)
    assert not (copy / ".git").exists()
    assert (first.library / "framework" / "configs" / "defaults.yaml").is_file()
    assert take_snapshot(first.root.parent, [project]) != first


def test_a_snapshot_of_another_release_is_not_asked_to_read_todays_configs(tmp_path):
    today, same, older = (take_snapshot(tmp_path / name, []) for name in ("a", "b", "c"))
    schema = older.library / "framework" / "config" / "schema.py"
    schema.write_text(schema.read_text().replace("    meta_init: bool\n", ""))
    assert (same.has_schema_of(today), older.has_schema_of(today)) == (True, False)
