"""How callbacks are called."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from types import CodeType
from typing import Any

from torch import Tensor

from framework.contracts import Callback, RunState, declares, implements, methods_of
from framework.errors import SettingError, suggest
from framework.optim import modes
from framework.training.callbacks.logged import CallbackLog
from framework.utils.process_state import modes_of, set_modes

HOOKS = methods_of(Callback)
_LIKE_A_HOOK = re.compile(
    r"(on|before|after)_?\w*(epoch|batch|step|update|train|fit|eval|valid|test|start|begin|end)\w*"
)


def uncalled_methods(kind: type) -> list[str]:
    """Name the methods that are no hook and that no other method names. A library's base class is left out."""
    owners = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == kind.__module__.partition(".")[0]]
    methods = [(name, value) for base in owners for name, value in vars(base).items() if inspect.isfunction(value)]
    named = {name for _, method in methods for name in _names_in(inspect.unwrap(method).__code__)}
    return [name for name, _ in methods if name not in (*HOOKS, *named) and not name.startswith("_")]


def misspelt_hooks(kind: type) -> list[str]:
    names = uncalled_methods(kind)
    return [name for name in names if _LIKE_A_HOOK.fullmatch(name) or get_close_matches(name, HOOKS, cutoff=0.85)]


def _names_in(code: CodeType) -> set[Any]:
    inner = (_names_in(item) if isinstance(item, CodeType) else {item} for item in code.co_consts)
    return set(code.co_names).union(*inner)


class Callbacks:
    def __init__(self, callbacks: Mapping[str, Any], state: RunState) -> None:
        self._callbacks, self.state = callbacks, state
        self.logged: CallbackLog = state.logged
        self._hooks = {
            hook: [getattr(item, hook) for item in callbacks.values() if implements(item, hook)] for hook in HOOKS
        }
        for name, callback in callbacks.items():
            if stray := [item for item in uncalled_methods(type(callback)) if item.startswith("on_")]:
                problem = f"has {stray[0]}(), which is no hook and would never be called. {suggest(stray[0], HOOKS)}"
                raise SettingError(f"callbacks.{name}", problem)
        self._may_stop = any(getattr(callback, "may_stop", True) for callback in callbacks.values())

    def close(self) -> None:
        """Close every callback, even if one of them fails."""
        with ExitStack() as closing:
            for callback in self._callbacks.values():
                if hasattr(callback, "close"):
                    closing.callback(callback.close)

    def has(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    def call(self, hook: str, *arguments: Any) -> None:
        for method in self._hooks[hook]:
            try:
                method(self.state, *arguments)
            except ValueError as error:
                if "more than one parameter group" not in str(error):
                    raise
                remedy = "To unfreeze one, requires_grad_(True) is enough; parameter_groups.lr gives it a rate."
                raise SettingError("callbacks", f"the optimizer holds frozen parameters too. {remedy}") from error

    def before_step(self, optimizer: str) -> None:
        self.state.stepping = optimizer
        self.call("before_step")

    def after_evaluation(self, split: str, values: Mapping[str, Any]) -> None:
        """The hooks see the model in the mode in which it was scored."""
        if not self.has("after_evaluation"):
            return
        modes = modes_of(self.state.model)
        self.state.model.eval()
        try:
            self.call("after_evaluation", split, values)
        finally:
            set_modes(modes)

    def after_validation(self, values: Mapping[str, Any]) -> None:
        """Call `after_evaluation` in the middle of training, with the weights that were scored in place again."""
        if not self.has("after_evaluation"):
            return
        with self.evaluation_weights_in_place() as replaced:
            parameters = {name: item for name, item in self.state.model.named_parameters() if name in replaced}
            versions = {name: item._version for name, item in parameters.items()}  # noqa: SLF001 - It counts in-place writes.
            self.after_evaluation("val", values)
            if written := [name for name, item in parameters.items() if item._version != versions[name]]:  # noqa: SLF001 - It counts in-place writes.
                problem = f"after_evaluation wrote to {written[0]} while the averaged weights were in its place"
                raise SettingError("callbacks", f"{problem}, so the change would be lost. Make it in on_epoch_start.")

    @property
    def own_vote(self) -> bool:
        return self._may_stop and self.state.stop_requested

    @property
    def keep_own_state(self) -> bool:
        """Whether a callback has a state that it may keep on rank 0 alone."""
        stateful = (item for item in self._callbacks.values() if hasattr(item, "state_dict"))
        return not all(declares(item, "same_state_on_all_ranks", method="state_dict") for item in stateful)

    def vote(self) -> tuple[bool, bool]:
        """Whether any rank wants to stop, and whether any has logged something that cannot wait for the next line.

        So a stop falls on the same update at any world size. It costs no wait for the device.
        """
        if not self._may_stop and not self.logged.is_in_use:
            return False, False
        votes = self.state.coordinator.gather("callbacks' vote to stop", [self.own_vote, self.logged.is_urgent])
        return any(stop for stop, _ in votes), any(is_urgent for _, is_urgent in votes)

    def state_dict(self) -> dict[str, Any]:
        return {name: item.state_dict() for name, item in self._callbacks.items() if hasattr(item, "state_dict")}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name in saved.keys() & self._callbacks.keys():
            self._callbacks[name].load_state_dict(saved[name])

    def evaluation_weights(self) -> dict[str, Tensor]:
        """What stands in for the model's own tensors in evaluation and export, such as their average."""
        providers = [item for item in self._callbacks.values() if hasattr(item, "evaluation_weights")]
        own = {name: tensor for item in providers for name, tensor in item.evaluation_weights().items()}
        return modes.evaluation_weights(self.state.model, self.state.optimizers.values()) | own

    @contextmanager
    def evaluation_weights_in_place(self) -> Iterator[Collection[str]]:
        """Gives the names of the tensors that are replaced."""
        replacements = self.evaluation_weights()
        own = self.state.model.state_dict() if replacements else {}
        originals = {name: own[name].clone() for name in replacements}
        for name, tensor in replacements.items():
            own[name].copy_(tensor)
        try:
            yield replacements.keys()
        finally:
            for name, tensor in originals.items():
                own[name].copy_(tensor)
