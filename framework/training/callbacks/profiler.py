"""A callback that shows where the time of a few updates goes."""

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch.profiler import ProfilerActivity

from framework.contracts import RunState
from framework.utils.console import log
from framework.utils.files import RunFolder, replacing, write_text


class Profiler:
    """Runs `torch.profiler` over a few updates. It is a callback.

    Args:
        skip: The number of updates that pass first, counted from this start.
        updates: The number of updates that are profiled.
        with_stack: Whether the Python stack of each operation is recorded.
    """

    may_stop = False

    def __init__(self, skip: NonNegativeInt = 10, updates: PositiveInt = 5, with_stack: bool = False) -> None:
        self._skip, self._updates, self._with_stack = skip, updates, with_stack
        self._profile: torch.profiler.profile | None = None
        self._begins_after = 0

    def on_start(self, run: RunState) -> None:
        self._begins_after = run.update + self._skip
        self.after_update(run)

    def after_update(self, run: RunState) -> None:
        if run.update == self._begins_after:
            activities = [ProfilerActivity.CPU]
            if run.device.type == "cuda":
                activities.append(ProfilerActivity.CUDA)
            self._profile = torch.profiler.profile(
                activities=activities, record_shapes=True, with_stack=self._with_stack
            )
            self._profile.start()
        elif run.update in (self._begins_after + self._updates, run.total_updates):
            self._report(run)

    def on_end(self, run: RunState) -> None:
        self._report(run)
        if run.update <= self._begins_after:
            log.warning(f"The run ended before the profiler began. Set its `skip` below {self._skip}.")

    def close(self) -> None:
        if profile := self._profile:
            self._profile = None
            profile.stop()

    def _report(self, run: RunState) -> None:
        profile = self._profile
        self.close()
        if profile is None or run.update <= self._begins_after:
            return
        stem = RunFolder(run.save_dir).logs / f"profile-rank{run.rank}"
        with replacing(stem.with_suffix(".json")) as partial:
            profile.export_chrome_trace(str(partial))
        order = "self_device_time_total" if run.device.type == "cuda" else "self_cpu_time_total"
        write_text(stem.with_suffix(".txt"), profile.key_averages().table(sort_by=order, row_limit=30))
        log.info(f"Profile of updates {self._begins_after + 1} to {run.update}: {stem}.txt, and .json for Perfetto.")
