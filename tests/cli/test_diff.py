"""`lockstep diff`, on runs that differ in one known way each."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import framework
from framework.cli import lockstep
from tests.support import runs
from tests.support.processes import ROOT

SHORT = ["training.max_updates=12", "training.log_interval=3", "training.evaluation_interval=6"]
STORED = ROOT / "tests" / "releases"
PARTS = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, api_key=None, note=None):
        super().__init__(2, 2)

    def forward(self, inputs):
        return super().forward(inputs) * 1

class Rows(list):
    def __init__(self, file):
        import torch
        super().__init__((torch.tensor([float(line), 1.0]), int(line) % 2) for line in open(file))
"""


@pytest.fixture
def diff(capsys):
    def compare(first, second):
        capsys.readouterr()
        assert lockstep.main(["diff", str(first), str(second)]) == 0
        return re.sub(" +", " ", capsys.readouterr().out)

    return compare


def train(name, *overrides):
    return runs.train(Path(name).resolve(), *SHORT, *overrides).save_dir


def test_it_finds_the_setting_and_the_update_at_which_runs_part(diff):
    first = train("first")
    runs.interrupt(Path("resumed").resolve(), 7, *SHORT)
    assert "(interrupted at update 7)" in (text := diff(first, "resumed"))
    assert text.endswith("The logs agree wherever both have a value, up to update 6.\n")
    text = diff(first, train("resumed") / "config.yaml")
    assert text.count("no difference") == 5
    assert all(part in text for part in ("starts 1 2", "up to update 12", "final weights have the same bytes"))

    steps = ["scheduler=multi_step", "scheduler.milestones=[7]"]
    text = diff(first, train("stepped", *steps))
    assert "Settings:\n A B\n scheduler._target_ - torch.optim.lr_scheduler.MultiStepLR\n\n" in text
    assert all(part in text for part in ("first differ at update 9:", "train lr 0.1 0.01", "agree up to update 6"))
    assert "The final weights differ." in text

    text = diff(first, train("seldom", "training.log_interval=6"))
    assert all(part in text for part in ("log_interval 3 6", "The logs agree", "losses cannot be compared"))
    assert "first differ at update 12:" in diff("stepped", "seldom")

    rows = runs.history(first)
    rows[0]["loss"] *= 1 + 1e-7
    rows[1]["loss"] *= 1.1
    Path("resumed/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"update": 1')
    assert "as small as rounding. It is larger from update 6 on." in diff(first, "resumed")


def test_it_finds_changed_code_data_and_weights_and_shows_no_secret(diff, monkeypatch):
    Path("mine").mkdir()
    dataset = {"_target_": "framework.data.Splits", "train": {"_target_": "mine.parts.Rows", "file": "rows.txt"}}
    experiment = {"dataset": dataset, "model": {"_target_": "mine.parts.Net"}, "loggers": {"tensorboard": None}}
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    Path("notes.txt").write_text("0")
    subprocess.run([*git, "add", "notes.txt"], check=True)
    subprocess.run([*git, "commit", "-qm", "Begin"], check=True)
    for number, name in enumerate(("first", "second"), 1):
        Path("mine/parts.py").write_text(PARTS.replace("* 1", f"* {number}"))
        Path("rows.txt").write_text(f"1\n2\n{10**number}\n")
        Path("notes.txt").write_text(name)
        save_file({"weight": torch.full((2, 2), 0.1 * number), "bias": torch.zeros(2)}, "start.safetensors")
        monkeypatch.setenv("MY_TOKEN", f"hunter-{name}")
        words = [
            f"model.api_key=typed-{name}",
            f"model.note='https://me:pass-{name}@{name}.example/${{oc.env:MY_TOKEN}}'",
        ]
        words += ["training.max_updates=1", "checkpoint.init_from=start.safetensors", "env.user_dir=mine"]
        shutil.rmtree("mine/__pycache__", ignore_errors=True)
        framework.train(experiment, [*words, f"env.save_dir={name}"])
    monkeypatch.delenv("MY_TOKEN")
    text = diff("first", "second")
    for part in ("mine/parts.py ", "git.changes ", "rows.txt has changed", "\n init_from ", "model.note "):
        assert part in text
    assert not re.search("hunter|typed-|pass-", text)


def test_runs_of_the_first_release_compare_without_torch(diff):
    shutil.copytree(STORED / "format-1" / "run", "old")
    record = json.loads(Path("old/run.json").read_text())
    record["settings"]["model.api_key"] = "typed-secret"  # That release stored them.
    record["starts"][0]["python"] = "3.10.0\x1b[2J"
    Path("old/run.json").write_text(json.dumps(record))
    words = ["model=mlp", "model.hidden=[4]", "training.max_updates=4", "loggers.tensorboard=null"]
    text = diff("old", new := framework.train("digits", words).save_dir)
    for part in (
        "release 0.1.0 ",
        "world_size 2 1",
        "model.api_key *** -",
        "A has no record of its data",
        "3.10.0\\x1b",
    ):
        assert part in text
    assert "first differ at update 4" in text
    code = "import sys; from framework.cli.lockstep import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "diff", "old", new], check=True, capture_output=True, timeout=60)


def test_a_folder_that_is_no_run_is_refused(capsys):
    assert lockstep.main(["diff", str(STORED / "format-1" / "run"), "nowhere"]) == 2
    assert "nowhere is not a run folder" in capsys.readouterr().err
