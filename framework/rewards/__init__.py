"""The shipped rewards. A reward of one's own follows `framework.Reward`."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
