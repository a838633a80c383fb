"""Running short variants of an experiment, and comparing what they recorded."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from framework.checkpoint.format import SavedState
from framework.checkpoint.store import CheckpointStore
from framework.config import recorded
from framework.config.resolved import Config
from framework.config.schema import Settings
from framework.errors import Interrupted
from framework.launchers.processes.prefork import PreforkedWorker
from framework.launchers.start import start
from framework.utils import devices
from framework.utils.cgroups import RUNS_SIDE_BY_SIDE
from framework.utils.files import RunFolder
from framework.utils.process_state import restoring_process_state

Trace = dict[int, list[dict[str, Any]]]  # Update -> each rank's record.
_NEVER = 10**12
_HANG_SECONDS = 120


@dataclass(frozen=True)
class Trials:
    config: Config
    folder: Path
    workers: int
    preforked: list[PreforkedWorker]
    replaces_backend: bool

    def run(
        self, name: str, workers: int, stops: list[int], micro: int | str | None, follow: str | None = None
    ) -> Trace:
        """Train until each of `stops` in turn, saving there and starting afresh."""
        for stop in stops:
            probe = {"_target_": "framework.verify.probe.Probe", "folder": str(self.folder / name), "stop_at": stop}
            probe |= {"keep_weights": name == "reference", "follow": follow and str(self.folder / follow)}
            try:
                start(self._variant(name, workers, micro, probe), self.preforked)
            except Interrupted:
                if not (self.folder / name / f"{stop}-0.pt").exists():
                    raise  # The user's own Ctrl-C.
        trace: Trace = {}
        for path in sorted((self.folder / name).glob("*.pt"), key=lambda path: [*map(int, path.stem.split("-"))]):
            trace.setdefault(int(path.stem.split("-")[0]), []).append(torch.load(path))
        return trace

    def chosen_size(self, workers: int) -> int | None:
        """What `training.micro_batch_size: auto` becomes in one process that leaves room for as many `workers`."""
        with restoring_process_state():
            if not devices.count(self.config.settings.training.device):
                os.environ[RUNS_SIDE_BY_SIDE] = str(workers)
            self.run("sizing", 1, [1], "auto")
        return self.with_values_of("sizing").config.settings.training.known_micro_batch_size

    def with_values_of(self, name: str) -> "Trials":
        """Trials in which each `auto` is what it became in the named one."""
        record = recorded.read_record(RunFolder(self.folder / name / "run"))
        return replace(self, config=self.config.with_settled(recorded.recalled_values(record, self.config)))

    def reads_stream(self, name: str) -> bool:
        checkpoint = CheckpointStore(self.folder / name / "run" / "checkpoints").newest_first()[0]
        return SavedState(checkpoint).metadata["stream_world_size"] is not None

    def _variant(self, name: str, workers: int, micro: int | str | None, probe: dict[str, Any]) -> Config:
        values = self.config.settings.model_dump()
        values |= {"run_type": "train", "loggers": {}}
        values["launcher"] = {"_target_": "framework.launchers.Local", "nproc_per_node": workers}
        if self.replaces_backend:
            values["backend"] = {"_target_": "framework.distributed.auto"}
        values["callbacks"]["verify"] = probe
        values["env"]["save_dir"] = str(self.folder / name / "run")
        values["checkpoint"] |= {"resume": "force", "max_to_keep": 1}  # The probe's arguments change at each stop.
        values["distributed"]["timeout"] = min(values["distributed"]["timeout"], _HANG_SECONDS)
        values["training"] |= {"micro_batch_size": micro, "evaluation_interval": _NEVER, "max_minutes": None}
        # Generating for several micro-batches at once rounds by the layout, and one tipped draw changes a whole text.
        values["generation"]["batch_size"] = 1
        if devices.count(self.config.settings.training.device) < self.workers:
            values["training"]["device"] = "cpu"
        return self.config.model_copy(update={"settings": Settings.model_validate(values), "quiet": True})


@contextmanager
def one_thread() -> Iterator[None]:
    """The number of threads changes the order of sums."""
    with restoring_process_state():
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
        yield


@dataclass(frozen=True)
class Difference:
    gradients: float  # The largest over the updates, relative to the gradient's norm.
    weights: float  # The largest in any compared value.
    update: int | None  # The first that differs.
    data_differs: bool  # At that update.
    scale: float  # There, the norm of the gradient over the reference's.
    buffers_differ: bool


def compare(reference: Trace, trial: Trace, tolerance: float, same_layout: bool) -> Difference:
    """With no `tolerance`, every bit of the gradients and of the saved state must be the same."""
    first, data_differs, scale, buffers_differ = None, False, 1.0, False
    largest_gradient = largest_weight = 0.0
    for update in sorted(reference.keys() & trial.keys()):
        theirs, ours = reference[update][0], trial[update][0]
        gradients = _relative(ours["gradients"], theirs["gradients"])
        weights = float((ours["weights"] - theirs["weights"]).abs().max())
        largest_gradient, largest_weight = max(largest_gradient, gradients), max(largest_weight, weights)
        buffers_differ |= _relative(ours["buffers"], theirs["buffers"]) > tolerance
        # Across layouts, Adam turns the rounding in a gradient near zero into a whole step, so weights prove nothing.
        differs = gradients > tolerance or ours["rates"] != theirs["rates"]
        differs |= not tolerance and ours["digests"] != theirs["digests"]
        differs |= same_layout and (_relative(ours["weights"], theirs["weights"]) > tolerance or buffers_differ)
        differs |= any(not torch.equal(other["weights"], ours["weights"]) for other in trial[update])
        if differs and first is None:
            first, data_differs = update, not _same_data(reference[update], trial[update])
            scale = float(ours["gradients"].norm() / theirs["gradients"].norm())
    if first is None and reference.keys() != trial.keys():
        first = min(reference.keys() ^ trial.keys())
    return Difference(largest_gradient, largest_weight, first, data_differs, scale, buffers_differ)


def _relative(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    if ours.shape != theirs.shape:  # An update rule made other steps.
        return math.inf
    ours, theirs = (values.nan_to_num(0, 0, 0) for values in (ours, theirs))  # fp16 overflows while it finds its scale.
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-20))


def _same_data(reference: list[dict[str, Any]], trial: list[dict[str, Any]]) -> bool:
    def total(ranks: list[dict[str, Any]], name: str) -> float:
        return float(sum(record["data"].get(name, 0.0) for record in ranks))

    return all(math.isclose(total(reference, name), total(trial, name), rel_tol=1e-9) for name in reference[0]["data"])
