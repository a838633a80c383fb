"""Exports to ONNX and torch.export, used from a process that cannot import Lockstep."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import framework
from framework.cli import lockstep
from tests.support import multimodal, runs, tables
from tests.support.multimodal import BERT, CONV, TINY, shop

pytestmark = pytest.mark.slow

WITHOUT_LOCKSTEP = "import runpy, sys; sys.modules['framework'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0])"
PLAIN = str(runs.LAB / "configs" / "plain.yaml")


def exported(run, *words, format="onnx"):
    assert lockstep.main(["export", str(run), "--format", format, "--to", format, *words]) == 0
    return Path(format)


def example(folder, *words):
    command = [sys.executable, "-c", WITHOUT_LOCKSTEP, str(folder / "example.py"), *words]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=100).stdout)


def assert_same_at_any_size(folder, model, samples):
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert [output.name for output in session.get_outputs()] == ["scores"]
    for size in (1, 7):
        batch = model.batch(samples[:size])
        (scores,) = session.run(None, {own.name: batch[own.name].numpy() for own in session.get_inputs()})
        expected = [row["scores"] for row in model.predict_batch(samples[:size])]
        np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=1e-6)
    return {own.name: own.shape for own in session.get_inputs()}


@pytest.mark.parametrize("name", ["mmbt", "cnn_lstm"])
def test_a_model_of_images_and_texts(name, capsys):
    rows = multimodal.write_shop("shop", count=40)
    words = ["model=mmbt", *CONV, *BERT] if name == "mmbt" else TINY[name]
    trained = framework.train(None, [*shop("shop"), *words, "training.max_updates=3"])
    samples = [{"image": f"shop/photos/{row['photo']}", "text": row["title"] * (1 + n)} for n, row in enumerate(rows)]
    model, folder = framework.load_model(trained.save_dir), exported(trained.save_dir)
    shapes = assert_same_at_any_size(folder, model, samples)
    assert shapes == {"input_ids": ["batch", "tokens"], "text_mask": ["batch", "tokens"], "image": ["batch", 3, 16, 16]}
    answer, expected = example(folder, *samples[2].values()), model.predict(**samples[2])
    assert (answer["label"], answer["scores"]) == (expected["label"], pytest.approx(expected["scores"], abs=1e-4))
    assert str(Path(framework.__file__).parent).encode() not in (folder / "model.onnx").read_bytes()
    if name == "cnn_lstm":
        assert lockstep.main(["export", str(trained.save_dir), "--format", "torch", "--to", "torch"]) == 2
        assert "Use --format onnx" in capsys.readouterr().err


def test_a_regression_gives_the_users_units_in_both_formats():
    tables.write_fuel("FUEL")
    trained = framework.train("fuel_economy", ["dataset.root=FUEL", "training.max_updates=3"])
    model = framework.load_model(trained.save_dir)
    columns = model.processors["row"].columns
    rows = [
        {own.name: own.values[0].upper() if own.values else own.centres[0] + n for own in columns} for n in range(7)
    ]
    rows[1] = dict.fromkeys(rows[1])
    assert_same_at_any_size(exported(trained.save_dir), model, rows)
    for folder, row in ((Path("onnx"), rows[1]), (exported(trained.save_dir, format="torch"), rows[3])):
        expected = model.predict(**row)["prediction"]
        assert expected > 10
        assert example(folder, json.dumps(row))["prediction"] == {"hwy": pytest.approx(expected, abs=1e-4)}


def test_a_plain_model_is_exported_or_refused_with_no_file_left(capsys):
    trained = runs.train("run", "training.max_epochs=1", config=PLAIN)
    folder, model = exported(trained.save_dir, "--trust"), framework.load_model(trained.save_dir, trust=True)
    given = torch.from_numpy(np.load(folder / "example_inputs.npz")["input_0"])
    assert example(folder)["scores"] == pytest.approx(model.module(given)[0].tolist(), abs=1e-5)
    for kind, cause in [
        ("Branches", "cannot be exported to onnx: .*data-dependent.*plain.py"),
        ("CountsWithLen", r"write x.shape\[0\] in place of len"),
        ("Draws", "differ from the model's by"),
    ]:
        runs.train(kind, "training.max_epochs=1", f"model._target_=lab.plain.{kind}", config=PLAIN)
        format = "torch" if kind == "CountsWithLen" else "onnx"  # ONNX's exporter has a second way to trace it.
        assert lockstep.main(["export", kind, "--trust", "--format", format, "--to", "out/onnx"]) == 2
        assert re.search(cause, error := capsys.readouterr().err), error
        assert len(error.splitlines()) == 2
        assert not list(Path("out").iterdir())
