"""Noticing what a callback or a rule does to a model between updates. A replay runs no Python, and would miss it."""

from collections.abc import Hashable

from torch import nn

from framework.step.cuda_graphs.checks import ReplayMismatch

_PLAIN = frozenset((bool, int, float, str))
_MOST_CHANGES_IN_A_ROW = 10


class ModuleState:
    def __init__(self, root: nn.Module) -> None:
        self._modules, self.parameters = list(root.modules()), list(root.parameters())
        self._hooks = self._count_hooks()
        self._values: list[object] = []
        self._buffers: list[object] = []
        self._changes_in_a_row = 0

    def trained(self) -> Hashable:
        """Return which parameters get gradients. An update rule's phases differ in that, and each has its graphs."""
        return tuple([parameter.requires_grad for parameter in self.parameters])

    def has_changed(self) -> bool:
        """Return whether a mode, a number, a layer or a tensor's memory has changed since the last call."""
        before, self._hooks = self._hooks, self._count_hooks()
        if self._hooks > before:
            raise ReplayMismatch("a hook has been added to the model, and a replay would not call it")
        values: list[object] = [
            value for module in self._modules for value in vars(module).values() if type(value) in _PLAIN
        ]
        values += [child for module in self._modules for child in module._modules.values()]  # noqa: SLF001 - children() is slower.
        values += [parameter.data_ptr() for parameter in self.parameters]
        self._buffers = [buffer for module in self._modules for buffer in module._buffers.values()]  # noqa: SLF001 - buffers() is slower.
        values += map(id, self._buffers)  # They are held, so that a new buffer cannot get the id of an old one.
        has_changed, self._values = values != self._values, values
        self._changes_in_a_row = self._changes_in_a_row + 1 if has_changed else 0
        if self._changes_in_a_row > _MOST_CHANGES_IN_A_ROW:
            raise ReplayMismatch("an attribute or a buffer of the model is replaced in every update")
        return has_changed

    def _count_hooks(self) -> int:
        """Torch has no public way to list them."""
        of_modules = sum(
            len(own._forward_pre_hooks) + len(own._forward_hooks) + len(own._backward_hooks)  # noqa: SLF001 - See above.
            for own in self._modules
        )
        return of_modules + sum(len(parameter._backward_hooks or ()) for parameter in self.parameters)  # noqa: SLF001 - See above.
