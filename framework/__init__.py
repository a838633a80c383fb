"""Lockstep: config-driven PyTorch training. The public names are listed in `framework.public`."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
