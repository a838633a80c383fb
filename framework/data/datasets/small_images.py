"""A split of small labelled images that fits in memory."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.data.in_memory import InMemory
from framework.data.processors.image import ImageProcessor
from framework.utils.seeding import Draws


def small_images(pixels: Tensor, targets: Tensor, ids: Tensor, white: int, shift: int, flip: bool) -> InMemory:
    """`pixels` is (samples, height, width), from 0 to `white`. Each image is moved by up to `shift` pixels."""
    columns = {"id": ids, "image": torch.nn.functional.pad(pixels, [shift] * 4), "targets": targets.long()}
    return InMemory(columns, _CropFlipScale(white, shift, flip))


def grey_processor(size: int) -> ImageProcessor:
    """Return the processor for inference, which brings any picture into the form that `small_images` gives."""
    return ImageProcessor(size, eval=["Grayscale", {"Resize": {"size": [size, size]}}], mean=[0.0], std=[1.0])


@dataclass(frozen=True)
class _CropFlipScale:
    white: int
    shift: int
    flip: bool

    def __call__(self, batch: dict[str, Any], draws: Draws) -> dict[str, Any]:
        images = batch["image"]
        if self.shift:
            height, width = (size - 2 * self.shift for size in images.shape[1:])
            windows = images.unfold(1, height, 1).unfold(2, width, 1)  # A view of every crop.
            top, left = draws.integers(2 * self.shift + 1, 2).unbind(1)
            images = windows[torch.arange(len(images), device=images.device), top, left]
        if self.flip:
            images = torch.where(draws.uniform(1, 1) < 0.5, images.flip(-1), images)
        return batch | {"image": images.unsqueeze(1) * (1 / self.white)}  # A GPU divides like this, a CPU otherwise.
