"""One worker, and no process group."""

from framework.distributed.backends.base import Backend


class Single(Backend):
    """Trains in one process."""

    max_world_size = 1
