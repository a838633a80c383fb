"""A full disk, without root."""

import resource
from contextlib import contextmanager


@contextmanager
def room_for(size):
    """A write beyond this size of a file fails, in this process and in those that it starts."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
