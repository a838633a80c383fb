"""One folder for each kind of job: its rows, processing, model, loss, metrics, predictions and pictures."""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
