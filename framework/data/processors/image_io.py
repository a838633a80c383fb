"""Reading an image file, however a camera or an editor saved it."""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from framework.errors import DataError

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)

# What people find under an image's name, by a mark in its first bytes.
_NOT_IMAGES = {
    (b"ftyphei", b"ftyphev", b"ftypmif1"): "it is a HEIC photograph, which must be converted to JPEG",
    (b"ftypqt", b"ftypmp4", b"ftypisom"): "it is a video",
    (b"<svg", b"%pdf"): "it is a drawing or a document, which must be converted to PNG",
    (b"<!doctype html", b"<html"): "it is a web page, as a failed download leaves",
    (b"version https://git-lfs",): "it is a pointer of Git LFS; run git lfs pull",
    (b"dicm",): "it is a DICOM file, which must be converted to PNG",
}


def read_image(
    source: Path | bytes, sample_id: object = None, max_value: float | None = None, shortest: int | None = None
) -> Image.Image:
    """Read an image from a file or from bytes. A JPEG may be halved while its sides stay above `shortest`."""
    try:
        with open_image(source) as file:
            if shortest:
                file.draft(None, (shortest, shortest))
            file.load()
            return upright_rgb(file, max_value)
    except UNREADABLE as error:
        name = source if isinstance(source, Path) else "the embedded file"
        owner = "" if sample_id is None else f" (id {sample_id})"
        reason = reason_of(error, source)
        raise DataError(f"{name}{owner} cannot be read as an image: {reason}. Replace or remove it.") from None


def upright_rgb(image: Image.Image, max_value: float | None = None) -> Image.Image:
    """Give an image three 8-bit channels, and make what is transparent white. It is copied only if need be."""
    if orientation_of(image) != 1:
        image = ImageOps.exif_transpose(image)
    elif image.mode == "RGB" and not image.has_transparency_data:
        return image
    if is_deep(image.mode):  # Pillow would clip it to 255 rather than scale it.
        image = Image.fromarray(_as_bytes(np.nan_to_num(np.asarray(image)), max_value))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # Nothing in it may turn the image a second time.
    return image


def orientation_of(image: Image.Image) -> int:
    """Return EXIF's number for the turn that makes an image upright, which is 1 for none."""
    try:
        orientation: int = image.getexif().get(ExifTags.Base.Orientation, 1)
    except SyntaxError:  # Damaged EXIF data, which viewers pass over too.
        return 1
    return orientation


def is_deep(mode: str) -> bool:
    return mode.startswith(("I", "F"))


def open_image(source: Path | bytes) -> Image.Image:
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)


def reason_of(error: Exception, source: Path | bytes | None) -> str:
    if not isinstance(error, Image.UnidentifiedImageError) or source is None:
        return getattr(error, "strerror", None) or str(error)
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        start = file.read(256).lower()
    known = (reason for marks, reason in _NOT_IMAGES.items() if any(mark in start for mark in marks))
    return next(known, "its format is unknown" if start else "it is empty")


def _as_bytes(values: np.ndarray, max_value: float | None) -> np.ndarray:
    if max_value is None and values.dtype.kind != "f":
        values = values // 257
    elif max_value or values.max() <= 1:
        values = (values * (255 / (max_value or 1))).round()
    return values.clip(0, 255).astype(np.uint8)
