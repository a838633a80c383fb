"""Habits of cuDNN's and oneDNN's recurrent layers that would spoil a run."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import PackedSequence

from framework.step.transfer import map_leaves
from framework.utils.devices import PRECISIONS, autocast
from framework.utils.process_state import restoring_randomness


def adapt_recurrent_layers(root: nn.Module, device: torch.device, precision: str) -> None:
    lstms = [module for module in root.modules() if isinstance(module, nn.LSTM)]
    if lstms and device.type == "cpu" and precision != "fp32" and not _cpu_has_lstm_in(precision):
        for lstm in lstms:
            lstm.forward = functools.partial(_without_autocast, lstm.forward, "cpu")  # type: ignore[method-assign]
    for module in root.modules() if device.type not in ("cpu", "xla") else ():
        if isinstance(module, nn.RNNBase):
            forward: Callable[..., Any] = module.forward
            if type(module) in (nn.LSTM, nn.GRU, nn.RNN) and module.dropout and module.num_layers > 1:
                forward = _LayerByLayer(module)
            if precision == "bf16":
                forward = functools.partial(_without_autocast, forward, device.type)
            module.forward = forward


def _cpu_has_lstm_in(precision: str) -> bool:
    """Autocast asks oneDNN for one, and fails on a processor that lacks the instructions."""
    try:
        with restoring_randomness(), autocast("cpu", PRECISIONS[precision]):
            nn.LSTM(1, 1)(torch.zeros(1, 1, 1))
    except RuntimeError:
        return False
    return True


def _without_autocast(forward: Callable[..., Any], device_type: str, *arguments: Any, **keywords: Any) -> Any:
    """On a GPU, autocast runs them in fp16 whatever type it was given, and bf16 has no loss scaler."""
    if not torch.is_autocast_enabled(device_type):
        return forward(*arguments, **keywords)
    arguments, keywords = map_leaves((arguments, keywords), _widened)
    with torch.autocast(device_type, enabled=False):
        return forward(*arguments, **keywords)


def _widened(leaf: Any) -> Any:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in (torch.bfloat16, torch.float16) else leaf


class _LayerByLayer:
    """cuDNN's own dropout has a generator that is made anew, with a wait, whenever a micro-batch is seeded."""

    def __init__(self, whole: nn.RNNBase) -> None:
        self._whole, self._directions = whole, 1 + whole.bidirectional
        options: dict[str, Any] = {name: getattr(whole, name) for name in ("bias", "batch_first", "bidirectional")}
        options |= {name: getattr(whole, name) for name in ("proj_size", "nonlinearity") if getattr(whole, name, 0)}
        sizes = [
            whole.input_size,
            *[(whole.proj_size or whole.hidden_size) * self._directions] * (whole.num_layers - 1),
        ]
        kind: Any = type(whole)
        self._layers = [kind(size, whole.hidden_size, device="meta", **options) for size in sizes]
        for layer in self._layers:
            layer.flatten_parameters = _leave_in_place  # The weights are the whole module's.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")

    def __call__(self, input: Any, hx: Any = None) -> Any:
        whole, states = self._whole, []
        for number, layer in enumerate(self._layers):
            if number:
                is_packed = isinstance(input, PackedSequence)
                values = nn.functional.dropout(input.data if is_packed else input, whole.dropout, whole.training)
                input = input._replace(data=values) if is_packed else values
            weights = {name: getattr(whole, name.replace("_l0", f"_l{number}")) for name, _ in layer.named_parameters()}
            rows = slice(number * self._directions, (number + 1) * self._directions)
            start = None if hx is None else hx[rows] if isinstance(hx, Tensor) else tuple(part[rows] for part in hx)
            input, state = functional_call(layer, weights, (input, start))
            states.append(state)
        return input, torch.cat(states) if isinstance(states[0], Tensor) else tuple(
            map(torch.cat, zip(*states, strict=True))
        )


def _leave_in_place() -> None:
    pass
