"""The callback that records a trial, update by update."""

import hashlib
import signal
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from framework.checkpoint.export import save_tensors
from framework.checkpoint.weights import load_what_is_there
from framework.contracts import RunState
from framework.factory.layer_kinds import has_batch_norm, has_dropout
from framework.utils.determinism import named_operations
from framework.utils.sharded import whole

_IGNORED = -100  # The target that torch's losses skip, with which targets are padded.
_SKETCH = 2048  # Values kept of each tensor.


class Probe:
    """With `follow`, each update starts from the weights of that trial, so that rounding cannot pile up."""

    may_stop = False

    def __init__(self, folder: str, stop_at: int, keep_weights: bool, follow: str | None) -> None:
        self._folder, self._stop_at, self._keep_weights, self._follow = Path(folder), stop_at, keep_weights, follow
        self._gradients: list[Tensor] = []  # Before each step of this update.
        self._digests: list[str] = []  # Each covers all their bits.

    def before_step(self, run: RunState) -> None:
        own = {parameter for group in run.optimizers[run.stepping].param_groups for parameter in group["params"]}
        parameters = (parameter for parameter in _trained(run).parameters() if parameter in own)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        self._gradients.append(_sketch(gradients))
        self._digests.append(_digest(gradients))

    def after_update(self, run: RunState) -> None:
        trained, gradients, self._gradients = _trained(run), torch.cat([torch.zeros(1), *self._gradients]), []
        rates = [float(group.get("lr") or 0) for item in run.optimizers.values() for group in item.param_groups]
        record: dict[str, Any] = {"data": _data_sums(run.batches), "gradients": gradients, "rates": rates}
        record |= {"weights": _sketch(trained.parameters()), "buffers": _sketch(trained.buffers())}
        record |= {"dropout": has_dropout(trained), "batch_norm": has_batch_norm(trained)}
        state = {key: value for key, value in trained.state_dict().items() if torch.is_tensor(value)}
        record["digests"], self._digests = [*self._digests, _digest(state.values())], []
        record["nondeterministic"] = bool(named_operations)
        self._folder.mkdir(parents=True, exist_ok=True)
        torch.save(record, self._folder / f"{run.update}-{run.rank}.pt")
        name = f"{run.update}.safetensors"
        if self._keep_weights:
            save_tensors({key: _whole(value).clone() for key, value in state.items()}, self._folder / name)
        if self._follow and (Path(self._follow) / name).exists():
            load_what_is_there(trained, Path(self._follow) / name)
        if run.update == self._stop_at:
            run.coordinator.request_pause(signal.SIGTERM)


def _trained(run: RunState) -> nn.Module:
    return nn.ModuleList(part for part in (run.model, run.rule) if isinstance(part, nn.Module))


def _whole(tensor: Any) -> Tensor:
    joined: Tensor = whole(tensor)
    return joined.detach().cpu().contiguous()


def _flat(tensor: Tensor) -> Tensor:
    return _whole(tensor.to_dense() if tensor.is_sparse else tensor).flatten()


def _digest(tensors: Iterable[Tensor]) -> str:
    """Hash every bit, except those that tell one NaN from another."""
    digest = hashlib.sha256()
    for values in map(_flat, tensors):
        digest.update((values.nan_to_num() if values.isnan().any() else values).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _sketch(tensors: Iterable[Tensor]) -> Tensor:
    flat = map(_flat, tensors)
    return torch.cat([torch.zeros(1), *(values[:: 1 + len(values) // _SKETCH].float() for values in flat)])


def _data_sums(batches: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """For each key, a number that adds up over samples, and changes if an image is so much as flipped."""
    sums: dict[str, float] = {}
    for batch in batches:
        for name, value in batch.items():
            if torch.is_tensor(value) and value.dim() and value.numel():
                rows = value.cpu().reshape(len(value), -1).double().nan_to_num()
                rows = rows.masked_fill(rows == _IGNORED, 0)  # How far targets are padded depends on the micro-batch.
                weights = torch.arange(1, rows.shape[1] + 1, dtype=torch.float64).sin()
                sums[name] = sums.get(name, 0.0) + float((rows @ weights).square().sum())
    return sums
