"""What keeps sharded training exact when micro-batches take different paths through a model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from framework.distributed.control.coordinator import Coordinator
from framework.errors import ConfigError


class CallOrder:
    """Stops ranks from gathering different modules against each other, which could mix up weights without a word.

    While a pass calls the sharded modules in the order of the pass before, nothing is sent. A rank that leaves
    that order goes to a barrier first: either all ranks do and agree on the new order, or the job stops there.
    """

    def __init__(self, coordinator: Coordinator, remedy: str) -> None:
        self._coordinator, self._remedy = coordinator, remedy
        self._orders: dict[str, list[str]] = {}  # By phase.
        self._order: list[str] = []
        self._position: int | None = None  # None outside a forward pass, as when activations are recomputed.

    def watch(self, root: nn.Module, units: dict[nn.Module, str]) -> None:
        root.register_forward_pre_hook(self._begin)
        root.register_forward_hook(self._end)
        for module, name in units.items():
            module.register_forward_pre_hook(lambda *_, name=name: self._reach(f"sharded module {name}"), prepend=True)

    def begin_phase(self, phase: str) -> None:
        self._order = self._orders.setdefault(phase, [])

    def _begin(self, *_: Any) -> None:
        self._position = 0

    def _end(self, *_: Any) -> None:
        self._reach("the end of the forward pass")
        self._position = None

    def _reach(self, place: str) -> None:
        if self._position is None:
            return
        expected = self._order[self._position : self._position + 1]
        if expected != [place]:
            instead = f" in place of {expected[0]}; {self._remedy}" if expected else ""
            self._coordinator.barrier(f"reached {place}{instead}")
            self._order[self._position :] = [place]
        self._position += 1


class UsedParameters:
    """FSDP gives a parameter that no rank used a zero gradient, on which momentum and weight decay would still act."""

    def __init__(self, root: nn.Module, units: dict[nn.Module, str]) -> None:
        self._sharded = {
            name: parameter for name, parameter in root.named_parameters() if hasattr(parameter, "placements")
        }
        self._used: set[str] = set()
        self._watched: set[str] = set()
        prefixes = {module: name for name, module in root.named_modules()}
        for module in (root, *units):
            module.register_forward_pre_hook(lambda unit, _: self._watch(unit, prefixes[unit]))

    def _watch(self, unit: nn.Module, prefix: str) -> None:
        """The gathered parameters, which get the gradients, can be reached only while their unit runs."""
        if len(self._watched) == len(self._sharded):
            return
        for name, parameter in unit.named_parameters(prefix):
            is_gathered = parameter is not self._sharded.get(name, parameter)
            if is_gathered and parameter.requires_grad and name not in self._watched:
                parameter.register_post_accumulate_grad_hook(lambda _, name=name: self._used.add(name))
                self._watched.add(name)

    def forget(self) -> None:
        self._used.clear()

    def drop_unused_gradients(self, on_any_rank: Callable[[list[bool]], list[bool]]) -> None:
        used_here = [name in self._used or not parameter.requires_grad for name, parameter in self._sharded.items()]
        self._used.clear()
        for parameter, is_used in zip(self._sharded.values(), on_any_rank(used_here), strict=True):
            if not is_used:
                parameter.grad = None


def parameters_behind(loss: Tensor) -> set[Tensor]:
    """Return the parameters to which a backward pass from `loss` will give a gradient."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    if any(node.name() == "CheckpointFunctionBackward" for node in seen):
        raise ConfigError("model: its activation checkpoints hide their parameters. Give them use_reentrant=False.")
    return {leaf for node in seen if isinstance(leaf := getattr(node, "variable", None), nn.Parameter)}
