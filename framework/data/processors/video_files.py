"""Opening a video file safely, and noticing when its end is missing.

FFmpeg guesses a file's format, and some formats, such as playlists, make it open other files and addresses. So it never
gets a name and never guesses here: it gets an open file, and the one container format that the first bytes show.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from framework.utils.imports import optional

SUFFIXES = frozenset({".3gp", ".asf", ".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".webm", ".wmv"})
TO_CONVERT = frozenset({".flv", ".h264", ".m2ts", ".m3u8", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob"})
MOST_SIDE = 4096  # A frame may have the pixels of a square with this side.

_FORMATS = {
    "mov": re.compile(rb"....(ftyp|moov|mdat|wide|free|skip)", re.DOTALL),
    "matroska": re.compile(rb"\x1a\x45\xdf\xa3"),
    "avi": re.compile(rb"RIFF....AVI ", re.DOTALL),
    "asf": re.compile(rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"),
    "gif": re.compile(rb"GIF8[79]a"),
}
# The decoder's limit holds where a header understates the size. It counts the padding of each row.
_DECODER_LIMITS = {"max_pixels": str(MOST_SIDE**2 + 2**20)}
_LIMITS = {"protocol_whitelist": "none", "max_streams": "32", **_DECODER_LIMITS}
_MATROSKA_SEGMENT, _ASF_PROPERTIES = b"\x18\x53\x80\x67", b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"
_HEAD, _MOST_BOXES = 2**12, 100_000

Video = Path | bytes


def format_of(start: bytes) -> str | None:
    """Return FFmpeg's name for the container that begins with these bytes."""
    return next((name for name, mark in _FORMATS.items() if mark.match(start)), None)


@contextmanager
def opened(video: Video) -> Iterator[tuple[Any, Any]]:
    """Yield PyAV's container and its video stream. Whatever is wrong with the file becomes a ValueError."""
    av = optional("av")
    try:
        with io.BytesIO(video) if isinstance(video, bytes) else video.open("rb") as file:
            kind = _checked_format(file)
            with av.open(file, "r", format=kind, options=_LIMITS, metadata_errors="ignore") as container:
                yield container, _checked_stream(container)
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged or cut short ({error.strerror})") from None
    except OSError as error:
        raise ValueError(error.strerror or str(error)) from None


def _checked_format(file: IO[bytes]) -> str:
    if not (head := file.read(_HEAD)):
        raise ValueError("it is empty")
    if not (kind := format_of(head)):
        raise ValueError("it is no MP4, MOV, WebM, MKV, AVI, WMV or GIF file")
    if _is_cut(file, kind, head):
        raise ValueError("it is cut short")
    file.seek(0)
    return kind


def _checked_stream(container: Any) -> Any:
    cover = optional("av").stream.Disposition.attached_pic
    if (stream := next((own for own in container.streams.video if not own.disposition & cover), None)) is None:
        raise ValueError("it has no video stream")
    if (decoder := stream.codec_context) is None:
        raise ValueError("FFmpeg has no decoder for its codec")
    if not 0 < decoder.width * decoder.height <= MOST_SIDE**2:  # FFmpeg forgets a size that is past its limit.
        raise ValueError(f"its frames have more pixels than the limit of {MOST_SIDE:,} x {MOST_SIDE:,}, or none")
    decoder.options, decoder.thread_count = dict(_DECODER_LIMITS), 1  # Loader workers use the other cores.
    return stream


def _is_cut(file: IO[bytes], kind: str, head: bytes) -> bool:
    """FFmpeg plays what there is. The container states its size, unless it was written as a live stream."""
    size = file.seek(0, io.SEEK_END)
    if kind == "gif":
        file.seek(max(0, size - _HEAD))
        return not file.read().rstrip(b"\0\r\n ").endswith(b"\0;")
    if kind == "mov":
        return _end_of_boxes(file, size) > size
    if kind == "avi":
        return size - 8 < int.from_bytes(head[4:8], "little") < 2**32 - 1
    if kind == "asf":
        at = head.find(_ASF_PROPERTIES)
        return at >= 0 and int.from_bytes(head[at + 40 : at + 48], "little") > size
    number = head.partition(_MATROSKA_SEGMENT)[2]
    width = 9 - int.from_bytes(number[:1]).bit_length()  # The first bit that is set says how long the number is.
    unknown = 2 ** (7 * width) - 1
    return size - (len(head) - len(number) + width) < int.from_bytes(number[:width]) & unknown < unknown


def _end_of_boxes(file: IO[bytes], size: int) -> int:
    """Return where the last of an MP4's boxes of frames or of indices should end. Cameras append other data."""
    start = end = 0
    for _ in range(_MOST_BOXES):
        file.seek(start)
        header = file.read(16)
        length = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4])
        if header[4:8] in (b"mdat", b"moov", b"moof"):
            end = start + length
        if length < 8 or (start := start + length) >= size:
            break
    return end
