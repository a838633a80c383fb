"""What the pictures of an evaluation share.

A run draws them after every evaluation, so Pillow does it. matplotlib would add half a second to each run for its
import, and take fourteen times as long for each confusion matrix.
"""

import colorsys
from collections.abc import Mapping

from PIL import Image, ImageDraw, ImageFont

GAP, BLUE = 8, (9, 105, 218)


def load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 11)
    except OSError:
        return ImageFont.load_default(12)  # It has ASCII only.


def class_colour(number: int) -> tuple[int, int, int]:
    """Steps of the golden ratio around the hues keep any few classes far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.6 + number * 0.618034) % 1, 0.85, 0.95 - 0.25 * (number // 8 % 2))
    return round(255 * red), round(255 * green), round(255 * blue)


def side_by_side(pictures: Mapping[str, Image.Image]) -> Image.Image:
    """Join pictures from left to right, each below its name."""
    top, font = 18, load_font()
    width = sum(own.width + GAP for own in pictures.values()) - GAP
    joined = Image.new("RGB", (width, top + max(own.height for own in pictures.values())), "white")
    left = 0
    for name, picture in pictures.items():
        ImageDraw.Draw(joined).text((left, 2), name, "black", font)
        joined.paste(picture, (left, top))
        left += picture.width + GAP
    return joined


def shortened(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else line[: most - 3] + "..."
