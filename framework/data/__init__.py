"""Dataset builders, downloads, the batch sampler and loaders."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
