"""Who a worker is, how workers keep in touch, and how their gradients are combined."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
