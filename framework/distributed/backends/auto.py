"""The default backend."""

from framework.distributed.backends.base import Backend
from framework.distributed.backends.ddp import DDP
from framework.distributed.backends.single import Single


def auto(world_size: int) -> Backend:
    """`single` for one worker, `ddp` for more."""
    return Single() if world_size == 1 else DDP()
