"""From the files of a split to processed images, through memory for those that were decoded before."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from framework.data.processors.base import Item
from framework.data.processors.image import ImageProcessor
from framework.data.processors.image_io import read_image
from framework.utils.shared_arrays import SharedArrays


@dataclass
class ImageReader:
    """What is kept is an image after its steps or, where those draw at random, before them."""

    processor: Any
    training: bool
    always_tells_training: bool = False  # A table gives a processor of another class the image alone.
    may_keep: bool = True
    kept: SharedArrays | None = None
    _in_bytes: bool = False

    @property
    def can_keep(self) -> bool:
        return self.may_keep and type(self.processor) is ImageProcessor

    @property
    def is_fixed(self) -> bool:
        return self.can_keep and self.processor.is_fixed(self.training)

    @property
    def has_bytes(self) -> bool:
        """Whether the images are bytes until they are normalised."""
        return type(self.processor) is ImageProcessor and self.processor.gives_bytes(self.training)

    @contextmanager
    def giving_bytes(self) -> Iterator[None]:
        """Within it, normalising is left to the caller."""
        self._in_bytes = True
        try:
            yield
        finally:
            self._in_bytes = False

    def __call__(self, source: Path | bytes, sample_id: object, slot: Callable[[], int]) -> Item:
        process: Any = self.processor
        if not isinstance(process, ImageProcessor):
            image = read_image(source, sample_id, getattr(process, "max_value", None))
            return dict(process(image, self.training) if self.always_tells_training else process(image))
        if self.kept is None:
            return self._processed(process.read_file(source, sample_id, self.training))
        if (array := self.kept.get(slot())) is None:
            self.kept.put(slot(), array := self.decode(source, sample_id))
        return self._item(torch.from_numpy(array)) if self.is_fixed else self._processed(Image.fromarray(array))

    def _processed(self, image: Image.Image) -> Item:
        if self._in_bytes:
            return self._item(self.processor.pixels_of(image, self.training))
        return dict(self.processor(image, self.training))

    def _item(self, pixels: torch.Tensor) -> Item:
        if not self._in_bytes:
            return dict(self.processor.normalised_item(pixels))
        # Normalising gives a grey image a channel for each mean, and a step may have made only some images grey.
        return {"image": pixels.expand(max(len(pixels), len(self.processor.statistics[0])), -1, -1)}

    def decode(self, source: Path | bytes, sample_id: object) -> Any:
        image = self.processor.read_file(source, sample_id, self.training)
        return self.processor.pixels_of(image, self.training).numpy() if self.is_fixed else np.asarray(image)
