"""Which parameters are frozen, and which modules are in `eval()`. A hook changes that once, and a resume keeps it."""

from collections.abc import Mapping

from torch import nn

_Flags = dict[str, dict[str, bool]]


class Switches:
    """Only changes since the module was built are kept, so that a changed config still decides the rest."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._as_built = self._now()

    def state_dict(self) -> _Flags:
        return {
            kind: {name: flag for name, flag in flags.items() if flag != self._as_built[kind].get(name)}
            for kind, flags in self._now().items()
        }

    def load_state_dict(self, saved: Mapping[str, Mapping[str, bool]]) -> None:
        for name, parameter in self._module.named_parameters():
            parameter.requires_grad_(saved["requires_grad"].get(name, parameter.requires_grad))
        for name, module in self._module.named_modules():
            module.training = saved["training"].get(name, module.training)

    def _now(self) -> _Flags:
        return {
            "requires_grad": {name: parameter.requires_grad for name, parameter in self._module.named_parameters()},
            "training": {name: module.training for name, module in self._module.named_modules()},
        }
