"""Shipped metrics, and the adapter that feeds these and any of torchmetrics."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
