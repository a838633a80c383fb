"""A third party's backend, from the public names alone."""

import torch
from lab.faults import record

from framework.distributed import Backend


class OverBarriers(Backend):
    def setup(self, world):
        super().setup(world)
        record("own setup", device=world.device.type, size=world.size)

    def all_reduce(self, tensor):
        everyone = self.world.exchange("sum", tensor.tolist())
        tensor.copy_(torch.tensor(everyone, dtype=tensor.dtype).sum(0))

    def teardown(self, failed):
        record("own teardown", failed=failed)
        super().teardown(failed)
