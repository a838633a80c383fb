"""The docs' commands that need an engine."""

import os
import re

import pytest

from tests.engines.conformance import XLA_PYTHON
from tests.support import docs, runs
from tests.support.processes import BIN, ROOT

pytestmark = pytest.mark.engine

LINES = [line for page in docs.PAGES for line in docs.commands(page) if docs.runner_of(line, page) == "engine"]
TOOLS = {
    # This seed kills rank 0's host in the middle of training.
    "tools/horovod_kills.py": (["--trials=1", "--seed=1"], r"killed after an update: went on .*\n1 of 1 trials passed"),
    "tools/benchmarks/engines.py": (
        ["horovod", "--rounds=1", "--updates=10"],
        r"horovod +large .* ms +[\d.]+ x ddp",
    ),
}


@pytest.mark.parametrize("line", [line for line in LINES if not line.startswith("python")], ids=lambda line: line[-50:])
def test_a_documented_launch(isolated, start, tmp_path, line):
    for _, text in docs.blocks(ROOT / "docs" / "engines.md"):
        docs.write_if_file(text)
    programs = XLA_PYTHON.parent if "backend=xla" in line else BIN
    command = start(*isolated, *docs.shortened(line), env={"PATH": f"{programs}:{os.environ['PATH']}"})
    assert "Warning" not in command.expect(0)
    command.assert_leaves_nothing()
    (status,) = tmp_path.rglob("status.json")
    assert runs.status(status.parent)["state"] == "finished"


@pytest.mark.parametrize("line", [line for line in LINES if line.startswith("python")])
def test_a_documented_tool(start, line):
    _, script, *words = line.split()
    shortening, expected = TOOLS[script]
    assert re.search(expected, start(BIN / "python", ROOT / script, *words, *shortening).expect(0))
