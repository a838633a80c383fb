"""Reading a sound file as one channel at one rate, and noticing when its end is missing."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.errors import DataError
from framework.utils.imports import optional

SUFFIXES = frozenset({".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav"})
TO_CONVERT = frozenset({".aac", ".amr", ".m4a", ".mp4", ".webm", ".wma"})

_CUT = "it is cut short"
_SIZES = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
_UNKNOWN_SIZE = 2**31 - 2**17  # A program that writes to a pipe claims about the most that the header can hold.

Sound = Path | bytes


def read_audio(
    source: Sound, rate: int, max_seconds: float, start: Callable[[int], int], sample_id: object = None
) -> NDArray[np.float32]:
    """Of a longer file, `start` chooses the first frame, up to the latest that is possible."""
    try:
        with _opened(source) as file:
            frames = min(file.frames, max(1, round(max_seconds * file.samplerate)))
            file.seek(start(file.frames - frames) if frames < file.frames else 0)
            wave, own_rate = file.read(frames, "float32", always_2d=True).mean(1), file.samplerate
        if not np.isfinite(wave).all():
            raise ValueError("it holds values that are no numbers")
    except ValueError as error:
        name = source if isinstance(source, Path) else "the embedded file"
        owner = "" if sample_id is None else f" (id {sample_id})"
        raise DataError(f"{name}{owner} cannot be read as sound: {error}. Replace or remove it.") from None
    return resampled(wave, own_rate, rate)


def resampled(wave: Any, rate: int, wanted: int) -> NDArray[np.float32]:
    return np.asarray(wave if rate == wanted else optional("soxr").resample(wave, rate, wanted), np.float32)


def seconds_of(source: Sound) -> float:
    """Raises ValueError, with the reason, for a file that is empty, cut or no sound."""
    with _opened(source) as file:
        return float(file.frames / file.samplerate)


def is_sound(content: bytes) -> bool:
    return content[8:12] in (b"WAVE", b"AIFF") or content.startswith(
        (b"fLaC", b"OggS", b"ID3", b"\xff\xfb", b"\xff\xf3")
    )


@contextmanager
def _opened(source: Sound) -> Iterator[Any]:
    library = optional("soundfile")
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as raw:
            start = raw.read(2**16)
        if not start:
            raise ValueError("it is empty")
        with library.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            _refuse_cut(file, start)
            yield file
    except OSError as error:
        raise ValueError(error.strerror or str(error)) from None
    except library.SoundFileError as error:
        is_mp4 = start[4:8] == b"ftyp"
        known = "it is damaged or cut short" if is_sound(start) else "its format is unknown"
        raise ValueError("it is M4A or a video, which must be converted to FLAC or WAV" if is_mp4 else known) from error


def _refuse_cut(file: Any, start: bytes) -> None:
    """libsndfile reads what there is, and notes the rest only in its log."""
    sizes, log = _SIZES.search(file.extra_info), file.extra_info
    if (sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE) or "Junk after the last page" in log:
        raise ValueError(_CUT)
    if not file.frames:
        raise ValueError("it holds no sound")
    # An MP3 without one of these headers does not say how long it is.
    if file.format == "FLAC" or (file.format == "MP3" and (b"Xing\0" in start or b"Info\0" in start)):
        file.seek(file.frames - 1)
        if not len(file.read(1)):
            raise ValueError(_CUT)
