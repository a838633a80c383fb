"""A third party's backend, from the public names alone."""

import torch
from lab.faults import record, strike

from framework.distributed import DDP, Backend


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


class FailsToGather(DDP):
    """A fault strikes in the middle of the fixed order's exchange."""

    def all_gather(self, whole, part):
        strike("gather", self.world.coordinator.update)
        super().all_gather(whole, part)
