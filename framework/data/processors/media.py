"""Which files are images, sounds or videos, by their endings and their first bytes."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from framework.data.processors import audio_io, image_io, video_files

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
