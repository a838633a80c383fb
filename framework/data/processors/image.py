"""Images to tensors, through `transforms.v2` steps that are plain data, so that a saved model runs no foreign code."""

import math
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
_FIXED = ("Resize", "CenterCrop", "Grayscale", "Pad", "RGB")
_AT_ANY_SIZE = ("RandomHorizontalFlip", "RandomVerticalFlip", "ColorJitter", "Grayscale", "RandomGrayscale")
_DONE_LAST = ("Normalize", "ToDtype", "ConvertImageDtype", "ToTensor", "ToImage", "PILToTensor", "ToPILImage")


class ImageProcessor:
    """Runs steps of torchvision on an upright RGB image, then scales it to the range from 0 to 1 and normalises it.

    Without steps, an image is resized to a square, which crops and mirrors nothing that a text may refer to. A
    pretrained model's `preset` takes the place of that.

    Args:
        size: The side of an image in pixels. By default it is the model's.
        train: The steps of `transforms.v2` for training images, by name, such as `[RandomResizedCrop,
            RandomHorizontalFlip]`.
        eval: The steps for all other images.
        mean: The mean of each channel. By default it is the pretrained model's.
        std: The standard deviation of each channel. By default it is the pretrained model's.
        max_value: The value of white, for images whose range is unusual.
        preset: How the pretrained model's own library resizes and crops. Its checkpoint fills it in.
        draft: Whether a large JPEG is decoded at a reduced size, which is faster.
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
        draft: bool = False,
    ) -> None:
        self._draft = draft
        self._given: dict[str, Any] = {"size": size, "mean": mean, "std": std}
        self._train, self._eval, self.max_value = train, eval, max_value
        self._preset = self._given_preset = Preset(**preset) if preset else None
        self.configure({})

    @staticmethod
    def check_arguments(size: int | None = None, train: Steps | None = None, eval: Steps | None = None) -> None:
        for steps in (train, eval):
            pipeline_of([step for step in steps or [] if isinstance(step, str | Mapping)], size or 224)

    def configure(self, wanted: Mapping[str, Any]) -> None:
        """Take what the config leaves open from what the model's pretrained weights were trained with."""
        chosen = _DEFAULTS | dict(wanted) | {name: value for name, value in self._given.items() if value is not None}
        self._values: dict[str, Any] = {name: chosen[name] for name in _DEFAULTS}
        if "unknown" in wanted and None in (self._given["mean"], self._given["std"]):
            raise ValueError(f"{wanted['unknown']} Set image_processor.mean and image_processor.std.")
        if "preset" in wanted and not self._given_preset:
            is_open = self._eval in (None, _RESIZE_AND_CROP)
            self._preset = Preset(**wanted["preset"]).at(self._values["size"]) if is_open else None

    def __call__(self, image: Any, training: bool = False) -> dict[str, Tensor]:
        """`image` is a path, a file's bytes or a Pillow image."""
        if not isinstance(image, str | os.PathLike | bytes | Image.Image):
            raise DataError(f"An image must be a path, a file's bytes or a Pillow image, not {type(image).__name__}.")
        if isinstance(image, Image.Image):
            image = upright_rgb(image, self.max_value)
        else:
            image = self.read_file(image if isinstance(image, bytes) else Path(image), None, training)
        return self.normalised_item(self.pixels_of(image, training))

    def read_file(self, source: Path | bytes, sample_id: object, training: bool) -> Image.Image:
        # With twice the pixels that are needed, the resizing that follows hides how coarsely the decoder scales.
        needed = self.side_needed(training) if self._draft else None
        return read_image(source, sample_id, self.max_value, needed and 2 * needed)

    def side_needed(self, training: bool) -> int | None:
        """Return the side to which the steps resize an image, or None if its own size matters."""
        if preset := self._preset_for(training):
            return max(preset.resize)
        step: Any
        for step in self.pipelines[training]:
            if (name := type(step).__name__) == "Resize" and step.size:
                return int(max(step.size))
            if name == "RandomResizedCrop":  # Its smallest crop.
                return math.ceil(
                    max(step.size) * math.sqrt(max(step.ratio[1], 1 / step.ratio[0]) / max(step.scale[0], 1e-6))
                )
            if name not in _AT_ANY_SIZE:
                break
        return None

    def _preset_for(self, training: bool) -> Preset | None:
        return None if training and self._train is not None else self._preset

    def is_fixed(self, training: bool) -> bool:
        """Whether an image gives the same pixels each time."""
        steps = () if self._preset_for(training) else self.pipelines[training]
        return all(type(step).__name__ in _FIXED and type(step).__module__.startswith("torchvision") for step in steps)

    def gives_bytes(self, training: bool) -> bool:
        """Steps of a user's may give anything."""
        return bool(self._preset_for(training)) or all(map(_keeps_bytes, self.pipelines[training]))

    def pixels_of(self, image: Image.Image, training: bool) -> Tensor:
        if preset := self._preset_for(training):
            return preset(image)
        steps = self.pipelines[training]
        if steps and _is_resized_crop(steps[0]):
            pixels, steps = _resized_crop(image, steps[0]), steps[1:]
        else:
            pixels = as_tensor(image)
        for step in steps:
            pixels = step(pixels)
        return pixels

    def normalised_item(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"image": normalised(pixels, *self.statistics)}

    @property
    def shape(self) -> list[int]:
        return list(self(Image.new("RGB", (self._values["size"],) * 2))["image"].shape)

    def export_arguments(self) -> dict[str, Any]:
        preset = self._preset and self._preset.model_dump(mode="json")
        own = {"train": None, "eval": self._eval, "max_value": self.max_value, "preset": preset, "draft": self._draft}
        return self._values | own

    @cached_property
    def statistics(self) -> tuple[Tensor, ...]:
        """The mean and the standard deviation, with the shape (channels, 1, 1)."""
        return tuple(torch.tensor(self._values[name], dtype=torch.float32).view(-1, 1, 1) for name in ("mean", "std"))

    @cached_property
    def pipelines(self) -> list[list[Callable[[Tensor], Tensor]]]:
        size = self._values["size"]
        evaluation = [{"Resize": {"size": [size, size]}}] if self._eval is None else self._eval
        return [pipeline_of(steps, size) for steps in (evaluation, evaluation if self._train is None else self._train)]


