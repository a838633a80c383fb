"""Pictures of the user's own, from whatever form they come in."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from framework.errors import SettingError
from framework.step.logged import by_name, described
from framework.utils.sharded import whole

_MOST_IN_GRID = 64
_LEAST_SIDE = 256  # In pixels. A viewer would blur a smaller picture as it enlarges it.
_CHANNELS = (1, 3)


def as_pictures(pictures: Any, setting: str, place: str) -> dict[str, Image.Image]:
    """Return an RGB copy of each picture. An error names the `setting`, and the `place` in the user's code."""
    converted = {}
    for name, value in by_name(pictures, setting, place).items():
        if isinstance(value, Image.Image):
            converted[name] = value.convert("RGB")
        elif hasattr(value, "savefig"):
            value.savefig(file := io.BytesIO(), format="png")
            converted[name] = Image.open(file).convert("RGB")
        elif (images := as_images(value)) is not None:
            converted[name] = _grid(images)
        else:
            raise SettingError(
                setting,
                f"{place} has {described(value)} under '{name}'. A picture is a PIL image, a matplotlib figure, or a "
                "tensor of shape [H, W], [C, H, W] or [N, C, H, W], with 1 or 3 channels.",
            )
    return converted


def as_images(value: Any) -> Tensor | None:
    """A tensor of shape [N, C, H, W], or None for what holds no images."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if not isinstance(value, Tensor) or value.dim() not in (2, 3, 4) or not value.numel():
        return None
    images: Tensor = whole(value).detach()[(None,) * (4 - value.dim())]
    if images.shape[1] in _CHANNELS:
        return images
    return images.movedim(3, 1) if images.shape[3] in _CHANNELS else None


def _grid(images: Tensor) -> Image.Image:
    """Bytes and values from 0 to 1 are shown as they are. Any other range is stretched from black to white."""
    from torchvision.utils import make_grid  # Only a run with pictures pays for the import.

    shown = images[:_MOST_IN_GRID].cpu()
    shown = shown / 255 if shown.dtype == torch.uint8 else shown.float().nan_to_num(0, 0, 0)
    grid = make_grid(shown, padding=1, pad_value=0.5, normalize=bool(shown.min() < 0 or shown.max() > 1))
    picture = Image.fromarray((255 * grid).round().byte().permute(1, 2, 0).numpy())
    scale = -(-_LEAST_SIDE // max(picture.size))
    return picture.resize((scale * picture.width, scale * picture.height), Image.Resampling.NEAREST)
