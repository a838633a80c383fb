"""Reading the frames that a video shows at given moments, and its sound track.

Frames are found by their times and never by their numbers, since a frame rate may vary and a header's count may be
missing or wrong. The frame at a moment is the last one that began by then, as in a player.
"""

import io
import math
import wave
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from framework.data.processors.audio_io import Part
from framework.data.processors.video_files import opened
from framework.errors import DataError
from framework.utils.imports import optional

MOST_HOURS, MOST_FRAMES, MOST_SOUND_SECONDS = 4, 1_000_000, 600

_TOO_LONG = f"it is longer than the limit of {MOST_HOURS} hours and {MOST_FRAMES:,} frames. Divide it"
_MOST_DECODED = 2**34  # The pixels of one reading of an upload, whose frames may grow after those that were counted.
_LEEWAY = 1.0  # Seconds by which a part may end after its file, since annotations round.
_STEPS_BACK = (0, 1, 10)  # Seconds. An index may lead to a key frame that is shown after the wanted one.


class _Shown(NamedTuple):
    time: int  # In ticks of the stream's time base, as all times here.
    frame: Any


def read_frames(clip: Part, shares: Sequence[float], sample_id: object = None) -> Iterator[Image.Image]:
    """Yield the upright frames at rising `shares` of the clip's length, from 0 to 1."""
    with _naming(clip, sample_id), ExitStack() as files:
        yield from _Reader(clip, files).pictures(shares)


def check_clip(clip: Part, needs_sound: bool = False) -> None:
    """Raise ValueError, with the reason, unless the clip's first and last frames can be decoded."""
    with ExitStack() as files:
        reader = _Reader(clip, files)
        if needs_sound:
            _sound_stream(reader.container)
        list(reader.frames([0, 1]))


def seconds_of(clip: Part) -> float:
    with _naming(clip), ExitStack() as files:
        reader = _Reader(clip, files)
        return (reader.end - reader.first) / reader.ticks_a_second


