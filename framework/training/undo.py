"""What an update's passes change before any optimizer steps, and putting it back."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from framework.contracts import implements
from framework.step.train_module import TrainModule

_PROBED = 8  # Values of each parameter.


class Undo:
    """It copies buffers, such as BatchNorm's, and state that is no tensor. Parameters are never copied."""

    def __init__(self, train_module: TrainModule) -> None:
        self._root, rule = train_module, train_module.rule
        self._with_extra = [module for module in train_module.modules() if implements(module, "get_extra_state")]
        self._rule = rule if implements(rule, "state_dict") and not isinstance(rule, nn.Module) else None
        # A rule may write to the weights between two passes, as sharpness-aware minimisation does.
        self._probed = list(train_module.parameters()) if implements(rule, "update") else []
        self._places: list[tuple[nn.Module, str]] = []
        self._copies: list[Any] = []
        self._other: tuple[list[Any], Any, list[Tensor]] = ([], None, [])
        self._updates = 0

    def keep(self) -> None:
        """Copy what the coming update's passes may change."""
        if self._updates < 2:  # The first may fill a buffer that was None.
            self._updates, self._places = self._updates + 1, self._saved_buffers()
        if self._places:
            self._copy([getattr(module, name) for module, name in self._places])
        if self._with_extra or self._rule or self._probed:
            extra = [module.get_extra_state() for module in self._with_extra]
            self._other = (*copy.deepcopy((extra, self._rule and self._rule.state_dict())), self._probe())

    def restore(self) -> bool:
        """Return whether the state is again what it was."""
        extra, of_rule, probe = self._other
        if self._saved_buffers() != self._places or not all(map(torch.equal, probe, self._probe())):
            return False
        for (module, name), kept in zip(self._places, self._copies, strict=True):
            setattr(module, name, kept)
        for module, state in zip(self._with_extra, extra, strict=True):
            module.set_extra_state(state)
        if self._rule:
            self._rule.load_state_dict(of_rule)
        return True

    def _copy(self, buffers: list[Any]) -> None:
        if len(buffers) == len(self._copies) and all(map(_fits, buffers, self._copies)):
            with torch.no_grad():
                torch._foreach_copy_(self._copies, buffers)
        else:
            self._copies = [buffer if buffer is None else buffer.detach().clone() for buffer in buffers]

    def _saved_buffers(self) -> list[tuple[nn.Module, str]]:
        saved = {id(value) for value in self._root.state_dict(keep_vars=True).values()}
        owned = ((module, *item) for module in self._root.modules() for item in module.named_buffers(recurse=False))
        return [(module, name) for module, name, buffer in owned if id(buffer) in saved]

    def _probe(self) -> list[Tensor]:
        """Copy a few values of each parameter, in the order of memory, so that nothing else is copied."""
        return [
            own.detach().as_strided((count,), (own.numel() // count,)).clone()
            for own in self._probed
            if own.layout == torch.strided and (count := min(_PROBED, own.numel()))
        ]


def _fits(buffer: Tensor | None, kept: Tensor | None) -> bool:
    return buffer is not None and kept is not None and buffer.shape == kept.shape and buffer.dtype == kept.dtype
