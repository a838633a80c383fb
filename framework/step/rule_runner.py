"""An update that a rule decides. The rule says what to run, and each call is made as the default update makes it."""

import socket
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from framework.contracts import Batch, implements
from framework.data.loading.batches import LocalBatch
from framework.errors import Failure, RunFailed, SettingError, abridge, suggest
from framework.step.loss_log import MicroBatchLoss
from framework.step.runner import BeforeStep, StepRunner
from framework.utils.console import log
from framework.utils.seeding import key, seed_all


class RuleRunner(StepRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._first_update: int | None = None
        self.unused = {f"losses.{name}" for name in self.train_module.losses}
        self.unused |= {item.key for item in self.optimizers.named.values()}
        self.has_warned = False
        self._modules = set(self.train_module.modules())

    def run(self, update: int, local_batch: LocalBatch, before_step: BeforeStep) -> list[MicroBatchLoss]:
        self._first_update = self._first_update or update
        step = RuleStep(self, update, local_batch, self.batches_of(update, local_batch), before_step)
        self.seed_rule(update, 0)
        self.train_module.rule.update(step)
        self.agree_on("returned")
        self._refuse_late_modules(self.train_module.rule)
        self.optimizers.update_scale()
        return step.measured

    def finish(self) -> None:
        if self.unused and self._first_update == 1:
            log.warning(f"update_rule never gave {abridge(sorted(self.unused))} to step.backward() and step.apply().")

    def _refuse_late_modules(self, rule: Any) -> None:
        """A resumed run would build the rule without them, and so lose their state."""
        if not isinstance(rule, nn.Module) and implements(rule, "state_dict"):
            return
        for name, value in (getattr(rule, "__dict__", {}) | getattr(rule, "_modules", {})).items():
            if isinstance(value, nn.Module) and value not in self._modules and value.state_dict():
                remedy = "Build it in the constructor of a rule that is a torch.nn.Module, and copy weights into it."
                raise SettingError("update_rule", f"made '{name}' in an update, so a resume would lose it. {remedy}")

    def seed_rule(self, update: int, calls: int) -> None:
        """What `update` draws is the same on every rank, whatever the passes drew."""
        seed_all(key(self._settings.seed, "rule", update, calls), self._device)

    def agree_on(self, call: str) -> None:
        """Check that all ranks make the same call. Ranks that differ would wait for ever, or sum unlike gradients."""
        coordinator = self.backend.world.coordinator
        if coordinator.world_size == 1:
            return
        calls = coordinator.gather("the update rule's next call", call)
        ((usual, _),) = Counter(calls).most_common(1)
        if odd := [rank for rank, theirs in enumerate(calls) if theirs != usual]:
            rank = odd[0]
            host = coordinator.gather("the odd rank's host", socket.gethostname() if rank == coordinator.rank else None)
            message = (
                f"its update rule {calls[rank]}, where that of rank {calls.index(usual)} {usual}.\nA rule must make "
                "the same calls on every rank. Decide them by step.number and saved state, never by a batch or a rank."
            )
            raise RunFailed(Failure("error", rank, host[rank], coordinator.update, message))

    def _pass(self, *arguments: Any) -> Any:
        try:
            return super()._pass(*arguments)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            message = f"in the phase '{self._phase}', the losses depend on no parameter of the named optimizers."
            raise SettingError("update_rule", f"{message} Check their modules, and any detach().") from error


class RuleStep:
    """The `Step` of one update."""

    def __init__(
        self, runner: RuleRunner, number: int, local_batch: LocalBatch, batches: list[Batch], before_step: BeforeStep
    ) -> None:
        self.number, self.model, self.losses = number, runner.train_module.model, list(runner.train_module.losses)
        self.optimizers = {name: item.optimizer for name, item in runner.optimizers.named.items()}
        self.measured: list[MicroBatchLoss] = []
        self._runner, self._local_batch, self._batches, self._before_step = runner, local_batch, batches, before_step
        self._backward_calls = self._apply_calls = 0
        self._with_gradients: list[str] = []  # The optimizers of the last `backward` that have not stepped.
        self._is_unapplied = False

    def backward(
        self, phase: str = "default", losses: Collection[str] | None = None, optimizers: Collection[str] | None = None
    ) -> None:
        runner = self._runner
        losses, optimizers = _chosen(losses, self.losses, "loss"), _chosen(optimizers, self.optimizers, "optimizer")
        runner.agree_on(f"called backward({phase!r}, losses={losses}, optimizers={optimizers})")
        if self._is_unapplied and not runner.has_warned:
            runner.has_warned = True
            log.warning(
                f"update_rule: backward({phase!r}) discards gradients that no optimizer has applied. That is right if "
                "the rule has read them itself. To add up losses, name them all in one call."
            )
        runner.optimizers.prepare_to_step(optimizers)
        runner.backend.begin_phase(phase)
        with _frozen(runner.optimizers.parameters_outside(optimizers)):
            self.measured += runner.backward(
                self.number, self._local_batch, self._batches, losses, phase, self._backward_calls
            )
        runner.unused -= {f"losses.{name}" for name in losses}
        self._backward_calls, self._with_gradients, self._is_unapplied = self._backward_calls + 1, optimizers, True
        runner.seed_rule(self.number, self._backward_calls + self._apply_calls)

    def apply(self, optimizer: str = "default") -> None:
        runner = self._runner
        _chosen([optimizer], self.optimizers, "optimizer")
        runner.agree_on(f"called apply({optimizer!r})")
        if optimizer not in self._with_gradients:
            raise SettingError(
                "update_rule",
                f"apply({optimizer!r}) has no gradients to apply. Each backward() replaces all gradients, and serves "
                "one apply() for each optimizer that it names.",
            )
        runner.apply(self.number, optimizer, self._before_step, self._apply_calls)
        runner.unused.discard(runner.optimizers.named[optimizer].key)
        self._with_gradients.remove(optimizer)
        self._apply_calls, self._is_unapplied = self._apply_calls + 1, False
        runner.seed_rule(self.number, self._backward_calls + self._apply_calls)


def _chosen(names: Collection[str] | None, known: Collection[str], what: str) -> list[str]:
    """Return the chosen names in the config's order, which orders the sums."""
    wanted = known if names is None else [names] if isinstance(names, str) else names
    for name in wanted:
        if name not in known:
            raise SettingError("update_rule", f"there is no {what} {name!r:.80}. {suggest(str(name), known)}")
    if not wanted:
        raise SettingError("update_rule", f"backward() names no {what}. Name one, or pass None for all.")
    return [name for name in known if name in wanted]


@contextmanager
def _frozen(parameters: list[Tensor]) -> Iterator[None]:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
