"""Reading an image file, however a camera or an editor saved it."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from framework.errors import DataError

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def read_image(source: Path | bytes, sample_id: object = None) -> Image.Image:
    """From a file, or from the bytes that a table holds."""
    try:
        with _open(source) as file:
            file.load()
            return upright_rgb(file)
    except _UNREADABLE as error:
        name = source if isinstance(source, Path) else "the embedded file"
        owner = "" if sample_id is None else f" (id {sample_id})"
        raise DataError(f"{name}{owner} cannot be read as an image: {_reason(error)}. Replace or remove it.") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    """With three 8-bit channels. What is transparent becomes white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 255 rather than scale.
        image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # Nothing in it may turn the image a second time.
    return image


def header_problem(source: Path | bytes) -> str | None:
    """Why this is no image, as far as its header shows. Decoding every file would take as long as an epoch."""
    try:
        _open(source).close()
    except _UNREADABLE as error:
        return _reason(error)
    return None


def _open(source: Path | bytes) -> Image.Image:
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)


def _reason(error: Exception) -> str:
    if isinstance(error, Image.UnidentifiedImageError):
        return "its format is unknown"
    return getattr(error, "strerror", None) or str(error)
