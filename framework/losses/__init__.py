"""Shipped losses. A loss gives a sum, and `count` its divisor, so that the framework can divide over a whole update."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
