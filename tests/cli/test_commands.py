import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import framework
from framework.cli import lockstep, train
from tests.support import runs
from tests.support.processes import DEADLINE, TRAIN


@pytest.mark.parametrize("words", [["--help"], ["config=digits", "--cfg", "job"], ["config=digits", "training.sed=1"]])
def test_help_and_the_printed_config_import_no_torch(start, words):
    script = (
        f"import sys; from framework.cli.train import main\ntry: main({words})\nfinally: print('torch' in sys.modules)"
    )
    assert start(sys.executable, "-c", script).expect(0).splitlines()[-1] == "False"


def test_the_version_is_the_newest_of_the_changelog(capsys):
    newest = re.findall(r"^## (.*)", Path(__file__).parents[2].joinpath("CHANGELOG.md").read_text(), re.MULTILINE)[0]
    with pytest.raises(SystemExit, match="0"):
        lockstep.main(["--version"])
    assert capsys.readouterr().out == f"lockstep {newest}\n"


def test_the_printed_config_is_resolved_yaml(capsys):
    assert train.main(["--cfg", "job", "config=digits", "optimizer.lr=${training.batch_size}"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["optimizer"]["lr"] == 64


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "Name an experiment"),
        (["digits"], "Did you mean config=digits?"),
        (["--config", "digits"], "Settings are written key=value"),
        (["config=digits", "config=digits"], "given twice"),
        (["config=digits", "backend=single", "launcher.nproc_per_node=2"], "cannot run 2 workers"),
        (["config=digits", "launcher=elastic", "launcher.max_nodes=2", "checkpoint.resume=false"], "start over"),
        (["config=image_folder", "dataset.root=nowhere"], "nowhere is not a folder"),
    ],
)
def test_mistakes_exit_2_with_a_short_message(capsys, words, expected):
    assert train.main(words) == 2
    message = capsys.readouterr().err
    assert expected in message
    assert len(message.splitlines()) <= 8


def test_an_exception_shows_its_traceback_and_then_the_cause(capsys, monkeypatch):
    monkeypatch.setenv("LAB_FAULT", "raise:0:train:2")
    assert train.main([f"config={runs.NOISY}", "env.save_dir=run"]) == 1
    lines = capsys.readouterr().err.splitlines()
    assert lines[0].startswith("Traceback")
    assert re.fullmatch(r"Error: rank 0 on \S+ failed at update 2: RuntimeError: the planted fault", lines[-1])
    assert lockstep.main(["status", "run"]) == 0
    shown = capsys.readouterr().out
    assert "state      failed\nprogress   update 1 of 50 (2%)" in shown
    assert "the planted fault" in shown


def test_digits_reaches_097_and_shows_a_progress_bar_on_a_terminal():
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    command = ["timeout", str(DEADLINE), TRAIN, "config=digits"]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        screen = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012  That is how a terminal ends.
            while True:
                screen += os.read(reader, 65536)
    os.close(reader)
    assert process.returncode == 0
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", screen.decode())
    assert re.search(r"epoch +\d+/\d+ .*━.* \d:\d\d:\d\d left\s+loss [\d.]+ .*\s+[\d,.]+ samples/s .* data \d+%", shown)
    (run,) = Path("runs").iterdir()
    assert runs.result(run)["test"]["accuracy"] >= 0.97


def test_without_a_terminal_progress_is_plain_lines(capsys):
    runs.train(Path("run"))
    output = capsys.readouterr().out
    assert re.search(
        r"^update 14/50  epoch 2/7  train  loss [\d.]+  lr 0.1  grad_norm [\d.]+  "
        r"[\d,.]+ samples/s  [\d.]+ GB peak  data \d+%  \d:\d\d:\d\d left$",
        output,
        re.MULTILINE,
    )
    assert "\x1b" not in output


def test_a_new_project_trains_at_once_from_any_directory_and_is_listed(tmp_path, capsys, monkeypatch):
    assert lockstep.main(["new", "my work/shapes"]) == 0
    assert lockstep.main(["list", "my work/shapes"]) == 0
    assert re.search(r"base +A small classifier.*\n(.*\n)*  digits +A small convnet", capsys.readouterr().out)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert framework.train("base", {"env.user_dir": tmp_path / "my work" / "shapes"})["test"]["accuracy"] > 0.95


@pytest.mark.parametrize(
    "words", [["new", "my-project"], ["new", "json"], ["new", "taken"], ["status", "taken"], ["list", "taken"]]
)
def test_lockstep_refuses_what_cannot_work(tmp_path, words):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "parts.py").write_text("mine")
    assert lockstep.main(words) == 2
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_a_reader_that_has_gone_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([TRAIN, "config=digits", "--cfg=job"], stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")
