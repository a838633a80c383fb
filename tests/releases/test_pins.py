"""The first release's random keys and public names, and the runs that it left unfinished."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

from tests.releases import pins
from tests.support import runs

PINS = json.loads((pins.STORED / "pins.json").read_text())
FIRST_DEFAULTS = {"mixture": ["scheduler.warmup_updates=100"]}  # A new run has to ask for them.


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(pins.STORED, tmp_path, dirs_exist_ok=True)


def assert_weights(name, folder):
    tolerance = 2e-2 if name == "fp16" else 1e-5  # Processors round half precision in different ways.
    expected = {key: pytest.approx(values, abs=tolerance) for key, values in PINS["weights"][name].items()}
    assert pins.weights(folder) == expected


@pytest.mark.parametrize("name", pins.RUNS)
def test_a_run_gets_the_same_keys_samples_and_weights(stored, name, monkeypatch):
    monkeypatch.setattr("framework.factory.data_files.probe_targets", lambda _: {})  # Its readings would be noted too.
    monkeypatch.setitem(pins.RUNS, name, [*pins.RUNS[name], *FIRST_DEFAULTS.get(name, ())])
    assert pins.train(name, "fresh") == PINS["keys"][name]
    assert_weights(name, "fresh")


@pytest.mark.parametrize("name", pins.RUNS)
def test_a_stopped_run_continues_to_the_weights_of_an_unbroken_one(stored, name, capsys):
    before = runs.history(name)
    assert pins.train(name, name)["ids"] == PINS["keys"][name]["ids"]
    output = capsys.readouterr()
    assert f"Continuing from update {pins.STOP_AT}." in output.out
    assert "Warning" not in output.err
    assert_weights(name, name)
    assert runs.history(name)[: len(before)] == before
    assert not Path(f"{name}.old").exists()


def test_the_same_rows_are_held_out_and_the_same_values_drawn():
    assert pins.held_out() == PINS["held out"]
    assert pins.sweep_draws() == [pytest.approx(values) for values in PINS["draws"]]


def test_every_public_name_still_imports():
    for module, names in PINS["public"].items():
        assert all(callable(getattr(importlib.import_module(module), name)) for name in names)
