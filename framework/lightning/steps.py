"""Calling a module's steps and hooks. To the engine, this is an update rule."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.contracts import Batch, Output
from framework.distributed.backends.base import Backend
from framework.errors import SettingError
from framework.lightning.classes import STEPS, defines, reads_argument
from framework.lightning.journal import Journal, Key, Record, detached
from framework.lightning.loaders import as_collated
from framework.lightning.logged import Entry, Totals, as_number, reduction_of
from framework.lightning.merging import LOSS, Merger, UnlikeParts
from framework.lightning.state import Change, ModuleState, Path, from_bytes, is_metric, to_bytes
from framework.lightning.target_counts import TargetCounts
from framework.lightning.trainer import Trainer
from framework.lightning.writes import undoing_writes

PART = "lightning.part"  # The entry of a micro-batch that belongs to an update. Any other pass leaves no trace.
OUTPUT: Key = ("output",)
BATCH: Key = ("batch",)
WHOLE_BATCHES = "To give each step a whole batch, as Lightning does, set training.micro_batch_size to the batch size."
_PER_STEP = (
    *("training_step", "on_train_batch_start", "on_train_batch_end", "on_before_zero_grad"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step"),
)


@dataclass(frozen=True)
class Part:
    number: int
    samples: int
    batch_size: int
    divisors: Sequence[float] = ()  # See `TargetCounts`.


class Steps:
    def __init__(self, module: Any, trainer: Trainer) -> None:
        self.trainer, self.state = trainer, ModuleState(module)
        self._journal = Journal(self.state)
        self.merger: Merger | None = None  # Once a batch has been cut.
        self.records: dict[int, Record] = {}  # This rank's of the update in hand, by the part's number.
        self.totals = {loop: Totals() for loop in STEPS}
        self.step_values: dict[str, Tensor] = {}  # What the update in hand has logged for its own line.
        self.batch_idx, self.samples = 0, 1
        self.held: bytes | None = None  # During an evaluation: the state from before it, where a resume starts.
        self._hook = ""
        self.starts_batch_in_step = self._reads("on_train_batch_start", 0)
        self._ends_with_batch = self._reads("on_train_batch_end", 1)
        self._indexed = {step for step in STEPS.values() if _takes_index(getattr(module, step))}
        trainer.on_log = self._log

    @property
    def module(self) -> Any:
        return self.trainer.lightning_module

    def forward(self, model: Any, batch: Batch, phase: str) -> Output:
        part = batch.get(PART)
        counting = TargetCounts(part.samples, part.divisors) if part and part.divisors else nullcontext()
        is_cut = part and part.samples < part.batch_size
        with nullcontext() if part else undoing_writes(self.module):
            loss, record = self.train_on(batch, part.samples if part else 1, counting, is_cut)
        if part:
            record.operations = _count_operations(loss) if is_cut else 0
            self.records[part.number] = record
        if loss is None:  # No parameter gets a gradient, so the optimizer leaves them all alone.
            return {"loss": torch.zeros((), device=self.module.device, requires_grad=True)}
        if part and self.merger and self.merger.ways.get(LOSS) == "sum":
            loss = loss * (part.batch_size / part.samples)  # The engine weights it like a mean.
        return {"loss": loss}

    def evaluate(self, model: Any, batch: Batch) -> Output:
        """`evaluation` scores the module. The engine's own passes have something to do only for lazy layers."""
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            self.train_on(batch, 1)
        return {}

    def train_on(
        self, batch: Batch, samples: int, counting: AbstractContextManager[Any] | None = None, is_part: Any = False
    ) -> tuple[Tensor | None, Record]:
        """Run `training_step`, and leave the module as it was."""
        with self._journal.recording(samples, self._adds if is_part else None) as record:
            given = self.placed(batch)
            if self.starts_batch_in_step:
                self.start_batch(given)
            with counting or nullcontext():
                output = self.step("train", given)
            output = {} if output is None else {"loss": output} if isinstance(output, Tensor) else output
            if not hasattr(output, "keys") or (output and not isinstance(output.get("loss"), Tensor)):
                raise SettingError("model", "training_step() must return the loss, a dict with 'loss', or None.")
            if (loss := output.get("loss")) is not None:
                self.call("on_before_backward", loss)
            record.events[LOSS] = detached(loss)
            if defines(self.module, "on_train_batch_end"):
                record.events[OUTPUT] = detached(dict(output))
            if self._ends_with_batch:
                record.events[BATCH] = given
        return loss, record

    def recorded(self, samples: int, run: Callable[[], Any]) -> Record:
        with self._journal.recording(samples) as record:
            record.events[OUTPUT] = run()
        return record

    def start_batch(self, batch: Any) -> None:
        if self.call("on_train_batch_start", batch, self.batch_idx) == -1:
            problem = (
                "returned -1, and every epoch here has all its batches. Set self.trainer.should_stop, to end the run."
            )
            raise SettingError("model", f"on_train_batch_start() {problem}")

    def placed(self, batch: Batch) -> Any:
        """The batch as its loader made it, on the device, after the transfer hooks. A data module's come first."""
        given = as_collated({name: value for name, value in batch.items() if name != PART})
        hooks: dict[str, tuple[Any, ...]] = {
            "on_before_batch_transfer": (0,),
            "transfer_batch_to_device": (self.module.device, 0),
            "on_after_batch_transfer": (0,),
        }
        for hook, arguments in hooks.items():
            owner = self.trainer.datamodule if defines(self.trainer.datamodule, hook) else self.module
            given = getattr(owner, hook)(given, *arguments)
        return given

    def step(self, loop: str, batch: Any) -> Any:
        return self.call(STEPS[loop], *((batch, self.batch_idx) if STEPS[loop] in self._indexed else (batch,)))

    def call(self, hook: str, *arguments: Any) -> Any:
        outer, self._hook = self._hook, hook
        try:
            return getattr(self.module, hook)(*arguments)
        finally:
            self._hook = outer

    def commit(self, records: Sequence[Record]) -> dict[Key, Any]:
        """Do what a step on one batch has done, from the records of its parts. Return the step's own events."""
        self.samples = sum(record.samples for record in records)
        results: dict[Key, Any] = {}
        for key in {key: None for record in records for key in record.events}:
            for value in self._joined(key, [record for record in records if key in record.events]):
                if key[0] == "metric":
                    results[key] = getattr(self.state.metrics[key[1]], key[2])(*value[0], **value[1])
                elif key[0] == "state":
                    self.state.apply(Change(key[1], key[2], value))
                elif key[0] == "log":
                    (_, entry, _, source), (number, batch_size) = key, value
                    if source:
                        result = results[source[0]]
                        number = as_number(result if source[1] is None else result[source[1]], entry.name)
                    self._add(entry, number, batch_size)
                else:
                    results[key] = value
        return results

    def take_totals(self) -> dict[str, Tensor]:
        """The values of the running loop's epoch, which `trainer.callback_metrics` then has too."""
        values = self.totals[self.trainer.loop].take(self.state.metrics)
        for entry, value in values.items():
            self.trainer.callback_metrics |= {entry.name: value, entry.name_for("epoch"): value}
        return {entry.name_for("epoch"): value for entry, value in values.items()}

    def end_epoch(self, hook: str) -> dict[str, float]:
        """Call the hook, return all that the epoch has logged, and reset the metrics that were logged."""
        self.samples, values = 1, self.take_totals()
        self.call(hook)
        values |= self.take_totals()
        for name in self.totals[self.trainer.loop].logged_metrics:
            self.state.metrics[name].reset()
        self.totals[self.trainer.loop] = Totals()
        return {name: float(value) for name, value in values.items()}

    def saved(self) -> bytes:
        if self.held is not None:
            return self.held
        return to_bytes(
            {
                "attributes": self.state.state_dict(),
                "frozen": {name: not own.requires_grad for name, own in self.module.named_parameters()},
                "modes": {name: own.training for name, own in self.module.named_modules()},
                "totals": ([(tuple(entry), *own) for entry, own in self.totals["train"].numbers.items()]),
                "logged_metrics": self.totals["train"].logged_metrics,
                "callback_metrics": self.trainer.callback_metrics,
                "merger": self.merger and vars(self.merger),
                "position": (self.trainer.current_epoch, self.trainer.global_step, self.batch_idx),
                "data": self.trainer.datamodule.state_dict() if self.trainer.datamodule is not None else {},
            }
        )

    def restore(self, content: bytes) -> None:
        saved = from_bytes(content, self.module.device)
        self.state.load_state_dict(saved["attributes"])
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(not saved["frozen"].get(name, not parameter.requires_grad))
        for name, own in self.module.named_modules():
            own.training = saved["modes"].get(name, own.training)
        numbers = {Entry(*entry): (total, weight) for entry, total, weight in saved["totals"]}
        self.totals["train"] = Totals(numbers, saved["logged_metrics"])
        self.trainer.callback_metrics |= saved["callback_metrics"]
        self.merger = saved["merger"] and Merger(**saved["merger"])
        self.trainer.current_epoch, self.trainer.global_step, self.batch_idx = saved["position"]
        if saved["data"]:
            self.trainer.datamodule.load_state_dict(saved["data"])

    def _reads(self, hook: str, position: int) -> bool:
        return defines(self.module, hook) and reads_argument(getattr(self.module, hook), position)

    def _adds(self, path: Path) -> bool:
        """An attribute that the trial has seen replaced, such as the last batch's outputs, is no running sum."""
        return self.merger is None or ("state", "set", path) not in self.merger.ways

    def _joined(self, key: Key, records: Sequence[Record]) -> list[Any]:
        """One value for the whole batch or, for a metric or a list that cannot have that, one for each part."""
        parts = [record.events[key] for record in records]
        if len(parts) == 1 or self.merger is None:
            return parts
        try:
            return [self.merger.merge(key, parts, [record.samples for record in records])]
        except UnlikeParts:
            if key[0] == "metric" or key[:2] == ("state", "extend"):
                return parts
            problem = f"gives values for {described(key)} that cannot be joined over the parts of a batch."
            raise SettingError("model", f"training_step() {problem}\n{WHOLE_BATCHES}") from None

    def _log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *,
        batch_size: int | None = None,
        **about_ranks: Any,
    ) -> None:
        if self.trainer.loop == "predict" or not (self.trainer.loop or self._journal.record):
            problem = "is called outside training, validation and testing, where Lightning refuses it too."
            raise SettingError("model", f"self.log({name!r}) {problem}")
        metric = None
        if is_metric(value):
            metric = next((key for key, own in self.state.metrics.items() if own is value), None)
            if metric is None:
                raise SettingError("model", f"the metric logged as {name!r} must be an attribute of the module.")
        is_per_step = self._hook in _PER_STEP
        on_step, on_epoch = (
            is_per_step if on_step is None else on_step,
            not is_per_step if on_epoch is None else on_epoch,
        )
        entry = Entry(name, on_step, on_epoch, reduction_of(reduce_fx, name), metric)
        number = None if metric is not None else as_number(value, name)
        if self._journal.record:
            self._journal.note_logged(entry, value, number, batch_size)
        else:
            self._add(entry, number, batch_size)

    def _add(self, entry: Entry, number: Tensor | None, batch_size: int | None) -> None:
        totals = self.totals[self.trainer.loop]
        if entry.metric is not None:
            totals.logged_metrics.add(entry.metric)
        if entry.on_epoch or not self.trainer.training:  # An evaluation has no line for each step.
            totals.add(entry, number, self.samples if batch_size is None else batch_size)
        if entry.on_step and self.trainer.training:
            latest = number if entry.metric is None else vars(self.state.metrics[entry.metric])["_forward_cache"]
            if latest is not None:
                latest = self.step_values[entry.name_for("step")] = as_number(latest, entry.name)
                self.trainer.callback_metrics |= {entry.name: latest, entry.name_for("step"): latest}


def of_all_ranks(backend: Backend, own: dict[int, Any]) -> list[Any]:
    """Every rank's values, in the order of their numbers. A filler repeats another rank's, and so counts once."""
    if backend.world.size > 1:
        everyone, own = backend.share(backend.gather(to_bytes(own)), 0), {}
        for content in reversed(everyone):
            own |= from_bytes(content, backend.world.device)
    return [own[number] for number in sorted(own)]


def described(path: Key) -> str:
    if path[0] == "written":
        return f"self.{path[1]}"
    if path[0] == "log":
        return repr(path[1].name)
    if path[0] in ("metric", "state"):
        return f"self.{path[1] if path[0] == 'metric' else path[2][1]}"
    return f"the {path[0]}"


def _count_operations(loss: Tensor | None) -> int:
    seen, pending = set(), [None if loss is None else loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [before for before, _ in node.next_functions]
    return len(seen)


def _takes_index(step: Any) -> bool:
    parameters = inspect.signature(step).parameters.values()
    return len(parameters) > 1 or any(own.kind is own.VAR_POSITIONAL for own in parameters)
