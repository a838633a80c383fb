"""Shipped models. Each takes a batch and returns a dict of outputs."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
