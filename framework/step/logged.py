"""Values of the user's own.

Those under `output["log"]` travel among a pass's sums of losses, as a sum and a count each. So they are added up in
the same order, and take the same way through CUDA graphs, checkpoints and rescues.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.errors import SettingError
from framework.utils.sharded import whole

_SUM, _COUNT = "log.sum/", "log.count/"  # The name of a loss cannot hold a dot.
_OUR_NAMES = ("update", "split", "num_samples", "loss", "lr", "grad_norm")


def is_logged(key: str) -> bool:
    """Whether this entry of a pass's sums is a logged value, and so no loss."""
    return key.startswith((_SUM, _COUNT))


def logged_sums(values: Any, samples: int) -> dict[str, Any]:
    """The sum and the count of each value in `output["log"]`. Nothing is read from the device."""
    sums: dict[str, Any] = {}
    for name, value in by_name(values, "model", 'output["log"]').items():
        place = f'output["log"]["{name}"]'
        if isinstance(value, tuple) and len(value) == 2:
            sums |= as_sums(name, *(one_number(part, "model", place) for part in value))
        else:
            sums |= as_sums(name, one_number(value, "model", place) * samples, samples)
    return sums


def as_sums(name: str, total: Any, count: Any) -> dict[str, Any]:
    return {_SUM + name: total, _COUNT + name: count}


def logged_means(sums: Mapping[str, float]) -> dict[str, float]:
    """A value whose count is zero has no mean, and is left out."""
    names = sorted(key.removeprefix(_SUM) for key in sums if key.startswith(_SUM))
    return {name: sums[_SUM + name] / sums[_COUNT + name] for name in names if sums[_COUNT + name]}


def with_logged(ours: Mapping[str, Any], logged: Mapping[str, float]) -> dict[str, Any]:
    """Join both into one line of the log. A logged value whose name is taken becomes `log/NAME`."""
    line = dict(ours)
    for name, value in logged.items():
        while name in line or name in _OUR_NAMES:
            name = f"log/{name}"
        line[name] = value
    return line


def by_name(values: Any, setting: str, place: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise SettingError(setting, f"{place} takes a dict from names to values, and got {described(values)}.")
    if odd := [name for name in values if not isinstance(name, str) or not name]:
        raise SettingError(setting, f"{place} has the key {odd[0]!r:.80}. Give each value a name that is text.")
    return values


def one_number(value: Any, setting: str, place: str) -> Any:
    """A float, or a copy of a tensor, since the original may be a buffer that changes before it is read."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return whole(value).detach().reshape(()).to(torch.promote_types(value.dtype, torch.float32), copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, Real):
        return float(value)
    raise SettingError(
        setting, f"{place} is {described(value)}, and must be one number. Log its mean, or each part under a name."
    )


def described(value: Any) -> str:
    shape = f" of shape {list(value.shape)}" if isinstance(value, Tensor | np.ndarray) else ""
    return "None" if value is None else f"a {type(value).__name__}{shape}"