def holds_more_pixels(video: bytes, most: int) -> bool:
    """Count the pixels of all frames without decoding any. This raises ValueError for what is no video."""
    with opened(video) as (container, stream):
        frames = min(most // (stream.codec_context.width * stream.codec_context.height), MOST_FRAMES)
        return next(islice(container.demux(stream), frames + 1, None), None) is not None


def sound_track(clip: Part) -> bytes:
    """Return the clip's sound as a WAV file of one channel."""
    with _naming(clip), ExitStack() as files:
        reader = _Reader(clip, files)
        start, end = reader.first / reader.ticks_a_second, reader.end / reader.ticks_a_second
        end, container = min(end, start + MOST_SOUND_SECONDS), files.enter_context(opened(clip.file))[0]
        stream, av = _sound_stream(container), optional("av")
        if clip.start > 1:
            container.seek(int((start - 1) * av.time_base))
        rate, parts, began = stream.rate, [np.zeros(0, np.int16)], None
        resampler = av.AudioResampler("s16", "mono", rate)
        for frame in container.decode(stream):
            began = (frame.time or 0.0) if began is None else began
            if (frame.time or 0.0) >= end:
                break
            parts += [own.to_ndarray()[0] for own in resampler.resample(frame)]
    samples = np.concatenate(parts)[slice(*(max(0, round((time - (began or 0)) * rate)) for time in (start, end)))]
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(samples.tobytes() or bytes(2))  # A sound track may end before the pictures do.
    return file.getvalue()


@contextmanager
def _naming(clip: Part, sample_id: object = None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        name = clip.file if isinstance(clip.file, Path) else "the embedded file"
        owner = "" if sample_id is None else f" (id {sample_id})"
        raise DataError(f"{name}{owner} cannot be read as a video: {error}.") from None


def _sound_stream(container: Any) -> Any:
    if (stream := container.streams.best("audio")) is None or not stream.codec_context or not stream.rate:
        raise ValueError("it has no sound track, and the model reads sound")
    return stream


class _Reader:
    """The clip lasts from the time `first` until just before `end`."""

    def __init__(self, clip: Part, files: ExitStack) -> None:
        self._file, self._files, self._errors = clip.file, files, optional("av").FFmpegError
        self._pixels_left = _MOST_DECODED if isinstance(clip.file, bytes) else math.inf
        self._open()
        self.ticks_a_second = rate = float(1 / self._stream.time_base)
        # AVI and ASF do not say when a B-frame is shown, so only counting from the start can tell.
        self._is_timed = self.container.format.name not in ("avi", "asf")
        has_key_frames = self.container.format.name not in ("gif", "asf")
        self._seeks = has_key_frames and (self._is_timed or not self._stream.codec_context.has_b_frames)
        self._start, self.end = self._span()
        self.first = self._start + clip.start * rate
        wanted_end = self.end if clip.duration is None else self.first + clip.duration * rate
        if self.first >= self.end or wanted_end > self.end + _LEEWAY * rate:
            length, reach = ((time - self._start) / rate for time in (self.end, max(self.first, wanted_end)))
            raise ValueError(f"it lasts {length:g} seconds, and a row names a part up to second {reach:g}")
        self.end = min(self.end, wanted_end)

    def pictures(self, shares: Sequence[float]) -> Iterator[Image.Image]:
        converter, matrix = optional("av").video.reformatter.VideoReformatter(), None
        for frame in self.frames(shares):
            matrix = matrix or _display_matrix(frame)
            pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            yield Image.fromarray(_upright(pixels, *matrix))

    def frames(self, shares: Sequence[float]) -> Iterator[Any]:
        current = following = None
        for share in shares:
            time = int((self.first + share * (self.end - self.first)) // 1)
            if current is None or (following and self._has_key_frame(following.time, time)):
                decoded = self._decoded_from(time)
                if (current := next(decoded, None)) is None:
                    raise ValueError("none of its frames can be decoded")
                following = next(decoded, None)
            while following and following.time <= time:
                current, following = following, next(decoded, None)
            yield current.frame

    def _open(self) -> None:
        self.container, self._stream = self._files.enter_context(opened(self._file))

    def _span(self) -> tuple[int, float]:
        """The end comes from the last packets, since a header's duration may be missing, or that of the sound."""
        stream, most = self._stream, MOST_HOURS * 3600 * self.ticks_a_second
        if stream.frames > MOST_FRAMES or (stream.duration or 0) > most:
            raise ValueError(_TOO_LONG)
        start = (stream.start_time or 0) if self._is_timed else self._time_of(next(self.container.demux(stream)))
        is_near_end = self._seeks and self._seek(start + int(most))
        if not (is_near_end and (last := self._last_packet(start + most))):
            self._open()
            last = self._last_packet(start + most)
        if not last:
            raise ValueError("it holds no frames")
        time, duration = last
        return start, time + (duration or self.ticks_a_second / float(stream.guessed_rate or 25))

    def _last_packet(self, latest: float) -> tuple[int, int] | None:
        """Return the time and the duration of the frame that is shown last."""
        last = None
        for number, packet in enumerate(self.container.demux(self._stream)):
            if packet.size and not packet.is_discard:  # A phone trims a video by marking frames.
                own = self._time_of(packet), packet.duration or 0
                last = max(own, last or own)
                if number >= MOST_FRAMES or own[0] > latest:
                    raise ValueError(_TOO_LONG)
        return last

    def _time_of(self, packet: Any) -> int:
        return int((packet.pts if self._is_timed else packet.dts) or 0)

    def _seek(self, time: int) -> bool:
        with suppress(self._errors):
            self.container.seek(time, stream=self._stream)
            return True
        return False

    def _has_key_frame(self, after: int, until: int) -> bool:
        index = self._stream.index_entries
        return self._seeks and (found := index.search_timestamp(until)) >= 0 and index[found].timestamp > after

    def _decoded_from(self, time: int) -> Iterator[_Shown]:
        """Begin at a key frame that is shown by `time` or, if seeking finds none, at the start."""
        for seconds in _STEPS_BACK if self._seeks else ():
            if self._seek(max(self._start, time - int(seconds * self.ticks_a_second))):
                first = next(decoded := self._decoded(), None)
                if first and first.time <= time and (first.frame.key_frame or first.time <= self._start):
                    return chain([first], decoded)
        self._open()
        return self._decoded()

    def _decoded(self) -> Iterator[_Shown]:
        waiting: deque[int] = deque()  # The times of the packets whose frames the decoder still holds.
        time, decoder = self._start, self._stream.codec_context
        for packet in self.container.demux(self._stream):
            if packet.size:
                waiting.append(self._time_of(packet))
            if len(waiting) > decoder.reorder_depth + 1:  # A packet has given no frame.
                waiting.popleft()
            for frame in packet.decode():
                self._pixels_left -= frame.width * frame.height
                if self._pixels_left < 0:
                    raise ValueError("it takes too long to decode. Encode it with more key frames, and name its path")
                time = waiting.popleft() if waiting else time
                yield _Shown(frame.pts if self._is_timed and frame.pts is not None else time, frame)


def _display_matrix(frame: Any) -> tuple[int, ...]:
    """A phone stores frames as its sensor lay, and a matrix that takes the point (x, y) to (ax + cy, bx + dy)."""
    if (stored := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    return tuple(np.frombuffer(bytes(stored), np.int32)[[0, 1, 3, 4]].tolist())


def _upright(pixels: Any, a: int, b: int, c: int, d: int) -> Any:
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
