"""Reading a sound file as one channel at one rate, and noticing when its end is missing."""

import io
import mmap
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.processors import mp3
from framework.errors import DataError
from framework.utils.imports import optional

SUFFIXES = frozenset({".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav"})
TO_CONVERT = frozenset(
    {".3gp", ".aac", ".aifc", ".amr", ".ape", ".au", ".caf", ".m4a", ".mp4", ".sph", ".w64", ".webm", ".wma", ".wv"}
)

_CUT = "it is cut short"
_SIZES = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
_UNKNOWN_SIZE = 2**31 - 2**17  # A program that writes to a pipe claims about the most that the header can hold.
_UNKNOWN_FRAMES = 2**36  # More than the header of a FLAC can state.
# This is how a stream starts, by its format's mark.
_STARTS = {b"fLaC": b"fLaC\0\0\0\x22", b"OggS": b"OggS\0\2" + bytes(8)}
_FIRST_PAGE = 28  # Bytes that any stream has at least.
_CHUNK_OR_TAG = re.compile(rb"\0?([\w ]{4}|ID3|TAG)")
_NO_SILENCE = re.compile(rb"[^\0]")
_NEGLIGIBLE = 2**12  # Bytes after the sound.
_LEEWAY = 0.1  # Seconds by which a part may end after its file, since manifests round.
_ENDLESS = 1e9  # Seconds.

Sound = Path | bytes


@dataclass(frozen=True)
class Part:
    """A part of a recording, in seconds. Without a duration, it goes on to the end."""

    file: Sound
    start: float = 0.0
    duration: float | None = None

    def frames(self, total: int, rate: int) -> range:
        first = round(self.start * rate)
        end = total if self.duration is None else first + max(1, round(self.duration * rate))
        if first >= total or end > total + _LEEWAY * rate:
            raise ValueError(
                f"it lasts {total / rate:g} seconds, and a row names a part up to second {max(first, end) / rate:g}"
            )
        return range(first, min(end, total))


def read_audio(
    sound: Sound | Part, rate: int, max_seconds: float, start: Callable[[int], int], sample_id: object = None
) -> NDArray[np.float32]:
    """Read a sound at `rate`. In a longer file, `start` chooses the first frame, up to the latest possible."""
    part = sound if isinstance(sound, Part) else Part(sound)
    source = part.file
    try:
        with _opened(source) as file:
            span = part.frames(file.frames, file.samplerate)
            frames = min(len(span), max(1, round(max_seconds * file.samplerate)))
            if frames == file.frames:
                _refuse_unread_end(source)
            wave = _read(file, span.start + (start(len(span) - frames) if frames < len(span) else 0), frames)
            own_rate = file.samplerate
        if not np.isfinite(wave).all():
            raise ValueError("it holds values that are no numbers")
    except ValueError as error:
        name = source if isinstance(source, Path) else "the embedded file"
        owner = "" if sample_id is None else f" (id {sample_id})"
        raise DataError(f"{name}{owner} cannot be read as sound: {error}. Replace or remove it.") from None
    return resampled(wave, own_rate, rate)


def wave_of(
    sound: Any,
    rate: int,
    max_seconds: float = _ENDLESS,
    start: Callable[[int], int] = lambda _: 0,
    sample_id: object = None,
) -> NDArray[np.float32]:
    """Work as `read_audio` does, for a path, a file's bytes, or (samples, rate) as soundfile reads them."""
    if isinstance(sound, str | os.PathLike | bytes | Part):
        source = sound if isinstance(sound, bytes | Part) else Path(sound)
        return read_audio(source, rate, max_seconds, start, sample_id)
    samples = np.asarray(sound[0]) if isinstance(sound, tuple) and len(sound) == 2 else np.empty(0)
    is_by_frame = samples.ndim == 1 or (samples.ndim == 2 and samples.shape[0] > samples.shape[1])
    if samples.dtype.name in ("int16", "int32"):
        samples = samples / 2.0 ** (8 * samples.itemsize - 1)
    if samples.dtype.kind == "f" and not np.isfinite(samples).all():
        raise DataError("The sound holds values that are no numbers.")
    if not samples.size or samples.dtype.kind != "f" or not is_by_frame:
        raise DataError("A sound must be a path, bytes, or (samples, rate) with a row for each of its frames.")
    mono = samples.reshape(len(samples), -1)[: round(max_seconds * sound[1])].astype(np.float32).mean(1)
    return resampled(mono, sound[1], rate)


