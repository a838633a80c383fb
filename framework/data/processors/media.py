"""Which files are images, sounds or videos, by their endings and their first bytes."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from framework.data.processors import audio_io, image_io, video_files
from framework.errors import DataError, abridge
from framework.utils.files import data_files_in

_TO_CONVERT = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".dcm", ".svg", ".psd"}
_TO_CONVERT |= {".orf", ".rw2", ".pef", ".jp2", ".j2k", ".tga", ".pbm", ".pnm", ".exr", ".hdr", ".nii"}
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)


class Media(NamedTuple):
    name: str
    suffixes: Collection[str]
    to_convert: Collection[str]
    remedy: str
    is_start: Callable[[bytes], object]  # It says whether such a file can start with these bytes.


IMAGES = Media(
    "images",
    image_io.SUFFIXES,
    _TO_CONVERT,
    "Convert HEIC, raw and other such images to JPEG or PNG.",
    _IMAGE_START.match,
)
SOUNDS = Media(
    "sounds",
    audio_io.SUFFIXES,
    audio_io.TO_CONVERT,
    "Convert M4A and other such sounds to FLAC or WAV.",
    audio_io.is_sound,
)
VIDEOS = Media(
    "videos",
    video_files.SUFFIXES,
    video_files.TO_CONVERT,
    "Convert MPEG, FLV and other such videos to MP4.",
    video_files.format_of,
)


def images_in(root: Path, others: Collection[str] = ()) -> list[str]:
    """List the images below `root`, and the files with the endings `others`. No image is left out in silence."""
    found = data_files_in(root, {*IMAGES.suffixes, *IMAGES.to_convert, *others})
    converted = {Path(path).stem for path in found if Path(path).suffix.lower() in IMAGES.suffixes}
    originals = {path for path in found if Path(path).suffix.lower() in IMAGES.to_convert}
    if unread := sorted(path for path in originals if Path(path).stem not in converted):
        raise DataError(f"{root} holds images that cannot be read: {abridge(unread, 3)}. {IMAGES.remedy}")
    return [path for path in found if path not in originals]
