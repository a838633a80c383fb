"""Images to tensors, through `transforms.v2` steps that are plain data, so that a saved model runs no foreign code."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from framework.config.signatures import Signature
from framework.data.processors.image_io import read_image, upright_rgb
from framework.data.processors.presets import Preset, as_tensor
from framework.errors import DataError, suggest

Steps = list[Any]  # Each is a name, {name: arguments}, or a callable.

_DEFAULTS = {"size": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}  # ImageNet's.
_RESIZE_AND_CROP = ["Resize", "CenterCrop"]  # With no arguments, they are left to a pretrained model.
_DONE_LAST = ("Normalize", "ToDtype", "ConvertImageDtype", "ToTensor", "ToImage", "PILToTensor", "ToPILImage")


class ImageProcessor:
    """Runs `train` or `eval` on an upright RGB image of bytes, then scales it to 0..1 and normalises it.

    Without steps, an image is resized to a square of `size`, which crops and mirrors nothing that a text may refer to.
    A pretrained model's `preset` takes the place of that.
    """

    def __init__(
        self,
        size: PositiveInt | None = None,
        train: Steps | None = None,
        eval: Steps | None = None,
        mean: list[float] | None = None,
        std: list[PositiveFloat] | None = None,
        max_value: PositiveFloat | None = None,
        preset: dict[str, Any] | None = None,
    ) -> None:
        self._given: dict[str, Any] = {"size": size, "mean": mean, "std": std}
        self._train, self._eval, self.max_value = train, eval, max_value
        self._preset = self._given_preset = Preset(**preset) if preset else None
        self.suit({})

    @staticmethod
    def check_arguments(size: int | None = None, train: Steps | None = None, eval: Steps | None = None) -> None:
        for steps in (train, eval):
            _pipeline([step for step in steps or [] if isinstance(step, str | Mapping)], size or 224)

    def suit(self, wanted: Mapping[str, Any]) -> None:
        """Take what the config leaves open from what the model's pretrained weights were trained with."""
        chosen = _DEFAULTS | dict(wanted) | {name: value for name, value in self._given.items() if value is not None}
        self._values: dict[str, Any] = {name: chosen[name] for name in _DEFAULTS}
        if "unknown" in wanted and None in (self._given["mean"], self._given["std"]):
            raise ValueError(f"{wanted['unknown']} Set image_processor.mean and image_processor.std.")
        if "preset" in wanted and not self._given_preset:
            is_open = self._eval in (None, _RESIZE_AND_CROP)
            self._preset = Preset(**wanted["preset"]).at(self._values["size"]) if is_open else None

    def __call__(self, image: Any, training: bool = False) -> dict[str, Tensor]:
        """`image` is a path or a Pillow image."""
        if not isinstance(image, str | os.PathLike | Image.Image):
            raise DataError(f"An image must be a path or a Pillow image, not {type(image).__name__}.")
        if isinstance(image, Image.Image):
            image = upright_rgb(image, self.max_value)
        else:
            image = read_image(Path(image), max_value=self.max_value)
        if self._preset and not (training and self._train is not None):
            pixels = self._preset(image)
        else:
            pixels = as_tensor(image)
            for step in self._pipelines[training]:
                pixels = step(pixels)
        scaled = pixels if pixels.is_floating_point() else pixels * (1 / 255)
        mean, std = self._statistics
        return {"image": ((scaled - mean) / std).contiguous()}

    @property
    def shape(self) -> list[int]:
        return list(self(Image.new("RGB", (self._values["size"],) * 2))["image"].shape)

    def export_arguments(self) -> dict[str, Any]:
        preset = self._preset and self._preset.model_dump(mode="json")
        return self._values | {"train": None, "eval": self._eval, "max_value": self.max_value, "preset": preset}

    @cached_property
    def _statistics(self) -> tuple[Tensor, ...]:
        return tuple(torch.tensor(self._values[name], dtype=torch.float32).view(-1, 1, 1) for name in ("mean", "std"))

    @cached_property
    def _pipelines(self) -> list[list[Callable[[Tensor], Tensor]]]:
        size = self._values["size"]
        evaluation = [{"Resize": {"size": [size, size]}}] if self._eval is None else self._eval
        return [_pipeline(steps, size) for steps in (evaluation, evaluation if self._train is None else self._train)]


def _pipeline(steps: Sequence[Any], size: int) -> list[Callable[[Tensor], Tensor]]:
    return [step if callable(step) else _step(step, size) for step in steps]


def _step(step: Any, size: int) -> Callable[[Tensor], Tensor]:
    from torchvision.transforms import v2  # It takes seconds, which a dataset that is no image files need not pay.

    if not isinstance(step, str) and not (isinstance(step, Mapping) and len(step) == 1):
        raise ValueError(f"a step is a name, or {{name: {{argument: value}}}}, and not {step!r:.80}.")
    ((name, given),) = [(step, None)] if isinstance(step, str) else step.items()
    known = {key: kind for key, kind in vars(v2).items() if isinstance(kind, type) and issubclass(kind, v2.Transform)}
    if name not in known:
        raise ValueError(f"transforms.v2 has no step '{name}'. {suggest(str(name), known)}")
    if name in _DONE_LAST:
        raise ValueError(f"leave out {name}: converting and normalising come last by themselves. See mean and std.")
    if given is not None and not isinstance(given, Mapping):
        raise ValueError(f"{name} takes its arguments by name, as in {{{name}: {{argument: value}}}}.")
    arguments, signature = dict(given or {}), Signature(known[name])
    for odd in arguments.keys() - signature.named.keys():
        raise ValueError(f"{name} has no argument '{odd}'. {suggest(str(odd), signature.named)}")
    if "size" in signature.required:
        arguments.setdefault("size", size)
    if "transforms" in arguments:
        arguments["transforms"] = _pipeline(arguments["transforms"], size)
    if isinstance(arguments.get("interpolation"), str):
        arguments["interpolation"] = v2.InterpolationMode(arguments["interpolation"].lower())
    try:
        transform: Callable[[Tensor], Tensor] = known[name](**arguments)
    except TypeError as error:
        raise ValueError(f"{name}: {error}") from None
    return transform
