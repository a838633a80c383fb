"""Precomputed features of an image's regions, as an object detector gives them."""

import io
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from framework.data.processors.base import Item
from framework.errors import DataError

_STEP = 12  # Micro-batches are padded to a multiple of this: few shapes, and none wasted on the usual 36 regions.


class RegionProcessor:
    """Reads the precomputed features of an image's regions.

    A .npy file holds an array of (regions, size). A .npz file holds `features`, and `boxes` as x1, y1, x2, y2 from 0 to
    1.

    Args:
        max_regions: The most regions that are kept of an image.
    """

    def __init__(self, max_regions: PositiveInt = 100) -> None:
        self._max_regions = max_regions

    def __call__(self, source: Any) -> dict[str, Tensor]:
        """`source` is a path, a file's bytes, an array, or a dict of arrays."""
        is_path = isinstance(source, str | os.PathLike)
        is_file = is_path or isinstance(source, bytes)
        try:
            arrays = _read(source if isinstance(source, bytes) else Path(source)) if is_file else source
            arrays = arrays if isinstance(arrays, Mapping) else {"features": arrays}
            features = torch.from_numpy(np.atleast_2d(np.asarray(arrays["features"], np.float32)))
            boxes = torch.from_numpy(np.asarray(arrays.get("boxes", np.zeros((len(features), 4))), np.float32))
            if features.dim() != 2 or not features.numel() or boxes.shape != (len(features), 4):
                raise ValueError(f"its shapes are {list(features.shape)} and, for boxes, {list(boxes.shape)}")
            if boxes.abs().max() > 2:
                raise ValueError("its boxes are in pixels, and must be divided by the image's width and height")
        except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(
                f"{source if is_path else 'the input'} cannot be read as region features: {error}. "
                "Save an array of (regions, size) with numpy.save, or `features` and `boxes` with numpy.savez."
            ) from None
        return {"features": features[: self._max_regions], "boxes": boxes[: self._max_regions]}

    def collate(self, items: Sequence[Item]) -> dict[str, Tensor]:
        if "features" not in items[0]:
            return {}
        if len(sizes := {item["features"].shape[1] for item in items}) > 1:
            ids = [item.get("id") for item in items]
            raise DataError(f"the region features of the samples {ids} have several sizes: {sorted(sizes)}.")
        counts = torch.tensor([len(item["features"]) for item in items])
        mask = torch.arange(min(-(-int(counts.max()) // _STEP) * _STEP, self._max_regions)) < counts[:, None]
        batch = {"region_mask": mask}
        for name in ("features", "boxes"):
            batch[name] = torch.zeros(*mask.shape, items[0][name].shape[1])
            batch[name][mask] = torch.cat([item[name] for item in items])
        return batch

    def export_arguments(self) -> dict[str, Any]:
        return {"max_regions": self._max_regions}


def _read(source: Path | bytes) -> Any:
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        return {name: content[name] for name in ("features", "boxes") if name in content}
