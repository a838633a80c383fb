"""Optimizers with their schedulers, and parameter groups."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
