"""Reading an image file, however a camera or an editor saved it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from framework.errors import DataError

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)


def read_image(path: Path, sample_id: str) -> Image.Image:
    """Upright, with three 8-bit channels. What is transparent becomes white."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 255 rather than scale.
            image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} (id {sample_id}) cannot be read as an image: {error}. Replace or remove it.") from None
