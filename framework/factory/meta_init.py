"""Giving values to a model that was built on the meta device, one module at a time."""

import torch
from torch import Tensor, nn

from framework.errors import ConfigError
from framework.utils.seeding import key, seed_all


class Materialiser:
    """Each module draws from a key of its own, on the CPU: the values depend on no backend, device or world size."""

    def __init__(self, root: nn.Module, seed: int) -> None:
        self._names = {module: name for name, module in root.named_modules()}
        self._seed = seed
        self._made: dict[Tensor, Tensor] = {}  # Tied tensors only; the rest must be free to go once sharded.
        slots = [tensor for module in root.modules() for _, tensor in _own_tensors(module)]
        seen: set[Tensor] = set()
        self._tied = {tensor for tensor in slots if tensor in seen or seen.add(tensor)}  # type: ignore[func-returns-value]

    def __call__(self, module: nn.Module) -> None:
        empty = [(name, tensor) for name, tensor in _own_tensors(module) if tensor.is_meta]
        if not empty:
            return
        where = f"training.meta_init: {self._names[module]} ({type(module).__name__})"
        # nn.MultiheadAttention spells it with an underscore.
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if reset is None:
            raise ConfigError(
                f"{where} has tensors of its own, and no reset_parameters() to give them values. Add one."
            )
        for name, tensor in empty:
            blank = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device="cpu")
            setattr(
                module, name, nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
            )
        seed_all(key(self._seed, "init", self._names[module]))
        with torch.no_grad():
            reset()
        for name, tensor in empty:
            if getattr(module, name).isnan().any():
                raise ConfigError(f"{where} leaves '{name}' without a value. Set it in reset_parameters().")
            if tensor in self._tied:
                setattr(module, name, self._made.setdefault(tensor, getattr(module, name)))


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return [*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)]
