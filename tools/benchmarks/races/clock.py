"""A clock for contenders that share one GPU: all warm up side by side, and then each is timed alone."""

import json
import os
import time
from pathlib import Path

import torch


class Clock:
    """A callback of Lockstep. Peers call `after_update` too. The race talks to it through files in its folder."""

    may_stop = False

    def __init__(self) -> None:
        self._folder = Path(os.environ["RACE_FOLDER"])
        self._warm, self._timed = int(os.environ["RACE_WARM"]), int(os.environ["RACE_TIMED"])
        self._started, self._timed_from = float(os.environ["RACE_STARTED"]), 0.0
        self._updates, self._figures = 0, dict[str, float]()

    def after_update(self, _: object = None) -> None:
        self._updates += 1
        if self._updates == self._warm:
            self._figures["warm_seconds"] = _now() - self._started
            (self._folder / "ready").touch()
            while not (self._folder / "go").exists():
                time.sleep(0.02)
            self._timed_from = _now()
        if self._updates == self._warm + self._timed:
            self._figures["ms"] = (_now() - self._timed_from) / self._timed * 1e3
            self._figures["gb"] = torch.cuda.max_memory_allocated() / 1e9
            self._figures["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
            (self._folder / "partial").write_text(json.dumps(self._figures))
            (self._folder / "partial").rename(self._folder / "figures.json")


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()
