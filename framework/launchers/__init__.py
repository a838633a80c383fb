"""How worker processes come to exist, and who ends them."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
