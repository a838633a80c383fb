"""Runs a LightningModule and a LightningDataModule as they are. Only the user's own code imports Lightning.

The module is shown one process and whole batches, whatever the number of workers. What a step does to the module is
recorded and undone (`journal`), the records of a batch's parts are joined (`merging`), and every rank then applies
the same record. So each rank holds the metrics, lists and counters that one Lightning process would hold.
"""

from framework.public import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__)
