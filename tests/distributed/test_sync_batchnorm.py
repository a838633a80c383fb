import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from framework.distributed.sync_batchnorm import SyncBatchNorm, synchronise_batch_norms
from framework.errors import ConfigError


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_equal_one_batch_norm_over_the_joined_batch(start, tmp_path, device):
    script, env = Path(__file__).with_name("sync_ranks.py"), {"GLOO_SOCKET_IFNAME": "lo"}
    for rank in [start(sys.executable, script, rank, tmp_path / "store", device, env=env) for rank in range(2)]:
        assert "4 layers agree" in rank.expect(0)


def test_a_batch_that_is_empty_everywhere_moves_no_statistic():
    layer = SyncBatchNorm(nn.BatchNorm1d(3), lambda _: None)
    layer(torch.zeros(0, 3))
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0] * 3, [1] * 3)


def test_a_layer_with_a_forward_of_its_own_is_refused():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, values):
            return super().forward(values).relu()

    with pytest.raises(ConfigError, match="WithActivation"):
        synchronise_batch_norms(nn.Sequential(WithActivation(3)), lambda _: None)
