"""The shipped update rules. A rule of one's own follows `framework.UpdateRule`."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
