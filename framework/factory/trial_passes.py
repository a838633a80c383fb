"""Passes that are run only to learn about a model: what memory it needs, and whether it treats samples apart."""

import copy
import math
import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from framework.contracts import Batch, implements
from framework.data.loading.longest import batch_of, bytes_in, longest_sample
from framework.data.loading.streams import is_stream
from framework.data.loading.transforms import BatchTransforms
from framework.distributed.across_ranks import AcrossRanks
from framework.distributed.backends.base import Backend
from framework.distributed.sync_batchnorm import BATCH_NORMS
from framework.errors import LockstepError, SettingError
from framework.factory.datasets import Data
from framework.factory.layer_kinds import has_batch_norm, has_dropout
from framework.step.logged import is_logged
from framework.step.rollouts import Rollouts
from framework.step.train_module import TrainModule, loss_name
from framework.step.transfer import tensors_in, to_device
from framework.utils import devices, memory
from framework.utils.console import FILE_ONLY, log
from framework.utils.memory_meter import MemoryMeter
from framework.utils.process_state import evaluating, restoring_randomness, scratch_buffers
from framework.utils.seeding import seed_all
from framework.utils.snapshots import restoring_attributes


class Case(NamedTuple):
    split: str
    longest: int  # The sample's index.
    nbytes: int
    trains: bool


