"""The true length of an MP3.

libsndfile stops at the length that the first frame states, or else at one that it guesses from that frame's bit rate.
So it would drop the end of a file that was encoded into a pipe, or joined from several. Here the frames are counted,
and such a file is given a first frame that states their number.
"""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

Content = bytes | mmap.mmap

_MPEG_1 = 3
_RATES = {3: (44_100, 48_000, 32_000), 2: (22_050, 24_000, 16_000), 0: (11_025, 12_000, 8000)}  # By version.
_KILOBITS_1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KILOBITS_2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_STATES_FRAMES, _STATES_BYTES = 1, 2  # Flags of the Xing header.
_LAST_TAG = 128  # Bytes of ID3v1.


class _Frame(NamedTuple):
    start: int
    end: int
    kilobits: int
    sound: tuple[int, bool]  # The sample rate, and whether there is one channel.
    data: int  # Where a Xing header would be.


def with_true_length(content: Content) -> bytes | None:
    """Mend an MP3's stated length, or return None if there is no need. Raise ValueError if it cannot be read whole."""
    if not (first := _frame_at(content, _after_tags(content, 0))):
        return None
    stated_frames, stated_bytes = _stated(content, first)
    if stated_bytes and len(content) - first.start - stated_bytes in (0, _LAST_TAG):
        return None
    frames = [frame for frame in _frames(content, first) if not _is_header(content, frame)]
    if stated_frames and len(frames) < stated_frames - 1:  # Some encoders count the header's own frame.
        raise ValueError("it is cut short")
    if len({frame.sound for frame in frames}) > 1:
        raise ValueError("it is joined from parts that differ in sample rate or channels. Convert it to FLAC or WAV")
    is_constant = len({frame.kilobits for frame in frames}) == 1  # Then the guess is right.
    if not frames or (len(frames) <= stated_frames + 1 if stated_frames else is_constant):
        return None
    return b"".join([_header(content, first, len(frames)), *(content[frame.start : frame.end] for frame in frames)])


def _frames(content: Content, first: _Frame) -> Iterator[_Frame]:
    frame: _Frame | None = first
    while frame and frame.end <= len(content):
        yield frame
        position = _after_tags(content, frame.end)
        frame = _frame_at(content, position) or _next_frame(content, position)


def _next_frame(content: Content, position: int) -> _Frame | None:
    """Find the next frame after other bytes, which may look like one frame, but not like three in a row."""
    while (position := content.find(b"\xff", position + 1)) >= 0:
        first = _frame_at(content, position)
        second = first and _frame_at(content, first.end)
        third = second and _frame_at(content, second.end)
        if first and second and third and first.sound == second.sound == third.sound:
            return first
    return None


def _frame_at(content: Content, start: int) -> _Frame | None:
    bits = int.from_bytes(content[start : start + 4])
    version, rate_number, is_mono = bits >> 19 & 3, bits >> 10 & 3, bits >> 6 & 3 == 3
    kilobits = (_KILOBITS_1 if version == _MPEG_1 else _KILOBITS_2)[bits >> 12 & 15]
    is_layer_3 = bits >> 21 == 0x7FF and bits >> 17 & 3 == 1
    if not is_layer_3 or version not in _RATES or rate_number == 3 or not kilobits:
        return None
    rate = _RATES[version][rate_number]
    size = (144_000 if version == _MPEG_1 else 72_000) * kilobits // rate + (bits >> 9 & 1)
    side_information = ((32, 17) if version == _MPEG_1 else (17, 9))[is_mono]
    return _Frame(start, start + size, kilobits, (rate, is_mono), start + 4 + side_information)


def _after_tags(content: Content, position: int) -> int:
    """ID3v2 gives its size in four bytes of seven bits. It may hold a picture."""
    while content[position : position + 3] == b"ID3" and len(tag := content[position : position + 10]) == 10:
        position += 10 + (tag[6] << 21 | tag[7] << 14 | tag[8] << 7 | tag[9])
    return position


def _is_header(content: Content, frame: _Frame) -> bool:
    return content[frame.data : frame.data + 4] in (b"Xing", b"Info")


def _stated(content: Content, frame: _Frame) -> tuple[int, int]:
    """The numbers of frames and of bytes, or 0 for one that is not stated."""
    flags, frames, size = (int.from_bytes(content[frame.data + n : frame.data + n + 4]) for n in (4, 8, 12))
    if not _is_header(content, frame) or not flags & _STATES_FRAMES:
        return 0, 0
    return frames, size if flags & _STATES_BYTES else 0


def _header(content: Content, like: _Frame, frames: int) -> bytes:
    """A frame with a Xing header and no sound: with no checksum, and at a bit rate that leaves room."""
    start = content[like.start : like.start + 4]
    start = bytes([start[0], start[1] | 1, 9 << 4 | start[2] & 0x0C, start[3]])
    frame = _frame_at(start, 0)
    assert frame is not None
    return (start.ljust(frame.data, b"\0") + b"Xing" + _STATES_FRAMES.to_bytes(4) + frames.to_bytes(4)).ljust(
        frame.end, b"\0"
    )
