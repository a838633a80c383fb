"""The checks of `lockstep verify`, and the likely cause of each kind of difference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from framework.config import recorded
from framework.config.resolved import Config
from framework.data.loading.sampler import MicroBatchSplitter
from framework.distributed.across_ranks import AcrossRanks
from framework.errors import LockstepError
from framework.factory.components import Components, experiment_scope
from framework.launchers.processes.prefork import PreforkedWorker
from framework.run_folder.resume import binding_record
from framework.utils import devices
from framework.verify.trials import Difference, Trace, Trials, compare

Verdict = Literal["ok", "warning", "FAULT"]

UNSEEDED_DATA = (
    "unseeded data. The dataset draws from something that Lockstep does not seed, such as default_rng(), "
    "random.Random() or the clock. Draw from torch, np.random or random themselves."
)
UNSEEDED_MODEL = "the model, a loss or a callback draws from an unseeded generator, or uses a nondeterministic kernel."
STATEFUL_DATA = "the dataset keeps state between items, such as a counter or a generator of its own."
MISSING_STATE = (
    "state missing from the state dict. The model, a loss, a rule or a callback keeps a plain attribute. "
    "Register it as a persistent buffer, or return it from state_dict()."
)
PROCESS_DATA = "the data depends on the process: on its rank, on the order of a set, or on state kept between items."
RANK_BRANCH = (
    "a rank-dependent branch. The model, a loss or a callback acts on the rank or world size, "
    "or on state that it keeps from one forward pass to the next."
)
SHARDED_STREAM = "an iterable dataset with shard() makes other batches at another world size."
RUNNING_STATISTICS = (
    "buffers that a forward pass changes are those of rank 0. The weights agree, but evaluation and early stopping "
    "can move with the world size. BatchNorm's are spared that by training.batchnorm_statistics=all_ranks."
)
MEAN_LOSS = "a loss returns a mean. It must return its sum over the batch."
SAMPLE_COUPLING = "the model, its update rule or a loss draws random numbers, or compares the samples of a micro-batch"


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    difference: Difference | None = None
    cause: str = ""


class Verification:
    def __init__(
        self, config: Config, folder: Path, updates: int, workers: int, preforked: list[PreforkedWorker]
    ) -> None:
        if config.settings.checkpoint.resume is not False:  # A run that has begun has its values already.
            config = config.with_settled(recorded.recalled_values(binding_record(config), config))
        with experiment_scope(config):
            components = Components(config)
        backend = components["backend"]
        self.replaced_backend = None if getattr(backend.target, "verifiable", True) else backend.path
        self._trials = Trials(config, folder, workers, preforked, replaces_backend=bool(self.replaced_backend))
        self._updates, self._workers = updates, workers
        can_order = self.replaced_backend is not None or getattr(backend.target, "orders_sums", True)
        self.has_fixed_order = config.settings.training.orders_sums and can_order
        self._may_vary = False  # Whether the first trial has met a kernel that is not deterministic.
        settings = self._settings = config.settings.training
        # Fixed micro-batches for all trials, so that what they leave of a difference is a fault and not a known limit.
        pinned = settings.known_micro_batch_size or -(-settings.batch_size // workers)
        compiles = settings.compile not in ("auto", False)
        cannot_accumulate = settings.sync_batchnorm or (compiles and _has_loss_across_ranks(components))
        self._micro = None if cannot_accumulate else pinned
        with experiment_scope(config):
            devices.choose(settings.device)
        gpus = devices.count(settings.device)
        self._on_gpu, self.too_few_gpus = gpus >= workers, gpus if gpus < workers else 0

    @property
    def _recut(self) -> float:
        """The tolerance between two ways to cut a batch."""
        return 1e-2 if self._trials.config.settings.training.precision == "fp32" else 1e-1

    @property
    def _same(self) -> float:
        """The tolerance on one layout."""
        return self._recut if self._on_gpu and (self._may_vary or not self._settings.deterministic) else 0.0

    @property
    def _relaid(self) -> float:
        """The tolerance between two numbers of workers."""
        if self.has_fixed_order:
            return 0.0
        return self._recut if self._micro is None else max(self._same, self._recut / 100)

    def findings(self) -> Iterator[Finding]:
        """Stops at the first fault, which would only show again in every later check."""
        for finding in self._all():
            yield finding
            if finding.verdict == "FAULT":
                return

    def _all(self) -> Iterator[Finding]:
        workers, micro, whole = self._workers, self._micro, None
        is_open = micro is not None and not self._settings.known_micro_batch_size
        if micro and self._settings.micro_batch_size == "auto":
            whole = replace(self._trials, workers=1 if self.too_few_gpus else workers).chosen_size(workers)
            micro = self._micro = whole if self._settings.orders_sums else min(micro, whole or micro)
        if self.too_few_gpus:  # The full run would have the GPU, and so one update is made there.
            replace(self._trials, workers=1).run("on-gpu", 1, [1], micro)
            self._trials = self._trials.with_values_of("on-gpu")
        # A trial is a run of the full length that is stopped early, so each `auto` becomes what it would in that run.
        reference = self._trials.run("reference", 1, [self._updates], micro)
        trials = self._trials = self._trials.with_values_of("reference")
        self._may_vary = any(records[0]["nondeterministic"] for records in reference.values())
        straight, interrupted = [self._updates], [max(1, len(reference) // 2), self._updates]
        again = trials.run("again", 1, straight, micro)
        yield self._exact("1 process, twice", reference, again, UNSEEDED_DATA, UNSEEDED_MODEL)
        resumed = trials.run("resumed", 1, interrupted, micro)
        yield self._exact("1 process, interrupted", reference, resumed, STATEFUL_DATA, MISSING_STATE)
        if is_open and whole != micro:
            yield self._cut(reference, whole, trials.run("whole", 1, straight, whole, follow="reference"))
        check, follow = f"{workers} processes against 1", None if self.has_fixed_order else "reference"
        try:
            spread = trials.run("spread", workers, straight, micro, follow)
            yield self._layout(check, reference, spread)
            check = f"{workers} processes, interrupted"
            resumed = trials.run("spread-resumed", workers, interrupted, micro, follow)
        except LockstepError as error:
            yield Finding(check, "FAULT", cause=f"a rank-dependent branch: what ran on one process failed. {error}")
            return
        yield self._exact(check, spread, resumed, PROCESS_DATA, MISSING_STATE)

    def _exact(self, check: str, reference: Trace, trial: Trace, if_data: str, otherwise: str) -> Finding:
        difference = compare(reference, trial, self._same, same_layout=True)
        if difference.update is None:
            return Finding(check, "ok", difference)
        return Finding(check, "FAULT", difference, if_data if difference.data_differs else otherwise)

    def _cut(self, reference: Trace, larger: int | None, whole: Trace) -> Finding:
        batch_size = self._settings.batch_size
        few, many = (len(MicroBatchSplitter(size, 0, 1).split(batch_size)) for size in (larger, self._micro))
        check = f"1 micro-batch against {many}" if few == 1 else f"{few} micro-batches against {many}"
        difference = compare(reference, whole, self._recut, same_layout=False)
        if difference.update is None:
            return Finding(check, "ok", difference)
        if math.isclose(difference.scale, few / many, rel_tol=0.05) and many > few:
            return Finding(check, "FAULT", difference, MEAN_LOSS)
        layers = " and ".join(self._layers(reference)) or SAMPLE_COUPLING
        remedy = f"Set training.micro_batch_size={self._micro} for one result at any world size."
        if self._settings.micro_batch_size == "auto":
            remedy += " Without that, a run keeps the size that it began with, and so does a copy of its saved config."
        return Finding(check, "warning", difference, f"{layers}, with no training.micro_batch_size. {remedy}")

    def _layout(self, check: str, reference: Trace, spread: Trace) -> Finding:
        difference = compare(reference, spread, self._relaid, same_layout=False)
        if difference.update is None:
            moved = difference.buffers_differ and not self.has_fixed_order  # The digests cover those that are saved.
            return Finding(check, "warning" if moved else "ok", difference, RUNNING_STATISTICS if moved else "")
        if difference.data_differs:
            if not self.has_fixed_order and self._trials.reads_stream("reference"):
                return Finding(check, "warning", difference, SHARDED_STREAM)
            return Finding(check, "FAULT", difference, PROCESS_DATA)
        layers = [name for name in self._layers(reference) if name == "dropout" or not self._settings.sync_batchnorm]
        if self._micro is None and layers:
            return Finding(
                check,
                "warning",
                difference,
                f"{' and '.join(layers)}, with the one micro-batch a rank that this run needs.",
            )
        return Finding(check, "FAULT", difference, RANK_BRANCH)

    def _layers(self, trace: Trace) -> list[str]:
        return [name for key, name in (("dropout", "dropout"), ("batch_norm", "BatchNorm")) if trace[1][0][key]]


def _has_loss_across_ranks(components: Components) -> bool:
    losses = [loss.target for loss in components.group("losses").values()]
    return any(isinstance(loss, type) and issubclass(loss, AcrossRanks) for loss in losses)
