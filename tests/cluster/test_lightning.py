"""A LightningDataModule on two nodes of two workers."""

import json

import pytest
import torch

from tests.support import runs
from tests.support.processes import ROOT, TRAIN

pytestmark = pytest.mark.cluster


def test_two_nodes_of_two_workers_prepare_a_data_module_once(cluster, start, tmp_path):
    config = {
        "model": {"_target_": "lit.modules.Classifier"},
        "dataset": {"_target_": "lit.data.Downloaded", "data_dir": str(tmp_path / "data")},
        "training": {"max_epochs": 1},
        "env": {"user_dir": str(ROOT / "tests" / "projects" / "lit"), "save_dir": str(tmp_path / "run")},
    }
    (tmp_path / "lit.yaml").write_text(json.dumps(config))
    srun = [cluster.client("srun"), "--nodes=2", "--ntasks-per-node=2", "--label"]
    start(*srun, TRAIN, f"config={tmp_path / 'lit.yaml'}").expect(0, 280)
    assert (tmp_path / "data" / "prepared").read_text() == "node1 0\n"
    splits = {path.name.split("-")[2]: torch.load(path) for path in (tmp_path / "data").glob("setup-fit-*")}
    assert splits == dict.fromkeys("0123", splits["0"])
    assert (runs.status(tmp_path / "run")["state"], runs.status(tmp_path / "run")["world_size"]) == ("finished", 4)
