"""Giving values to a model that was built on the meta device, one module at a time."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import ConfigError, SettingError
from framework.models.pretrained.stored_weights import stored_weight
from framework.utils.seeding import key, seed_all

_LOADING_INTO_META = "copying from a non-meta parameter"


@contextmanager
def building_on_meta() -> Iterator[None]:
    """Weights that a constructor loads there are lost, and torch only warns of it."""
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("error", f".*{_LOADING_INTO_META}")
            yield
    except (RuntimeError, UserWarning) as error:
        if _LOADING_INTO_META not in str(error) and "from_pretrained" not in str(error):
            raise
        message = "would lose the pretrained weights that the model loads."
        remedy = "Turn it off, or build the model without them and name them in checkpoint.init_from."
        raise SettingError("training.meta_init", f"{message} {remedy}") from None


class Materialiser:
    """Each module draws from a key of its own, on the CPU: the values depend on no backend, device or world size."""

    def __init__(self, root: nn.Module, seed: int) -> None:
        self._names = {module: name for name, module in root.named_modules()}
        self._seed = seed
        self._lineages = _lineages(root)
        self._made: dict[Tensor, Tensor] = {}  # Tied tensors only; the rest must be free to go once sharded.
        slots = [tensor for module in root.modules() for _, tensor in _own_tensors(module)]
        seen: set[Tensor] = set()
        self._tied = {tensor for tensor in slots if tensor in seen or seen.add(tensor)}  # type: ignore[func-returns-value]

    def __call__(self, module: nn.Module) -> None:
        empty = [(name, tensor) for name, tensor in _own_tensors(module) if tensor.is_meta]
        if not empty:
            return
        if not all(stored_weight(tensor) for _, tensor in empty):
            self._initialise(module, empty)
        for name, tensor in empty:
            if (stored := stored_weight(tensor)) and tensor not in self._made:
                values = stored.read().to(tensor.dtype, copy=True)
                setattr(
                    module,
                    name,
                    nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values,
                )
            if tensor in self._tied:
                setattr(module, name, self._made.setdefault(tensor, getattr(module, name)))

    def _initialise(self, module: nn.Module, empty: list[tuple[str, Tensor]]) -> None:
        where = f"training.meta_init: {self._names[module]} ({type(module).__name__})"
        # nn.MultiheadAttention spells it with an underscore.
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if reset is None and module not in self._lineages:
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
            if reset:
                reset()
            if module in self._lineages:
                _initialise_as_transformers_does(module, self._lineages[module])
        for name, _ in empty:
            if getattr(module, name).isnan().any():
                raise ConfigError(f"{where} leaves '{name}' without a value. Set it in reset_parameters().")


Lineage = list[tuple[Any, nn.Module]]  # A module, then its ancestors, each with the model that initialises it.


def _lineages(root: nn.Module) -> dict[nn.Module, Lineage]:
    """Find the lineage of each module of a transformers model, in a copy that stays on the meta device."""
    found: dict[nn.Module, Lineage] = {}

    def visit(module: nn.Module, twin: nn.Module | None, above: Lineage) -> None:
        is_model = hasattr(module, "_init_weights") and hasattr(module, "from_pretrained")
        if is_model and twin is None and any(parameter.is_meta for parameter in module.parameters()):
            twin = copy.deepcopy(module)
        if twin is not None:
            above = found[module] = [(twin if is_model else above[0][0], twin), *above]
        for name, child in module.named_children():
            visit(child, None if twin is None else twin.get_submodule(name), above)

    visit(root, None, [])
    return found


def _initialise_as_transformers_does(module: nn.Module, lineage: Lineage) -> None:
    """In transformers, a parent may set its children's weights. In the copy, it reaches only this module's."""
    twin = lineage[0][1]
    empty = _own_tensors(twin)
    for name, _ in empty:
        setattr(twin, name, getattr(module, name))
    for model, part in lineage:
        model._init_weights(part)  # noqa: SLF001 - Each model of transformers defines its initialisation there.
    for name, tensor in empty:
        setattr(module, name, getattr(twin, name))
        setattr(twin, name, tensor)


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return [*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)]
