"""A model learns targets of mean 0 and deviation 1. This turns its `scores` back into the user's units."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import SettingError

SCALED = "scaled_targets"  # In an info. A dataset of the user's may have a `target_std` for its own model.


def scale_scores(model: nn.Module, info: Mapping[str, Any]) -> None:
    """Scale the scores by the info's `target_mean` and `target_std`, which are not saved with the weights."""
    tasks = info.get("tasks")
    infos = tasks if isinstance(tasks, Mapping) and tasks else {None: info}
    names = {
        task: f"_target_scale_{number}"
        for number, task in enumerate(infos)
        if isinstance(infos[task], Mapping) and infos[task].get(SCALED)
    }
    for task, name in names.items():
        scale = torch.tensor([infos[task]["target_mean"], infos[task]["target_std"]], dtype=torch.float32)
        model.register_buffer(name, scale, persistent=False)
    if names:
        model.register_forward_hook(_InUnits(names))


def take_scale(model: nn.Module) -> Tensor:
    """Return the mean and deviation of a model that is no mixture's. From then on, its scores are left as they are."""
    scale = model.get_buffer("_target_scale_0")
    taken = scale.clone()
    scale[0], scale[1] = 0, 1
    return taken


class _InUnits:
    def __init__(self, names: Mapping[Any, str]) -> None:
        self._names = names

    def __call__(self, model: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        task = inputs[0].get("task") if None not in self._names and isinstance(inputs[0], Mapping) else None
        scores = output.get("scores") if isinstance(output, Mapping) else output
        if task not in self._names or not isinstance(scores, Tensor):
            return output
        mean, deviation = model.get_buffer(self._names[task])
        if len(mean) > 1 and scores.shape[-1:] != mean.shape:
            raise SettingError("model", f"gave scores of {list(scores.shape)} for {len(mean)} targets.")
        scaled = (scores.to(torch.promote_types(scores.dtype, torch.float32)) * deviation + mean).reshape(scores.shape)
        return {**output, "scores": scaled} if isinstance(output, Mapping) else scaled
