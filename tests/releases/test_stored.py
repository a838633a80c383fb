"""What users stored with a release opens, whole, in every later one."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

import framework
from framework.cli import lockstep, train
from framework.config.migration import upgraded_model
from tests.releases import stored
from tests.support import runs


@pytest.fixture(params=[1, 2])
def version(request):
    return request.param


@pytest.fixture
def expected(version, tmp_path):
    shutil.copytree(stored.HERE / f"format-{version}", tmp_path, dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize(("run", "name"), [("chat", "text"), ("text", "text"), ("table", "row")])
def test_a_subclass_of_a_shipped_processor_implies_the_same_task(run, name):
    saved = json.loads((stored.HERE / "format-1-midway" / "ends" / run / "model" / "model.json").read_text())
    task = upgraded_model(saved)["task"]
    saved["processors"][name]["_target_"] = "project.OwnProcessor"
    assert upgraded_model(saved)["task"] == task
    assert task["_target_"].startswith(("framework.tasks.TextGeneration", "framework.tasks.Tabular"))


def test_a_run_is_shown_evaluated_and_extended(expected, capsys):
    result, history = runs.result("run"), runs.history("run")
    assert lockstep.main(["status", "run"]) == 0
    assert framework.train("run/config.yaml", ["env.work_dir=."]) == result
    assert "This run has finished" in capsys.readouterr().out
    assert framework.train("run", ["env.work_dir=.", "run_type=test"])["test"] == pytest.approx(
        result["test"], abs=1e-5
    )
    extended = framework.train("run", ["env.work_dir=.", "training.max_updates=8", "backend=single"])
    assert "Continuing from update 4" in capsys.readouterr().out
    assert extended == {split: pytest.approx(values, abs=1e-5) for split, values in expected["extended"].items()}
    assert runs.history("run")[0] == history[0]


def test_a_model_gives_the_same_answer(expected):
    answer = framework.load_model("model").predict(**stored.QUESTION)
    assert answer["label"] == expected["answer"]["label"]
    assert answer["scores"] == pytest.approx(expected["answer"]["scores"], abs=1e-5)


@pytest.mark.parametrize("version", [2])  # test_pins.py has the names of format 1.
def test_every_public_name_still_imports(expected):
    for module, names in expected["public"].items():
        assert all(callable(getattr(importlib.import_module(module), name)) for name in names)


def test_a_sweep_knows_its_trials(version, expected, capsys):
    table, words = Path("sweep/results.csv").read_text(), stored.SWEEP
    assert lockstep.main(["status", "sweep"]) == 0
    if version == 1:  # Its model=mlp now keeps the experiment's dropout.
        assert train.main(words) == 2
        words = [*words[:-2], "model.dropout=0", *words[-2:]]
    assert train.main(words) == 0
    output, errors = capsys.readouterr()
    assert ("with model.dropout=0" in errors) == (version == 1)
    assert output.count("2 finished") == 2
    assert "started" not in output
    assert Path("sweep/results.csv").read_text() == table
