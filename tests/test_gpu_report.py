"""`make test-gpu`, as far as it can run with no GPU."""

import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

REPORT = [sys.executable, ROOT / "tools" / "gpu_report.py", "--report=report.md"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_skipped_tests_do_not_pass_for_a_gpus(start):
    assert "no torch that sees a GPU" in start(*REPORT, env=NO_GPU).expect(2)
    assert not Path("report.md").exists()


def test_a_step_that_runs_out_of_time_is_ended_and_reported(start):
    command = start(*REPORT, "--cpu", "--seconds=2", env=NO_GPU)
    command.expect(1)
    command.assert_leaves_nothing()
    assert "| mlp | out of time |" in Path("report.md").read_text()
