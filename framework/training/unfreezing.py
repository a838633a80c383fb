"""`parameter_groups.frozen_until`. The epoch alone says what is frozen, so a resume needs no state of it."""

from collections.abc import Mapping

from torch import nn

from framework.errors import SettingError, suggest
from framework.optim.groups import is_below, longest_match, names_in
from framework.utils.console import log
from framework.utils.process_state import set_modes


class Unfreezing:
    """A frozen part learns nothing, drops nothing out, and keeps its BatchNorm statistics."""

    def __init__(self, model: nn.Module, until: Mapping[str, int]) -> None:
        self._until = until
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for part in until:
            key, known = f"parameter_groups.frozen_until.{part}", names_in(model)
            if part not in known:
                raise SettingError(key, f"the model has no such submodule. {suggest(part, known)}")
            if not any(is_below(name, part) for name in trained):
                raise SettingError(key, "has no parameter that would train. Leave out what freezes it for good.")
        self._parameters = {parameter: self._epoch_of(name) for name, parameter in trained.items()}
        self._modules = {module: self._epoch_of(name) for name, module in model.named_modules() if module.training}
        if all(self._parameters.values()):
            raise SettingError("parameter_groups.frozen_until", "leaves nothing to train in the first epoch.")
        self._epoch: int | None = None

    def before_update(self, epoch: int, begins_epoch: bool) -> None:
        if epoch == self._epoch:
            return
        self._epoch = epoch

        def is_due(until: int) -> bool:
            """What was unfrozen earlier is left as callbacks have set it since."""
            return epoch < until or (0 < until == epoch and begins_epoch)

        for parameter, until in self._parameters.items():
            if is_due(until):
                parameter.requires_grad_(epoch >= until)
        set_modes({module: epoch >= until for module, until in self._modules.items() if is_due(until)})
        for part in (part for part, until in self._until.items() if until == epoch and is_due(until)):
            log.info(f"{part} trains from here on.")

    def _epoch_of(self, name: str) -> int:
        return self._until.get(longest_match(name, self._until), 0)