def resampled(wave: Any, rate: int, wanted: int) -> NDArray[np.float32]:
    return np.asarray(wave if rate == wanted else optional("soxr").resample(wave, rate, wanted), np.float32)


def seconds_of(sound: Sound | Part) -> float:
    """Raises ValueError, with the reason, for a file that is empty, cut or no sound, or lacks the part."""
    part = sound if isinstance(sound, Part) else Part(sound)
    with _opened(part.file) as file:
        _refuse_unread_end(part.file)
        return float(len(part.frames(file.frames, file.samplerate)) / file.samplerate)


def is_sound(content: bytes) -> bool:
    return content[8:12] in (b"WAVE", b"AIFF") or content.startswith(
        (b"fLaC", b"OggS", b"ID3", b"\xff\xfb", b"\xff\xf3")
    )


def _read(file: Any, first: int, frames: int) -> Any:
    if file.seekable():
        file.seek(first)
    else:  # As with the codecs of telephones.
        file.read(first, "int16")
    return file.read(frames, "float32", always_2d=True).mean(1)


@contextmanager
def _opened(source: Sound) -> Iterator[Any]:
    library = optional("soundfile")
    try:
        with _mapped(source) as content:
            start, mended = content[:12], mp3.with_true_length(content)
        source = mended or source
        with library.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            _refuse_cut(file, source)
            yield file
    except OSError as error:
        raise ValueError(error.strerror or str(error)) from None
    except library.SoundFileError as error:
        _refuse_unread_end(source)
        is_mp4 = start[4:8] == b"ftyp"
        known = "it is damaged or cut short" if is_sound(start) else "its format is unknown"
        raise ValueError("it is M4A or a video, which must be converted to FLAC or WAV" if is_mp4 else known) from error


@contextmanager
def _mapped(source: Sound) -> Iterator[mp3.Content]:
    """Only the parts that are looked at are read from the disk."""
    if not (len(source) if isinstance(source, bytes) else source.stat().st_size):
        raise ValueError("it is empty")
    if isinstance(source, bytes):
        yield source
        return
    with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def _refuse_cut(file: Any, source: Sound) -> None:
    """libsndfile reads what there is, and notes the rest only in its log."""
    sizes, log = _SIZES.search(file.extra_info), file.extra_info
    if (sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE) or "Junk after the last page" in log:
        _refuse_unread_end(source)
        raise ValueError(_CUT)
    if not file.frames:
        raise ValueError("it holds no sound")
    if file.format == "FLAC":
        if file.frames >= _UNKNOWN_FRAMES:
            raise ValueError("it does not state its length, as when it was encoded into a pipe. Convert it to a file")
        file.seek(file.frames - 1)
        if not len(file.read(1)):
            raise ValueError(_CUT)


def _refuse_unread_end(source: Sound) -> None:
    """libsndfile reads the first of files that were joined, or what a header states. This may read the whole file."""
    with _mapped(source) as content:
        if content[:4] in (b"RIFF", b"FORM"):
            end = 8 + int.from_bytes(content[4:8], "little" if content[:4] == b"RIFF" else "big")
            is_joined = content[:4] in content[end : end + 5]
        else:
            is_joined = content[:4] in _STARTS and content.find(_STARTS[content[:4]], _FIRST_PAGE) >= 0
        if is_joined:
            raise ValueError("it is several files joined end to end. Convert it to one, as with sox or ffmpeg")
        if content[:4] == b"RIFF" and _goes_on(content):
            raise ValueError("it goes on after the end that its header states. Convert it with sox --ignore-length")


def _goes_on(wav: mp3.Content) -> bool:
    """A recorder that is switched off leaves the size that it last wrote into the header."""
    start = 12
    while _CHUNK_OR_TAG.match(wav, start):
        size = int.from_bytes(wav[start + 4 : start + 8], "little")
        if wav[start : start + 4] == b"data":
            end = start + 8 + size
            has_rest = size and len(wav) - end > _NEGLIGIBLE
            return bool(has_rest and not _CHUNK_OR_TAG.match(wav, end) and _NO_SILENCE.search(wav, end))
        start += 8 + size + size % 2
    return False
