"""All that a run must leave as it found it."""

import logging
import os
import random
import signal
import sys
import threading

import numpy as np
import psutil
import torch
import torch.distributed as dist

from framework.distributed.signals import STOP_SIGNALS


def snapshot():
    # Python's helper for spawned processes belongs to the interpreter, and ends with it.
    children = [child for child in psutil.Process().children() if "resource_tracker" not in str(child.cmdline())]
    return {
        "environment": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "directory": os.getcwd(),
        "import path": list(sys.path),
        "project modules": [name for name in sys.modules if name.partition(".")[0] == "lab"],
        "threads": sorted(thread.name for thread in threading.enumerate() if thread.name != "QueueFeederThread"),
        "children": [child.pid for child in children],
        "listening": [item.laddr for item in psutil.Process().net_connections() if item.status == "LISTEN"],
        "process group": dist.is_initialized(),
        "signal handlers": [signal.getsignal(number) for number in STOP_SIGNALS],
        "exception hook": sys.excepthook,
        "log handlers": list(logging.getLogger("lockstep").handlers),
        "flags": (
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
        ),
        "randomness": hash(
            (bytes(torch.get_rng_state().numpy()), np.random.get_state()[1].tobytes(), random.getstate())
        ),
    }
