"""Weights from another run keep the meaning of their outputs."""

from pathlib import Path

import numpy as np
import pytest

import framework

TABLE = ["dataset=table", "model=tabular", "dataset.train=rows.csv", "loggers=null", "training.evaluation_interval=999"]
FROM_SOURCE = ["checkpoint.init_from=source", "env.save_dir=run"]


def write_rows(names=("no", "yes")):
    rows = np.random.default_rng(0).random((200, 3)).round(3)
    Path("rows.csv").write_text("a,b,c,y\n" + "".join(f"{a},{b},{c},{names[int(a + b > 1)]}\n" for a, b, c in rows))


def train(*words, target="y"):
    return framework.train(None, [*TABLE, f"dataset.target={target}", "training.max_epochs=1", *words])


@pytest.fixture
def source():
    """A run whose classes are not in sorted order."""
    write_rows()
    result = train("dataset.classes=[yes,no]", "training.max_epochs=4", "optimizer.lr=3e-3", "env.save_dir=source")
    assert result["test"]["accuracy"] > 0.75
    return result


def test_the_dataset_takes_the_order_of_the_weights_classes(source):
    for words in (["run_type=test", "env.save_dir=scored"], ["optimizer.lr=0"]):
        assert train(*FROM_SOURCE, *words)["test"]["accuracy"] == source["test"]["accuracy"]
    assert framework.load_model("run").info["classes"] == ["yes", "no"]
    train("env.save_dir=sorted")
    other_weights = framework.train("sorted", ["run_type=test", "checkpoint.init_from=source"])
    assert other_weights["test"]["accuracy"] == source["test"]["accuracy"]


def test_another_order_is_refused_and_other_classes_can_only_be_learnt(source):
    with pytest.raises(framework.ConfigError, match=r"Order yours in dataset\.classes: yes, no"):
        train(*FROM_SOURCE, "dataset.classes=[no,yes]")
    write_rows(("cat", "dog"))
    with pytest.raises(framework.ConfigError, match="trained on the classes yes, no, and this dataset has cat, dog"):
        train(*FROM_SOURCE, "run_type=test", "env.save_dir=scored")
    train(*FROM_SOURCE)


def test_targets_in_another_order_are_refused():
    write_rows()
    train("objective=regression", "env.save_dir=source", target="[a,b]")
    with pytest.raises(framework.ConfigError, match="the same targets in another order"):
        train("objective=regression", *FROM_SOURCE, target="[b,a]")
