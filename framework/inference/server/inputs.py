"""From a request to a sample. A processor takes a text for a path, so a request's text never reaches one that does."""

import base64
import io
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL import Image

from framework.contracts import ColumnKind
from framework.data.column_values import FILE_KINDS
from framework.data.formats.cells import folded
from framework.data.processors.image_io import UNREADABLE
from framework.data.processors.video_io import holds_more_pixels
from framework.errors import DataError, InputTooLarge, suggest
from framework.inference.server.bodies import parse_json

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # Pillow runs a program for some others.
_MOST_PIXELS, _MOST_UNPACKED, _MOST_IMAGES = 64_000_000, 2**28, 16
_MOST_VIDEO_PIXELS = 1920 * 1080 * 30 * 120  # A small file can hold hours of work for the decoder.


def read_sample(given: Any, kinds: Mapping[str, ColumnKind]) -> dict[str, Any]:
    """`given` holds JSON values, and the bytes of uploads. A table's row may have columns that the model ignores."""
    if not isinstance(given, Mapping):
        raise DataError(f"A sample must be a JSON object, with keys from: {', '.join(kinds)}.")
    names, sample = {folded(name): name for name in kinds}, {}
    for key, value in given.items():
        if (name := names.get(folded(key))) is None and "value" not in kinds.values():
            raise DataError(f"The model takes no {key!r:.60}. {suggest(key[:60], kinds)}")
        if name in sample:
            raise DataError(f"{name} is given twice.")
        if name is not None:
            sample[name] = _value(name, kinds[name], value)
    return sample


def _value(name: str, kind: ColumnKind, value: Any) -> Any:
    if kind == "images":
        if not isinstance(value, list) or len(value) > _MOST_IMAGES:
            raise DataError(f"{name} must be a list of up to {_MOST_IMAGES} images.")
        return [_value(name, "image", one) for one in value]
    if kind in FILE_KINDS:
        if value is None or (kind not in ("image", "video") and _are_numbers(value)):
            return value
        content = value if isinstance(value, bytes) else _decoded(name, value)
        {"image": _check_image, "video": _check_video}.get(kind, _check_archive)(name, content)
        return content
    if isinstance(value, bytes):  # An uploaded text.
        with suppress(UnicodeError):
            value = value.decode("utf-8-sig")
    if kind == "json" and isinstance(value, str):  # A form's field.
        with suppress(ValueError, RecursionError):
            value = parse_json(value)
    if isinstance(value, bytes):
        raise DataError(f"{name} must be text in UTF-8.")
    if kind in ("text", "value") and not isinstance(value, str if kind == "text" else str | int | float | None):
        raise DataError(f"{name} must be {'a text' if kind == 'text' else 'one value'}, not a {type(value).__name__}.")
    return value


def _decoded(name: str, text: Any) -> bytes:
    with suppress(ValueError):
        if isinstance(text, str):
            encoded = text.partition(";base64,")[2] if text.startswith("data:") else text
            return base64.b64decode("".join(encoded.split()), validate=True)
    raise DataError(f"{name} must be an uploaded file, or its content in base64. No path or URL is opened.")


def _check_image(name: str, content: bytes) -> None:
    try:
        Image.init()
        with Image.open(io.BytesIO(content), formats=[kind for kind in _IMAGE_FORMATS if kind in Image.OPEN]) as image:
            is_large = image.width * image.height > _MOST_PIXELS
    except Image.DecompressionBombError:
        is_large = True
    except UNREADABLE:
        raise DataError(f"{name} is no image of a known format: {', '.join(_IMAGE_FORMATS)}.") from None
    if is_large:
        raise DataError(f"{name} has over {_MOST_PIXELS // 10**6} megapixels. Shrink it.")


def _check_video(name: str, content: bytes) -> None:
    try:
        is_large = holds_more_pixels(content, _MOST_VIDEO_PIXELS)
    except ValueError as error:
        raise DataError(f"{name} cannot be read as a video: {error}.") from None
    if is_large:
        raise InputTooLarge(f"{name} holds more than two minutes of 1080p at 30 frames a second. Shorten or shrink it.")


def _check_archive(name: str, content: bytes) -> None:
    """A .npz may hold a thousand times its size."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MOST_UNPACKED:
            raise DataError(f"{name} holds over {_MOST_UNPACKED // 2**20} MB.")


def _are_numbers(value: Any) -> bool:
    rows = value if isinstance(value, list) else [None]
    return all(type(item) in (int, float) for row in rows for item in (row if isinstance(row, list) else [row]))
