"""The project's conftest.py, on a machine that seems to have two GPUs."""

import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT

TESTS = """
import os, subprocess
import pytest, torch

torch.cuda.is_available = lambda: bool(os.environ["CUDA_VISIBLE_DEVICES"])  # As the driver would answer.

def seen_by_a_command():
    return subprocess.check_output(["printenv", "CUDA_VISIBLE_DEVICES"], text=True).strip()

def test_unmarked():
    assert (torch.cuda.is_available(), seen_by_a_command()) == (False, "")

@getattr(pytest.mark, "gpu")  # Spelled out, it would make this file one of `make test-gpu`.
def test_marked():
    assert seen_by_a_command() == "2,3"
"""


@pytest.mark.parametrize(
    ("markers", "outcome"), [("gpu or not slow", "1 passed, 1 skipped"), ("gpu and not slow", "1 passed, 1 deselected")]
)
def test_only_a_run_of_the_gpu_tests_alone_sees_a_gpu(start, markers, outcome):
    Path("test_two.py").write_text(TESTS)
    Path("pytest.ini").write_text("[pytest]\nmarkers = gpu")
    env = {"CUDA_VISIBLE_DEVICES": "2,3", "PYTHONPATH": ROOT, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    assert outcome in start(sys.executable, "-m", "pytest", "-p", "tests.conftest", "-m", markers, env=env).expect(0)
