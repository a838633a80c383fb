"""`training.micro_batch_size: auto`, where torch's allocator may take only a part of a GPU."""

import pytest
import torch
import yaml
from torch import nn

from tests.support import runs


class Wide(nn.Module):
    """A pass takes 12 MB a sample."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 3)
        self.register_buffer("slopes", torch.linspace(0, 1, 2**16))

    def forward(self, batch):
        return self.head((self.body(batch["x"])[..., None] * self.slopes).tanh().mean(2))


@pytest.mark.gpu
def test_a_batch_that_does_not_fit_trains_as_with_that_size_by_hand(tmp_path):
    words = [f"model={{_target_:{__name__}.Wide}}", "training.batch_size=64", "training.max_updates=2"]
    words += ["training.device=cuda", *runs.FULL_PRECISION]
    room = torch.cuda.memory_allocated() + 500 * 2**20
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        runs.train(tmp_path / "auto", *words, "training.micro_batch_size=auto")
        size = yaml.safe_load((tmp_path / "auto" / "config.yaml").read_text())["training"]["micro_batch_size"]
        runs.train(tmp_path / "by-hand", *words, f"training.micro_batch_size={size}")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert size < 64
    assert runs.gap(tmp_path / "auto", tmp_path / "by-hand") == 0