class TrialPasses:
    """All ranks call each method together. Nothing is left in the model, the data or the generators."""

    def __init__(
        self,
        root: TrainModule,
        wrapped: nn.Module,
        backend: Backend,
        data: Data,
        transforms: BatchTransforms | None,
        scored: bool,
        rollouts: Rollouts | None = None,
    ) -> None:
        self._rollouts = rollouts
        self.root, self.backend, self.data, self._transforms = root, backend, data, transforms
        self._world, self._is_wrapped, self._scored = backend.world, wrapped is not root, scored
        # Only an update rule knows the names of its phases, so its evaluation stands in for them.
        self._has_phases = implements(root.rule, "update") and implements(root.rule, "forward")
        self._meter: MemoryMeter | None = None
        # No micro-batch has more samples than its split, however large the batch size is.
        datasets = [reader.dataset for reader in data.readers.values()]
        self._most_samples = max(sys.maxsize if is_stream(own) else len(own) for own in datasets)
        self.cases: list[Case] = []
        self.peaks: dict[int, float] = {}  # By size.

    def find_longest(self, splits: Sequence[str], trains: bool) -> None:
        """A split that is only evaluated is tried if it has a longer sample than training has."""

        def find() -> list[Case]:
            cases: list[Case] = []
            for split in splits:
                reader = self.data.readers[split]
                for task in self.data.first_batches[split]:
                    index = longest_sample(reader, task)
                    case = Case(split, index, bytes_in(batch_of(reader, [index])), trains and split == "train")
                    if case.trains or all(case.nbytes > other.nbytes for other in cases):
                        cases.append(case)
            return cases

        def found() -> list[Case]:
            with self._leaving_no_trace():
                try:
                    return find()
                except Exception as error:  # A bad sample is reported where the run comes to it.
                    log.info(f"The longest samples could not be found: {error!r}", extra=FILE_ONLY)
                    return [Case(split, 0, 0, trains and split == "train") for split in splits[:1]]

        with self._world.coordinator.no_timeout():
            self.cases = [Case(*own) for own in self._world.coordinator.on_rank_zero("longest samples", found)]

    def peak(self, size: int, limit: float) -> float:
        """The most bytes that a micro-batch of the longest samples takes on any rank. Infinite if that is too many.

        A model that cannot run at all counts as 0: the run meets the same error, and says more about it.
        """
        if (size := min(size, self._most_samples)) in self.peaks:
            return self.peaks[size]
        # One rank cannot break off a sharded pass, since the other ranks wait for this one inside it.
        can_recover, device, own = not self.backend.shards_state, self._world.device, 0.0
        self._meter = self._meter or MemoryMeter(device, _tensors_of(self.root), limit if can_recover else math.inf)
        for case in self.cases if can_recover or not self._has_phases else ():
            try:
                with self._leaving_no_trace():
                    own = max(own, self._measure(self._meter, case, size, limit))
            except Exception as error:
                self._recover(error, f"{size} samples of {case.split}")
                # Some libraries report a lack of memory as an error of their own.
                if devices.is_out_of_memory(error) or self._meter.peak > limit / 4:
                    own = math.inf
        devices.release_memory(device)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        peak = self.peaks[size] = max(map(float, self._world.coordinator.gather("memory of a trial", str(own))))
        log.info(f"A micro-batch of {size} takes {peak / 2**20:,.0f} MB.", extra=FILE_ONLY)
        return peak

    def takes_lone_samples(self) -> bool:
        """Whether each BatchNorm gets several values a channel from one sample, as it does from an image."""
        if self.backend.shards_state:  # Its first pass must be one that is measured.
            return False
        root, device = self.root, self._world.device
        norms = [module for module in root.modules() if isinstance(module, BATCH_NORMS) and module.training]
        positions: dict[nn.Module, int] = {}  # The fewest that each layer has seen.

        def note(norm: nn.Module, inputs: Any) -> None:
            found = math.prod(inputs[0].shape[2:]) if inputs else 1
            positions[norm] = min(found, positions.get(norm, found))

        try:
            with ExitStack() as hooks:
                for norm in norms:
                    hooks.enter_context(norm.register_forward_pre_hook(note))
                # In training mode, a layer would fail on what this pass looks for.
                with self._leaving_no_trace(), evaluating(root), MemoryMeter(device, _tensors_of(root), math.inf):
                    for batch in self.data.first_batches["train"].values():
                        root(to_device(copy.deepcopy(batch), device), device.type, 1, scored=False)
        except Exception:
            positions.clear()
        takes = all(positions.get(norm, 1) > 1 for norm in norms)
        return all(self._world.coordinator.gather("lone samples", takes))

    def treats_samples_apart(self) -> bool:
        """Whether a pass draws no random number, and the losses of four samples are those of two pairs."""
        case, device = self.cases[0], self._world.device
        reader = self.data.readers[case.split]
        if self._has_phases or self._rollouts or is_stream(reader.dataset):
            return False
        first_task = next(iter(self.data.first_batches[case.split]))
        span = range(len(reader.dataset)) if first_task is None else reader.dataset.indices_of(first_task)
        indices = [span[len(span) * number // 4] for number in range(4)]

        def draws() -> list[float]:
            return [torch.rand(1).item(), torch.rand(1, device=device).item(), np.random.rand(), random.random()]

        def total(own: list[int]) -> float:
            with self._leaving_no_trace(), torch.no_grad(), self._in_mode_of(case):
                batch = to_device(batch_of(reader, own), device)
                seed_all(0, device)
                untouched = draws()
                seed_all(0, device)
                scales = dict.fromkeys(self.root.loss_weights, 1.0) if case.trains else None
                _, sums = self.root(batch, device.type, len(own), scales, scored=self._scored)
                loss = sum(float(value) for key, value in sums.items() if not is_logged(key))
                return loss if draws() == untouched else math.nan

        try:
            whole, pairs = total(indices), total(indices[:2]) + total(indices[2:])
            is_apart = math.isclose(whole, pairs, rel_tol=1e-2 if self.root.dtype else 1e-5)
        except Exception as error:
            self._recover(error, "four samples")
            is_apart = False
        return all(self._world.coordinator.gather("samples apart", is_apart))

    def comparing_losses(self, limit: float) -> list[str]:
        """The losses that clearly change when a batch is cut. The shipped ones that span micro-batches do not."""
        found: list[str] = []
        # Lightning's steps have a check of their own.
        cannot_tell = self._has_phases or self._rollouts or self.data.integration.rule is not None
        tasks = () if cannot_tell else self.data.first_batches["train"]
        for task in tasks:
            try:
                found += self._comparing_losses(task, limit if self._world.device.type == "cpu" else math.inf)
            except Exception as error:
                self._recover(error, "four samples")
        return sorted({name for own in self._world.coordinator.gather("comparing losses", found) for name in own})

    def _comparing_losses(self, task: str | None, limit: float) -> list[str]:
        root, device, reader = self.root, self._world.device, self.data.readers["train"]
        names = [name for name, loss in root.losses_for(task).items() if not isinstance(loss, AcrossRanks)]
        if is_stream(reader.dataset):
            span = range(3)
        else:
            span = range(len(reader.dataset)) if task is None else reader.dataset.indices_of(task)
        # Dropout and BatchNorm would hide the answer, and are off in an evaluation.
        case = Case("train", 0, 0, trains=not (has_dropout(root) or has_batch_norm(root)))

        def losses(*batches: list[int]) -> Counter[str]:
            totals = Counter[str]()
            for own in batches:
                with self._leaving_no_trace(), torch.no_grad(), self._in_mode_of(case):
                    batch = to_device(batch_of(reader, own), device)
                    seed_all(0, device)
                    scales = dict.fromkeys(names, 1.0) if case.trains else None
                    # The meter undoes what a pass writes to a weight.
                    with memory.refusing_allocations(limit), MemoryMeter(device, _tensors_of(root), math.inf):
                        sums = root(batch, device.type, len(own), scales)[1]
                for key in (key for key in sums if not is_logged(key)):
                    totals.update({loss_name(key): float(sums[key])})
            return totals

        if not names:
            return []
        with self._leaving_no_trace():  # Each batch gets the longest of the three, so that all are padded alike.
            indices = [span[len(span) * number // 3] for number in range(3)]
            first, second, longest = sorted(indices, key=lambda index: bytes_in(batch_of(reader, [index])))
        whole, pairs = losses([longest, first, longest, second]), losses([longest, first], [longest, second])
        # A small term, such as one that balances experts, does not count.
        differing = [name for name in names if not math.isclose(whole[name], pairs[name], rel_tol=0.01, abs_tol=1e-6)]
        # Random draws make a difference too, but then so does the order of the samples.
        turned = losses([second, longest, first, longest]) if differing else whole
        return [name for name in differing if math.isclose(whole[name], turned[name], rel_tol=1e-5)]

    def _recover(self, error: Exception, what: str) -> None:
        """A trial may fail where training would not, as on copies of one sample."""
        log.info(f"A trial of {what} failed: {error!r:.300}", extra=FILE_ONLY)
        if self.backend.shards_state:
            if devices.is_out_of_memory(error) or isinstance(error, LockstepError):
                raise error
            # All ranks have the same batch. If only some have failed, the job stops here.
            self._world.coordinator.barrier(f"a trial pass failed with {type(error).__name__}")
        if not self.backend.abandon_pass():
            problem = f"a trial of {what} failed, and this backend cannot go on after that: {error!r:.300}"
            raise SettingError("training.micro_batch_size", f"{problem}\nA number or null needs no trial.") from error

    def _measure(self, meter: MemoryMeter, case: Case, size: int, limit: float) -> int:
        root, backend, device = self.root, self.backend, self._world.device
        batch, most = self._batch(case, size), limit if device.type == "cpu" else math.inf
        if self._rollouts:
            with memory.refusing_allocations(most), meter:
                batch = self._rollouts.largest(batch, size)
        batch = to_device(batch, device)
        backend.check_model(lambda: root(batch, device.type, size, scored=False))
        with memory.refusing_allocations(most), self._in_mode_of(case), meter:
            if not case.trains:
                root(batch, device.type, size, scored=self._scored)
            elif self._has_phases:
                outputs = tensors_in(root(batch, device.type, size, scored=False)[0])
                self._backward(sum(own.float().sum() for own in outputs if own.requires_grad))
            else:
                self._backward(root(batch, device.type, size, dict.fromkeys(root.loss_weights, 1.0))[0])
        if case.trains and backend.shards_state:
            backend.finish_backward()  # It forgets which parameters the pass has used.
        return meter.peak * (3 if case.trains and self._has_phases else 1)

    def _batch(self, case: Case, size: int) -> Batch:
        reader = self.data.readers[case.split]
        batch = batch_of(reader, [case.longest] * size)
        if case.trains and self._transforms:
            return self._transforms(batch, lambda: batch_of(reader, [case.longest]), (1,), 0)
        return batch

    def _backward(self, loss: Any) -> None:
        if self._is_wrapped:  # DDP would take backward() for an update's.
            torch.autograd.grad(loss, [own for own in self.root.parameters() if own.requires_grad], allow_unused=True)
        else:
            loss.backward()

    @contextmanager
    def _in_mode_of(self, case: Case) -> Iterator[None]:
        with ExitStack() as stack:
            if not case.trains:
                stack.enter_context(evaluating(self.root))
            yield

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        root, readers = self.root, self.data.readers.values()
        holders = [*root.modules(), *root.parameters(), root.rule, self.data.builder]
        holders += [part for reader in readers for part in reader.state.parts]
        holders += self._transforms.named.values() if self._transforms else ()
        with ExitStack() as undo:
            undo.enter_context(restoring_randomness())
            devices.keep_generator(self._world.device, undo)
            undo.enter_context(restoring_attributes(holders))
            undo.enter_context(scratch_buffers(root))
            if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and the import would take seconds.
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.callback(root.zero_grad)
            yield


def _tensors_of(root: nn.Module) -> list[torch.Tensor]:
    """Return the parameters, and the tensors in plain attributes, which may be too large to copy before each pass."""
    attributes = (value for module in root.modules() for value in vars(module).values())
    return [*root.parameters(), *(value for value in attributes if isinstance(value, torch.Tensor))]
