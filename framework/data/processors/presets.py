"""How a pretrained model's own library resizes and crops an image. They round in different ways."""

from typing import Literal

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor


class Preset(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    library: Literal["pillow", "transformers", "torchvision_video"]  # timm and torchvision resize images with Pillow.
    resize: tuple[PositiveInt] | tuple[PositiveInt, PositiveInt]  # The shorter side, or the height and width.
    interpolation: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
    crop: tuple[PositiveInt, PositiveInt]

    def at(self, size: int) -> "Preset":
        """Return the preset for images of another height, with the same share cropped."""
        resize, crop = (tuple(side * size // self.crop[0] for side in sides) for sides in (self.resize, self.crop))
        return self.model_copy(update={"resize": resize, "crop": crop})

    def __call__(self, image: Image.Image) -> Tensor:
        from torchvision.transforms.v2 import InterpolationMode, functional

        size, mode = list(self.resize), InterpolationMode(self.interpolation)
        if self.library == "pillow":
            return as_tensor(functional.center_crop(functional.resize(image, size, mode), list(self.crop)))
        if self.library == "torchvision_video":
            resized = functional.resize(as_tensor(image).float(), size, mode, antialias=False).round().byte()
            centre: Tensor = functional.center_crop(resized, list(self.crop))
            return centre
        pixels = functional.resize(as_tensor(image), size, mode)
        top, left = ((side - kept) // 2 for side, kept in zip(pixels.shape[1:], self.crop, strict=True))
        cropped: Tensor = functional.crop(pixels, top, left, *self.crop)
        return cropped


def as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
