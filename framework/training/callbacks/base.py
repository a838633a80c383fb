"""How callbacks are called."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from framework.contracts import Callback, RunState, implements, methods_of
from framework.errors import suggest
from framework.utils.console import log

HOOKS = methods_of(Callback)


class Callbacks:
    def __init__(self, callbacks: Mapping[str, Any], state: RunState) -> None:
        self._callbacks, self.state = callbacks, state
        self._hooks = {
            hook: [getattr(item, hook) for item in callbacks.values() if implements(item, hook)] for hook in HOOKS
        }
        for name, callback in callbacks.items():
            for stray in (item for item in vars(type(callback)) if item.startswith("on_") and item not in HOOKS):
                log.warning(f"callbacks.{name}: {stray} is no hook, so it is never called. {suggest(stray, HOOKS)}")
        self._may_stop = any(getattr(callback, "may_stop", True) for callback in callbacks.values())

    def close(self) -> None:
        """One callback's failure leaves no other open."""
        with ExitStack() as closing:
            for callback in self._callbacks.values():
                if hasattr(callback, "close"):
                    closing.callback(callback.close)

    def has(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    def call(self, hook: str, *arguments: Any) -> None:
        for method in self._hooks[hook]:
            method(self.state, *arguments)

    def before_step(self, optimizer: str) -> None:
        self.state.stepping = optimizer
        self.call("before_step")

    def want_stop(self) -> bool:
        """Ranks vote, so that the stop falls on the same update at any world size. It costs no wait for the device."""
        if not self._may_stop:
            return False
        return any(self.state._coordinator.gather("callbacks' vote to stop", self.state._stop_requested))

    def state_dict(self) -> dict[str, Any]:
        return {name: item.state_dict() for name, item in self._callbacks.items() if hasattr(item, "state_dict")}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name in saved.keys() & self._callbacks.keys():
            self._callbacks[name].load_state_dict(saved[name])

    def evaluation_weights(self) -> dict[str, Tensor]:
        """What stands in for the model's own tensors in evaluation and export, such as their average."""
        providers = [item for item in self._callbacks.values() if hasattr(item, "evaluation_weights")]
        return {name: tensor for item in providers for name, tensor in item.evaluation_weights().items()}

    @contextmanager
    def evaluation_weights_in_place(self) -> Iterator[None]:
        replacements = self.evaluation_weights()
        own = self.state.model.state_dict() if replacements else {}
        originals = {name: own[name].clone() for name in replacements}
        for name, tensor in replacements.items():
            own[name].copy_(tensor)
        try:
            yield
        finally:
            for name, tensor in originals.items():
                own[name].copy_(tensor)