def normalised(pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Normalise one image or a batch, on any device."""
    scaled = pixels if pixels.is_floating_point() else pixels * (1 / 255)
    return (scaled - mean).div_(std).contiguous()


def pipeline_of(steps: Sequence[Any], size: int | list[int]) -> list[Callable[[Tensor], Tensor]]:
    return [step if callable(step) else _step(step, size) for step in steps]


def _is_resized_crop(step: Any) -> bool:
    return type(step).__name__ == "RandomResizedCrop" and type(step).__module__.startswith("torchvision.transforms.v2")


def _resized_crop(image: Image.Image, step: Any) -> Tensor:
    """The pixels that `step` gives, sooner: only the crop is converted, and it lies in memory as torch resizes it."""
    from torchvision.transforms.v2 import functional

    box = step.make_params([image])
    crop = image.crop((box["left"], box["top"], box["left"] + box["width"], box["top"] + box["height"]))
    resized: Tensor = functional.resize(as_tensor(crop), step.size, step.interpolation, antialias=step.antialias)
    return resized.contiguous()


def _keeps_bytes(step: Any) -> bool:
    is_plain = type(step).__module__.startswith("torchvision") and type(step).__name__ not in ("Lambda", *_DONE_LAST)
    return is_plain and all(map(_keeps_bytes, getattr(step, "transforms", ())))


def _step(step: Any, size: int | list[int]) -> Callable[[Tensor], Tensor]:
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
    if unknown := [str(key) for key in arguments if key not in signature.named]:
        raise ValueError(f"{name} has no argument '{unknown[0]}'. {suggest(unknown[0], signature.named)}")
    if "size" in signature.required:
        arguments.setdefault("size", size)
    if "transforms" in arguments:
        arguments["transforms"] = pipeline_of(arguments["transforms"], size)
    if isinstance(arguments.get("interpolation"), str):
        arguments["interpolation"] = v2.InterpolationMode(arguments["interpolation"].lower())
    try:
        transform: Callable[[Tensor], Tensor] = known[name](**arguments)
    except TypeError as error:
        raise ValueError(f"{name}: {error}") from None
    return transform
