"""An image beside copies of it that are tinted by their masks."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from framework.tasks.common.drawing import GAP, class_colour, load_font, shortened, side_by_side
from framework.tasks.segmentation.data.legend import IGNORED, Legend
from framework.tasks.segmentation.data.mask_files import Values, resized_mask

_PANEL, _LINE, _GREY, _OPACITY = (400, 280), 18, (128, 128, 128), 0.55


def draw_masks(image: Image.Image, masks: Mapping[str, Values], legend: Legend) -> Image.Image:
    """`masks` holds each pixel's class, by the panel's name. The background is left as it is."""
    shown = ImageOps.contain(image, _PANEL) if max(image.size) < 100 * min(image.size) else image.resize(_PANEL)
    panels, pixels = {"image": shown}, np.zeros(len(legend.classes) + 1, np.int64)
    colours = np.array([*map(class_colour, range(len(legend.classes))), _GREY])
    is_tinted = np.array([not legend.is_background(number) for number in range(len(legend.classes))] + [True])
    for name, numbers in masks.items():
        small = resized_mask(np.where(numbers == IGNORED, len(legend.classes), numbers), shown.size)
        opacity = _OPACITY * is_tinted[small][..., None]
        panels[name] = Image.fromarray((np.asarray(shown) * (1 - opacity) + colours[small] * opacity).astype(np.uint8))
        pixels += np.bincount(small.ravel(), minlength=len(pixels)) * is_tinted
    picture = ImageOps.expand(side_by_side(panels), (0, 0, 0, _LINE), "white")
    pen, font, left, top = ImageDraw.Draw(picture), load_font(), 0.0, picture.height - _LINE + 4
    for number in np.argsort(-pixels, kind="stable")[: np.count_nonzero(pixels)]:  # The largest come first.
        name = shortened([*legend.classes, "ignored"][number], 24)
        pen.rectangle((left, top + 1, left + 10, top + 11), tuple(colours[number].tolist()))
        pen.text((left + 14, top), name, "black", font)
        left += 14 + pen.textlength(name, font) + GAP
    return picture
