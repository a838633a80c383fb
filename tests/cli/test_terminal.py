"""What a run says on the screen, and `lockstep status` of several runs."""

import re
from collections import Counter

import pytest

from framework.cli import lockstep
from framework.utils import activity
from framework.utils.console import number
from tests.support import runs
from tests.support.launches import lab_command


def test_numbers_have_an_exponent_only_if_tiny_or_enormous():
    values = [16520.4, -1234.56, 999.96, 0.123456, 2e-5, 3e20, 1200, float("nan")]
    assert list(map(number, values)) == ["16,520", "-1,235", "1,000", "0.1235", "2e-05", "3e+20", "1,200", "nan"]


def test_piped_lines_begin_at_the_first_update_and_show_the_epoch(capsys):
    runs.train("run", "training.log_interval=50")
    output = capsys.readouterr().out
    assert re.search(r"^update  1/50  epoch 1/7  train  loss [\d.]+  lr 0.1  grad_norm ", output, re.MULTILINE)
    assert re.search(r"^update 20/50  epoch 3/7  train  loss .*\nupdate 20/50  epoch 3/7  val  ", output, re.MULTILINE)
    assert output.count("Chosen for auto") == 1
    assert [row["update"] for row in runs.history("run") if row["split"] == "train"] == [50]


def test_each_long_silence_gets_a_word(monkeypatch):
    """Each of these steps goes on only once the log has named it, so nothing depends on the machine's speed."""
    monkeypatch.setattr(activity, "SILENCE_SECONDS", 0.05)
    monkeypatch.setattr(activity, "_LONGEST_SILENCE", 0.05)
    words = ["training.max_updates=1", "dataset.val_size=4", "dataset.test_size=4"]
    runs.train("run", *words, fault="await:0:prepare,await:0:train,await:0:eval,await:0:save")
    for step in ("preparing the data", "training: update 1", "evaluating val: 0 samples done", "saving a checkpoint"):
        assert f"Still {step} (0:00:" in runs.log_of("run")


def test_tokens_are_counted_without_padding():
    runs.train("run", "dataset={_target_:lab.logged.Padded}", "training.max_updates=7")
    (speed,) = runs.json_lines("run/speed.jsonl")
    assert speed["tokens_per_second"] == pytest.approx(3 * speed["samples_per_second"])


@pytest.mark.slow
def test_two_workers_and_their_loaders_print_no_line_twice(start, warm, tmp_path):
    words = ["launcher.nproc_per_node=2", "training.num_workers=2", "dataset={_target_:lab.logged.Padded,warns:true}"]
    output = lab_command(start, tmp_path / "run", *words, program=[warm]).expect(0)
    assert [line for line, count in Counter(output.splitlines()).items() if count > 1] == []
    assert (output.count("UserWarning: an odd sample"), output.count("a library's advice")) == (1, 1)
    assert "an odd sample" in (tmp_path / "run" / "logs" / "rank1.log").read_text()


def test_status_takes_several_runs_or_their_folder(capsys):
    result = runs.train("all/done", "training.max_updates=2")
    runs.interrupt("all/stopped", 7)
    capsys.readouterr()
    assert lockstep.main(["status", "all/done", "all/stopped"]) == 0
    shown = capsys.readouterr().out
    head, done, stopped = (re.split(r"  +", line) for line in shown.splitlines())
    assert head == ["run", "state", "update", "time left", "train loss", "val loss", "val accuracy"]
    assert (done[:3], done[-1]) == (["all/done", "finished", "2 of 2 (100%)"], number(result["val"]["accuracy"]))
    assert (stopped[:3], stopped[-1]) == (["all/stopped", "interrupted", "7 of 50 (14%)"], "-")
    assert lockstep.main(["status", "all"]) == 0
    assert capsys.readouterr().out == shown
    assert lockstep.main(["status", "all", "missing"]) == 2
    printed = capsys.readouterr()
    assert (printed.out, "missing is not a run folder" in printed.err) == (shown, True)
