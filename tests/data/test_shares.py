"""The shares of a split that a dataset puts into `result.json`."""

import pytest
import torch
from torch.utils.data import TensorDataset

import framework
from framework.data.checks.shares import cut_share, overlap_share
from tests.support import runs


class Measured(framework.DatasetBuilder):
    def __init__(self, overlap=0.0, cut=0.0, is_chosen=False):
        self._overlap, self._cut, self._is_chosen = overlap, cut, is_chosen

    def load(self, split):
        return TensorDataset(torch.randn(8, 2), torch.arange(8) % 2)

    def split_shares(self):
        return {
            "train": cut_share("train", self._cut, 128, "dataset.is_chosen", self._is_chosen),
            "val": {},
            "test": overlap_share("test", self._overlap, "sample 3"),
        }


def train(*overrides):
    with open("own.yaml", "w") as file:
        file.write(f"dataset: {{_target_: {__name__}.Measured}}\n")
        file.write("model: {_target_: torch.nn.Linear, in_features: 2, out_features: 2}\n")
    return framework.train("own.yaml", ["env.save_dir=run", "training.max_updates=1", *overrides])


def test_shares_reach_the_result_of_training_and_of_an_evaluation():
    chosen = ["+dataset.overlap=0.5", "+dataset.cut=0.9", "+dataset.is_chosen=true"]
    result = train(*chosen)
    assert result == runs.result("run")
    assert result["train"] == {"cut_share": 0.9}
    assert result["test"]["overlap_share"] == 0.5
    assert "overlap_share" not in result["val"]
    assert train(*chosen, "run_type=test") == {"test": result["test"]}


@pytest.mark.parametrize(
    ("setting", "message"),
    [("+dataset.overlap=0.51", "51% of the test split.*copies.*sample 3"), ("+dataset.cut=0.26", "26%.*cut at 128")],
)
def test_too_large_a_share_is_refused(setting, message):
    with pytest.raises(framework.ConfigError, match=message):
        train(setting)
