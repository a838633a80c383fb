"""A split of small labelled images that fits in memory."""

import random
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset


class SmallImages(Dataset[dict[str, Any]]):
    def __init__(self, pixels: Tensor, targets: Tensor, ids: Tensor, white: int, shift: int, flip: bool) -> None:
        """`pixels` is (samples, height, width), from 0 to `white`. Each item is moved by up to `shift` pixels."""
        self._padded = torch.nn.functional.pad(pixels, [shift] * 4).unsqueeze(1)
        self._height, self._width = pixels.shape[1:]
        self._white, self._shift, self._flip = white, shift, flip
        self.targets, self._ids = targets.tolist(), ids.tolist()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> dict[str, Any]:
        top, left = (random.randint(0, 2 * self._shift) for _ in range(2))
        image = self._padded[index, :, top : top + self._height, left : left + self._width]
        if self._flip and random.random() < 0.5:
            image = image.flip(-1)
        return {"id": self._ids[index], "image": image / self._white, "targets": self.targets[index]}
