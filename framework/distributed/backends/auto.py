"""The default backend."""

from framework.distributed.backends.base import Backend
from framework.distributed.backends.ddp import DDP
from framework.distributed.backends.single import Single


def auto(world_size: int) -> Backend:
    """Choose the backend `single` for one worker, and `ddp` for more.

    Args:
        world_size: The number of workers. Lockstep fills it in.
    """
    return Single() if world_size == 1 else DDP()
