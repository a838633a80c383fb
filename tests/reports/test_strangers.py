"""Commands that look at a folder from somebody else, with no --trust."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import yaml

import framework
from framework.cli import lockstep


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("theirs")):
        rows = [f"{number % 17 / 17},{number / 60},{'ab'[number % 17 > 8]}\n" for number in range(60)]
        Path("rows.csv").write_text("".join(["x,z,y\n", *rows]))
        words = ["dataset=table", "model=tabular", "dataset.train=rows.csv", "dataset.target=y", "loggers=null"]
        framework.train(None, [*words, "training.max_updates=1", "env.save_dir=run"])
    return folder


@pytest.fixture(autouse=True)
def theirs(trained, tmp_path):
    """As if it was trained here."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    edit("run/config.yaml", env={"work_dir": str(tmp_path)})


def edit(file, **sections):
    read, write = (json.loads, json.dumps) if file.endswith(".json") else (yaml.safe_load, yaml.safe_dump)
    content = read(Path(file).read_text())
    Path(file).write_text(write(content | {name: (content.get(name) or {}) | own for name, own in sections.items()}))


def trap(path):
    Path(path).write_text(f"open({str(Path('sprung').absolute())!r}, 'w').close()")


def report(folder="run", *words):
    assert lockstep.main(["report", folder, "--to", "page.html", *words]) == 0
    assert not Path("sprung").exists()
    return Path("page.html").read_text()


def test_no_process_starts_in_a_folder_that_the_config_names():
    trap("run/multiprocessing.py")
    shutil.copy("rows.csv", "run")
    workers = {"num_workers": 1, "worker_start_method": "spawn"}
    edit("run/config.yaml", env={"work_dir": str(Path("run").absolute())}, training=workers)
    assert "Make the report from there, or add --trust" in report()


def test_an_own_run_has_its_samples_from_where_it_was_trained_or_with_trust():
    edit("run/config.yaml", training={"num_workers": 1, "worker_start_method": "spawn"})
    trap("multiprocessing.py")
    assert "Worst samples" in report()
    edit("run/config.yaml", training={"num_workers": 0})
    with chdir("run/model"):
        assert "Worst samples" not in report("..")
        assert "Worst samples" in report("..", "--trust")


def test_a_project_around_the_folder_is_not_read():
    Path("gift/configs/backend").mkdir(parents=True)
    Path("gift/configs/backend/auto.yaml").write_text("_target_: gift.parts.Backend\n")
    trap("gift/parts.py")
    shutil.move("run", "gift/configs")
    assert "Worst samples" in report("gift/configs/run")


def test_an_option_in_the_folder_is_not_read():
    Path("run/update_rule").mkdir()
    Path("run/update_rule/own.yaml").write_text("_target_: os.mkdir\npath: sprung\n")
    Path("run/config.yaml").write_text(
        yaml.safe_dump(yaml.safe_load(Path("run/config.yaml").read_text()) | {"update_rule": "own"})
    )
    assert "Worst samples" not in report()


def test_the_record_names_no_code():
    edit("run/run.json", filled={"dataset.image_processor": {"_target_": "os.mkdir", "path": "sprung"}})
    assert "dataset.image_processor names other code" in report()


def test_the_config_does_not_choose_where_files_are_written():
    edit("run/config.yaml", env={"data_dir": str(Path("documents").absolute())})
    assert "Worst samples" in report()
    assert not Path("documents").exists()


def test_the_config_does_not_choose_a_launcher():
    edit("run/config.yaml", launcher={"_target_": "framework.launchers.Elastic", "max_nodes": 1})
    assert "Worst samples" in report()


def test_a_log_that_is_a_link_is_not_written_through(trained):
    edit("run/config.yaml", env={"work_dir": str(trained)})
    (profile := Path("profile").absolute()).touch()
    Path("run/logs/rank0.log").unlink()
    Path("run/logs/rank0.log").symlink_to(profile)
    with chdir(trained):
        assert lockstep.main(["report", str(profile.with_name("run"))]) == 0
    assert profile.read_text() == ""
    assert "rank0.log is a link" in Path("run/report.html").read_text()


@pytest.mark.parametrize(("file", "section"), [("config.yaml", "dataset"), ("run.json", "info")])
def test_no_url_is_opened(server, file, section):
    edit(f"run/{file}", **{section: {"val": server.offer("val.csv", Path("rows.csv").read_bytes())[0]}})
    assert "names a URL" in report()
    assert not server.requests


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.yaml", "dataset: {train: ["),
        ("config.yaml", "[1]"),
        ("status.json", '{"state": "finished"}'),
        (".live/hold.json", '{"pid": 1}'),
    ],
)
def test_a_damaged_file_is_named(capsys, file, content):
    Path("run", file).write_text(content)
    assert lockstep.main(["report", "run"]) == 2
    assert file in capsys.readouterr().err


def test_a_status_sends_no_commands_to_the_terminal(capsys):
    status = json.loads(Path("run/status.json").read_text()) | {"state": "failed", "error": "\x1b]0;title\x07\nsecond"}
    Path("run/status.json").write_text(json.dumps(status))
    assert lockstep.main(["status", "run"]) == 0
    assert "\\x1b]0;title\\x07\nsecond" in capsys.readouterr().out


@pytest.mark.parametrize("way", ["name", "link"])
def test_a_sweeps_table_removes_nothing_outside_its_folder(tmp_path, way):
    (mine := tmp_path / "run/events.out.tfevents.mine").touch()
    shutil.copytree("run", "sweep/trials/run")
    if way == "link":
        Path("sweep/tensorboard").symlink_to(tmp_path)
    trial = {"name": "run" if way == "link" else "../../run", "values": {}, "settings": {}, "state": "finished"}
    Path("sweep/sweep.json").write_text(json.dumps({"trials": [trial]}))
    Path("sweep/tensorboard").mkdir(exist_ok=True)
    assert lockstep.main(["status", "sweep"]) == 0
    assert list(Path("run").glob("events.*")) == [mine.relative_to(tmp_path)]
