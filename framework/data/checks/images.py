"""Whether images can be read, and show something."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageSequence

from framework.data.checks.problems import Kind
from framework.data.processors.image_io import UNREADABLE, is_deep, open_image, reason_of
from framework.utils.console import log

BAD_IMAGE = Kind("Missing or unreadable images", "Check dataset.images, the folder that their paths start from.")
UNKNOWN_RANGE = Kind(
    "Images whose range of values is unclear",
    "Set dataset.image_processor.max_value or, where there is no such processor, dataset.max_value to the value of "
    "white: 255 for 8 bits, 4095 for 12, or 65535 for 16.",
)

_THREADS, _FILES_A_TASK = 8, 256  # On a network file system, the time goes into waiting for each file.
_DECODED = 16  # This many images of each mode are decoded. Decoding every file would take as long as an epoch.
_DARK = 16  # This is on a scale up to 255.

T = TypeVar("T")
Source = Callable[[int], Path | bytes]


def image_problems(count: int, source: Source, max_value: float | None) -> Iterator[tuple[int, Kind, str]]:
    """The number of each image that has a problem, with its kind and cause."""
    by_mode: dict[str, list[int]] = {}
    for number, (mode, reason) in enumerate(in_threads(count, lambda number: _header(source, number))):
        if reason:
            yield number, BAD_IMAGE, reason
        else:
            by_mode.setdefault(mode if is_deep(mode) else "", []).append(number)
    for mode, numbers in by_mode.items():
        some = numbers[:: -(-len(numbers) // _DECODED)]
        if not mode:
            _warn_if_black(source, some)
        elif max_value is None and (reason := _range_problem(mode, [_extremes(source, number) for number in some])):
            yield some[0], UNKNOWN_RANGE, f"{reason}, in the {len(some)} of {len(numbers):,} such that were read"


def image_problem(source: Callable[[], Path | bytes]) -> str | None:
    return _header(lambda _: source(), 0)[1]


def in_threads(count: int, function: Callable[[int], T]) -> Iterator[T]:
    def some(start: int) -> list[T]:
        return [function(number) for number in range(start, min(start + _FILES_A_TASK, count))]

    pool = ThreadPoolExecutor(_THREADS)
    try:
        for part in pool.map(some, range(0, count, _FILES_A_TASK)):
            yield from part
    finally:
        pool.shutdown(cancel_futures=True)


def _header(source: Source, number: int) -> tuple[str, str | None]:
    found = None
    try:
        with open_image(found := source(number)) as image:
            if (pages := _pages(image)) > 1:
                return "", f"it is a TIFF of {pages} pages, of which one would be read. Save each alone, or as RGB"
            return image.mode, None
    except UNREADABLE as error:
        return "", reason_of(error, found)


def _pages(image: Image.Image) -> int:
    """Count a TIFF's pages of full size, as in a microscope's stack. Smaller ones are previews."""
    if image.format != "TIFF":
        return 1
    sizes = [page.size for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return sizes.count(sizes[0])


def _extremes(source: Source, number: int) -> tuple[float, float]:
    try:
        with open_image(source(number)) as image:
            values = np.nan_to_num(np.asarray(image if is_deep(image.mode) else image.convert("RGBA")))
    except UNREADABLE:  # It is named when its sample is read.
        return 0, 0
    if values.ndim == 3:  # What is transparent becomes white.
        values = np.maximum(values[..., :3], 255 - values[..., 3:])
    return float(values.min()), float(values.max())


def _range_problem(mode: str, extremes: list[tuple[float, float]]) -> str | None:
    """One image may be dark, but not all."""
    low, high = min(low for low, _ in extremes), max(high for _, high in extremes)
    fits = high <= 255 if mode == "F" else high == 0 or 256 * _DARK <= high <= 65535
    kind = "real numbers" if mode == "F" else "16 bits or more"
    return None if low >= 0 and fits else f"it holds {kind}, which go from {low:g} to {high:g}"


def _warn_if_black(source: Source, numbers: list[int]) -> None:
    brightest = 0.0
    for number in numbers:
        if (brightest := max(brightest, _extremes(source, number)[1])) >= _DARK:
            return
    log.warning(
        f"The {len(numbers)} images that were tried are almost black: their brightest value is {brightest:g} of 255. "
        "If they should not be, save them again with values up to 255."
    )
