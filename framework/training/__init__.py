"""The training loop, its state, callbacks and reporting."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
