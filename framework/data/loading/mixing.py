"""MixUp and CutMix. A sample is mixed with the one before it in the update, whichever rank has that one."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.loading.batches import task_of
from framework.errors import SettingError, abridge


class Mixing:
    """The base of batch transforms that mix each sample with another.

    Args:
        alpha: The share of each sample is drawn from Beta(alpha, alpha).
        probability: The chance that a batch is mixed.
        input_key: The entry of the batch that is mixed. By default it is the image, or the first input.
        num_classes: The number of classes. The dataset fills it in.
        tasks: What each dataset of a mixture says of its targets. The mixture fills it in.
    """

    def __init__(
        self,
        alpha: PositiveFloat = 0.2,
        probability: Annotated[float, Field(ge=0, le=1)] = 1.0,
        input_key: str | int | None = None,
        num_classes: int | None = None,
        tasks: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        self._alpha, self._probability, self._input_key = alpha, probability, input_key
        self._classes_of = {name: info.get("num_classes") for name, info in (tasks or {}).items()}
        self._num_classes = num_classes

    def __call__(self, batch: Batch, previous: Batch) -> Batch:
        """`previous` is the sample before the batch's first. What is drawn here is the same for the whole update."""
        if (key := self._key_in(batch)) is None:
            return batch
        inputs, targets = batch[key], self._soft_targets(batch)
        if torch.rand(()) >= self._probability:
            return {**batch, "targets": targets}
        if previous[key].shape[1:] != inputs.shape[1:]:
            raise self._error(f"needs '{key}' to have one shape in all samples.")
        share = float(torch.distributions.Beta(self._alpha, self._alpha).sample())
        mixed, share = self._mix(inputs, torch.cat([previous[key], inputs[:-1]]), share)
        others = torch.cat([self._soft_targets(previous), targets[:-1]])
        return {**batch, key: mixed, "targets": others.lerp(targets, share)}

    def _mix(self, inputs: Tensor, others: Tensor, share: float) -> tuple[Tensor, float]:
        """Return the share that `inputs` has in the end too."""
        raise NotImplementedError

    def _key_in(self, batch: Batch) -> Any:
        """Return the key of the input to mix, or None for a task of a mixture that has no such input."""
        key = next((name for name in ("image", 0) if name in batch), "image")
        key = key if self._input_key is None else self._input_key
        if key not in batch or "targets" not in batch:
            if task_of(batch):
                return None
            raise self._error(f"needs '{key}' and 'targets', and the batch has {abridge(batch)}. Set its input_key.")
        others = {"image_pair", "input_ids", "features", "audio", "video", "numbers", 1}
        if self._input_key is None and batch.keys() & others:
            raise self._error(f"would mix '{key}' and leave the other inputs. If that is meant, set input_key={key}.")
        if not (isinstance(batch[key], Tensor) and batch[key].is_floating_point()):
            raise self._error(f"needs '{key}' to be a tensor of real numbers.")
        return key

    def _soft_targets(self, batch: Batch) -> Tensor:
        targets: Tensor = batch["targets"]
        if targets.is_floating_point():
            return targets
        if targets.dim() == 2 and targets.shape[1] > 1:  # Several labels a sample.
            return targets.float()
        classes = self._classes_of.get(task_of(batch) or "", self._num_classes)
        if targets.dim() != 1 or not classes:
            raise self._error("needs one class a sample, and their number. Set its num_classes.")
        return nn.functional.one_hot(targets.long(), classes).float()

    def _error(self, problem: str) -> SettingError:
        return SettingError("batch_transforms", f"{type(self).__name__} {problem}")


class MixUp(Mixing):
    """Blends two samples and their targets, by a share drawn from Beta(alpha, alpha) (Zhang et al., 2018)."""

    def _mix(self, inputs: Tensor, others: Tensor, share: float) -> tuple[Tensor, float]:
        return others.lerp(inputs, share), share


class CutMix(Mixing):
    """Pastes a rectangle of one image into another, and blends their targets by area (Yun et al., 2019)."""

    def __init__(
        self,
        alpha: PositiveFloat = 1.0,
        probability: Annotated[float, Field(ge=0, le=1)] = 1.0,
        input_key: str | int | None = None,
        num_classes: int | None = None,
        tasks: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(alpha, probability, input_key, num_classes, tasks)

    def _mix(self, inputs: Tensor, others: Tensor, share: float) -> tuple[Tensor, float]:
        if inputs.dim() < 3:
            raise self._error("needs inputs with a height and a width. Use MixUp.")
        columns, rows = (_span(side, math.sqrt(1 - share)) for side in (inputs.shape[-1], inputs.shape[-2]))
        mixed = inputs.clone()
        mixed[..., rows, columns] = others[..., rows, columns]
        return mixed, 1 - mixed[..., rows, columns].numel() / mixed.numel()


def _span(side: int, share: float) -> slice:
    middle, half = int(torch.randint(side, ())), int(share / 2 * side)
    return slice(max(0, middle - half), middle + half)
