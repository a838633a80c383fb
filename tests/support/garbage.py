"""Keeping garbage collection quick in a process that makes many runs."""

import gc
import sys

_frozen_modules = 0


def freeze_new_imports():
    """Call it between runs. Each later collection would else walk through all of a library such as transformers."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 100:
        gc.collect()
        gc.freeze()
        _frozen_modules = len(sys.modules)
