"""Libraries that report their use to their makers are told not to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}


@contextmanager
def without_telemetry() -> Iterator[None]:
    """Turn telemetry off for what is imported or started inside the block. A variable that the user has set stays."""
    unset = {name: value for name, value in SWITCHES.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
