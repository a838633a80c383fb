"""The loop, the update step, evaluation, checkpoints, callbacks and loggers."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
