"""A network's weights as a CUDA graph needs them: at fixed addresses, and in the precision that it computes in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Each scales by its weight alone, and stands before linear layers, so its result may be rounded as they would round it.
_PLAIN_NORMS = {f"{name}RMSNorm" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Granite")}


class FixedWeights:
    """Keeps copies of the buffers, which each evaluation replaces, and of the weights that autocast would cast anew
    for each token. All other weights are read where they lie."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._device_type, self._dtype = device.type, autocast_dtype(device)
        self._layout = _layout(network)
        self._copies = {
            (module, name): _stand_in(tensor, self._dtype)
            for module in network.modules()
            for name, tensor in _copied(module, self._dtype)
        }

    def fits(self, network: nn.Module, device: torch.device) -> bool:
        return self._dtype == autocast_dtype(device) and self._layout == _layout(network)

    @contextmanager
    def in_place(self, network: nn.Module) -> Iterator[None]:
        """Bring the copies up to date, and let the network compute with them."""
        with ExitStack() as undo:
            for (module, name), copy in self._copies.items():
                original = getattr(module, name)
                undo.callback(setattr, module, name, original)
                setattr(module, name, copy.copy_(original))
            for module in network.modules():
                if type(module).__name__ in _PLAIN_NORMS and "forward" not in vars(module):
                    vars(module)["forward"] = partial(_fused_norm, module, self._dtype)
                    undo.callback(delattr, module, "forward")
            if self._dtype:  # A cast that autocast remembers from before a recording would be missing from the graph.
                undo.enter_context(torch.autocast(self._device_type, self._dtype, cache_enabled=False))
            yield


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _copied(module: nn.Module, dtype: torch.dtype | None) -> list[tuple[str, Tensor]]:
    is_cast = dtype and (type(module) is nn.Linear or type(module).__name__ == "Conv1D")
    weights = module.named_parameters(recurse=False) if is_cast else ()
    return [*module.named_buffers(recurse=False), *((name, own) for name, own in weights if own.dtype != dtype)]


def _stand_in(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(torch.empty_like(tensor, dtype=dtype), requires_grad=False)
    return torch.empty_like(tensor)


def _layout(network: nn.Module) -> list[Any]:
    """All that a graph takes for granted of the network's modules and tensors."""
    return [
        [(id(module), module.training) for module in network.modules()],
        [(own.data_ptr(), own.shape, own.dtype) for own in network.parameters()],
        [(own.shape, own.dtype) for own in network.buffers()],
    ]


def _fused_norm(module: Any, dtype: torch.dtype | None, states: Tensor) -> Tensor:
    """One kernel for the library's eight. With one token a row, their number decides the time."""
    if states.dtype != module.weight.dtype:
        normed: Tensor = type(module).forward(module, states)
        return normed
    with torch.autocast(states.device.type, enabled=False):
        normed = nn.functional.rms_norm(states, module.weight.shape, module.weight, module.variance_epsilon)
    return normed.to(dtype) if dtype else normed
