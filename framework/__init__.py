"""Lockstep: config-driven PyTorch training. The public names are listed in `framework.public`."""

from framework.public import lazy_exports

__version__ = "0.2.0"

__getattr__, __dir__ = lazy_exports(__name__)
