"""The benchmarks' own project."""

import itertools
import json
import os
import re
import resource
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import framework


class Wide(nn.Module):
    def __init__(self, num_classes: int, width: int, depth: int) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(64, width), nn.Linear(width, num_classes)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)))

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"scores": self.head(self.blocks(self.stem(batch["image"].flatten(1))))}


class ManyClasses(framework.DatasetBuilder):
    def __init__(self, rows: int) -> None:
        self._rows = {"train": 512, "val": rows}

    def load(self, split: str) -> framework.InMemory | None:
        if not (rows := self._rows.get(split)):
            return None
        columns: dict[Any, Tensor] = {0: torch.randn(rows, 8), "targets": torch.randint(25_000, (rows,))}
        return framework.InMemory(columns)

    def info(self) -> dict[str, Any]:
        return {"num_classes": 25_000}


class PeakMemory:
    may_stop = False

    def on_end(self, run: framework.RunState) -> None:
        kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        (run.save_dir / f"peak-{run.rank}").write_text(str(kilobytes / 1024))


class UpdateClock:
    may_stop = False

    def after_update(self, run: framework.RunState) -> None:
        note_update(run.rank, run.world_size)


def note_update(rank: int, world_size: int) -> None:
    if rank == 0:
        with Path(os.environ["UPDATE_LOG"]).open("a") as file:
            file.write(f"{time.time()} {world_size}\n")
    time.sleep(0.2)  # Stands for a GPU's work, which leaves the cores free.


class MeanUpdate:
    """Over the last 70% of the updates: the first ones compile, on some engines."""

    may_stop = False

    def after_update(self, run: framework.RunState) -> None:
        first = 3 * (run.total_updates or 0) // 10
        if run.update in (first, run.total_updates):
            next(run.model.parameters()).cpu()  # Waits for a device that lags behind.
            now = time.perf_counter()
            if run.update == first:
                self._began = now
            elif run.rank == 0:
                (run.save_dir / "ms").write_text(str(1000 * (now - self._began) / (run.update - first)))


class UpdateTimes:
    """The median time of an update after the second, and the mean CPU time that a rank spends on one."""

    may_stop = False

    def __init__(self) -> None:
        self._clocks: list[tuple[float, float]] = []

    def after_update(self, run: framework.RunState) -> None:
        self._clocks.append((time.perf_counter(), time.process_time()))

    def on_end(self, run: framework.RunState) -> None:
        wall, cpu = zip(*self._clocks[1:], strict=True)
        spent = run.coordinator.gather("CPU time", (cpu[-1] - cpu[0]) / (len(cpu) - 1))
        median = statistics.median(later - earlier for earlier, later in itertools.pairwise(wall))
        if run.rank == 0:
            (run.save_dir / "times").write_text(json.dumps([1000 * median, 1000 * statistics.mean(spent)]))


class PeakAtStart:
    """It ends the run, which is not to train."""

    def on_start(self, run: framework.RunState) -> None:
        peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
        (run.save_dir / f"peak-{run.rank}").write_text(str(int(peak) / 1024))
        run.barrier("measured")
        raise framework.LockstepError("measured")


class RescueCost:
    """Two runs differ by more than this cost, so the code is timed in place. The timers' own cost is included."""

    may_stop = False

    def on_start(self, run: framework.RunState) -> None:
        from framework.distributed.backends.base import Backend
        from framework.step.loss_tally import LossTally
        from framework.training.rescue import Rescue

        self._spent, self._began, self._ended, self._owners = 0.0, 0.0, 0.0, {}
        for name in ("begin_update", "begin_change", "end_update"):
            self._time(Rescue, name, 1)
        self._time(LossTally, "finish_backward", 1)
        self._time(Backend, "finish_backward", -1)  # The gradients' sum, which is inside the line above.

    def after_update(self, run: framework.RunState) -> None:
        self._ended = time.perf_counter()
        if run.update == 3:
            self._spent, self._began = 0.0, self._ended

    def on_end(self, run: framework.RunState) -> None:
        update, spent = ((seconds / (run.update - 3)) for seconds in (self._ended - self._began, self._spent))
        kept = sum(tensor.nbytes for tensor in self._owners["begin_update"]._undo._copies)
        model = sum(tensor.nbytes for tensor in run.model.state_dict().values())
        if run.rank == 0:
            figures = f"{1e3 * update:.2f} | {1e6 * spent:.0f} | {spent / update:.2%} | {kept:,} | {model:,}"
            (run.save_dir / "cost").write_text(figures)

    def _time(self, kind: type, name: str, sign: int) -> None:
        method = getattr(kind, name)

        def timed(owner: object, *arguments: object) -> None:
            self._owners[name], began = owner, time.perf_counter()
            method(owner, *arguments)
            self._spent += sign * (time.perf_counter() - began)

        setattr(kind, name, timed)
