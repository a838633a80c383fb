"""What the pictures of an evaluation share.

A run draws them after every evaluation, so Pillow does it. matplotlib would add half a second to each run for its
import, and take fourteen times as long for each confusion matrix.
"""

from PIL import ImageFont

GAP, BLUE = 8, (9, 105, 218)


def load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 11)
    except OSError:
        return ImageFont.load_default(12)  # It has ASCII only.


def shortened(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else line[: most - 3] + "..."
