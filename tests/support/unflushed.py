"""Importing this keeps the process from waiting for the disk, which a run does about twenty times.

Only a power cut could show the difference, since a killed process's writes stay in the kernel's cache.
"""

import os


def _check_descriptor(descriptor):
    os.fstat(descriptor if isinstance(descriptor, int) else descriptor.fileno())


os.fsync = _check_descriptor
