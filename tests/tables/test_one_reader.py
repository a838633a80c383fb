"""Training, `predict`, `infer`, the server and an export's example.py read a cell alike."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from starlette.testclient import TestClient

import framework
from framework.cli import lockstep
from framework.data.formats.cells import NO_VALUE
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from tests.support import runs
from tests.support.multimodal import prepared
from tests.support.tables import REGRESSION

ROW = {"zip": "01234", "member": "True", "town": "Ash", "area": "80.5", "tax": "2%"}
SPELLINGS = [
    *({"zip": cell} for cell in (1234, 1234.0, "1234")),
    *({"member": cell} for cell in (True, 1, "TRUE", 1.0)),
    {"town": " ASH\u200b"},
    {"area": 80.5},
]


def frame(count=60):
    random = np.random.default_rng(0)
    rows = {"id": range(1, count + 1), "zip": random.choice(["01234", "05678", "91011"], count)}
    rows |= {"member": random.random(count) < 0.5, "town": random.choice(["Ash", "Birch", ""], count)}
    rows |= {"area": random.uniform(30, 200, count).round(1), "tax": [f"{n % 12}%" for n in range(count)]}
    return pd.DataFrame(rows | {"y": random.normal(size=count).round(2)})


def train(file):
    words = [*REGRESSION, f"dataset.train={file}", "dataset.target=y", "training.max_updates=3", "env.save_dir=run"]
    framework.train(None, [*words, "model.table_encoder.size=8", "model.table_encoder.blocks=1", "optimizer.lr=0.01"])
    return framework.load_model("run")


def infer(capsys, *words):
    capsys.readouterr()
    assert lockstep.main(["infer", "run", *words]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_each_way_to_predict_reads_each_spelling_as_training_did(capsys):
    pd.concat([pd.DataFrame([{"id": 0, **ROW, "y": 0}]), frame()]).to_csv("rows.csv", index=False)
    model = train("rows.csv")
    folder = framework.train("run", ["run_type=predict", "dataset.test=rows.csv"]).save_dir
    trained = pytest.approx(runs.json_lines(folder / "predictions" / "test.jsonl")[0]["prediction"], abs=1e-5)
    rows = [ROW | change for change in SPELLINGS]
    Path("new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with TestClient(create_app(model, 4, Limits(), {}), base_url="http://127.0.0.1") as client:
        served = [client.post("/predict", json=row).json() for row in rows]
    for answers in (model.predict_batch(rows), infer(capsys, "--file=new.jsonl"), served):
        assert [answer["prediction"] for answer in answers] == [trained] * len(rows)
    for change in ({"zip": 4321}, {"member": 0}):
        assert model.predict(**ROW | change)["prediction"] != trained


@pytest.mark.slow
def test_example_py_reads_what_predict_reads(monkeypatch):
    frame().to_csv("rows.csv", index=False)
    processor = train("rows.csv").processors["row"]
    assert lockstep.main(["export", "run", "--format", "torch", "--to", "export"]) == 0
    monkeypatch.setattr(sys, "argv", ["example.py", json.dumps(ROW)])
    row_inputs = runpy.run_path("export/example.py")["row_inputs"]
    gaps = [{name: cell} for cell in (None, "", *NO_VALUE) for name in ("town", "area")]
    for change in (*SPELLINGS, *gaps, {"area": "?"}, {"area": "1e2"}, {"area": True}, {"tax": 0}, {"town": "None"}):
        found = row_inputs({name.upper(): cell for name, cell in (ROW | change).items()})
        for name, values in found.items():
            np.testing.assert_allclose(np.array(values[0], float), processor(ROW | change)[name], atol=1e-6)
    for change in ({"tax": 2}, {"area": "80,5"}, {"area": "inf"}, {"town": []}):
        with pytest.raises(SystemExit, match=next(iter(change))):
            row_inputs(ROW | change)


def test_infer_gives_pandas_ids_and_refuses_a_row_of_totals(capsys):
    (rows := frame()).to_csv("rows.csv", index=False)
    train("rows.csv")
    rows.drop(columns="id").set_index(pd.RangeIndex(1, 61, name="id")).to_parquet("new.parquet")
    assert [answer["id"] for answer in infer(capsys, "--file=new.parquet")] == list(range(1, 61))
    pd.concat([rows, pd.DataFrame([{"id": "Total", "area": rows.area.sum()}])]).to_csv("new.csv", index=False)
    assert lockstep.main(["infer", "run", "--file=new.csv"]) == 2
    assert "new.csv:62: it looks like a row of totals" in capsys.readouterr().err


def test_the_dataframe_of_a_parquet_file_gets_the_files_predictions(capsys):
    rows = frame().astype({"town": "category", "area": "float32"})
    rows["wait"] = pd.to_timedelta(np.arange(60) * 977 % 5000, "s").where(rows.id != 3)
    rows["seen"] = (pd.Timestamp("2020-01-01", tz="Europe/Paris") + rows.wait * 999).where(rows.id != 4)
    rows["rooms"] = (rows.id % 5).astype("Int64").where(rows.id != 5)
    rows.to_parquet("rows.parquet")
    model = train("rows.parquet")
    assert {own["name"]: own["kind"] for own in model.info["table_columns"]}["wait"] == "number"
    expected = [answer["prediction"] for answer in infer(capsys, "--file=rows.parquet")]
    assert [answer["prediction"] for answer in model.predict_batch(rows)] == pytest.approx(expected, abs=1e-5)


def test_an_outlier_does_not_erase_a_column_of_mostly_zeros():
    claims = [99_999, *range(1, 10), *[0] * 90]
    pd.DataFrame({"claims": claims, "y": range(100)}).to_csv("rows.csv", index=False)
    arguments = {"model_needs": {"row": {}, "label": {"real": True}}, "val_fraction": 0, "test_fraction": 0}
    samples = prepared(framework.data.Table, train="rows.csv", target="y", **arguments).load("train")
    assert torch.cat([samples[index]["numbers"] for index in range(1, 10)]).diff().min() > 0.1
