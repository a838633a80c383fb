"""Generated inputs, with which a model is traced and its export checked."""

import io
import wave
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from framework.data.task_adapter import TaskAdapter
from framework.utils.imports import optional
from framework.utils.process_state import restoring_randomness
from framework.utils.seeding import key, seed_all

_WORDS = ["the", "red", "card", "is", "not", "what", "my", "small", "house", "and", "a", "dog"]
_RATE = 16_000


def example_samples(task: TaskAdapter, count: int, size: int) -> list[Mapping[str, Any]]:
    """The first sample has `size` words, regions or tenths of a second. The others have fewer, and get padded."""
    makers: dict[str, Callable[[int], Any]] = {
        "text": example_text,
        "image": lambda _: example_image(),
        "audio": example_sound,
        "video": example_video,
    }
    if odd := [name for name, column in task.inputs.items() if column.kind not in makers]:
        task.require("example", f", which an export needs to make up a value of '{odd[0]}'")

    def sample(size: int) -> Mapping[str, Any]:
        if task.has("example"):
            return task.example(size)
        return {name: makers[column.kind](size) for name, column in task.inputs.items()}

    with restoring_randomness():
        seed_all(key("example", count, size))
        return [sample(own) for own in (size, *np.random.randint(1, size + 1, count - 1).tolist())]


def example_text(size: int, words: Sequence[str] | None = None) -> str:
    return " ".join(np.random.choice((words or _WORDS)[:1000], size))


def example_image() -> Image.Image:
    return Image.fromarray(np.random.randint(0, 256, (6, 6, 3), np.uint8)).resize((96, 96))


def example_sound(size: int) -> bytes:
    """Return a WAV file of noise."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, _RATE, 0, "NONE", ""))
        sound.writeframes(np.random.randint(-(2**14), 2**14, size * _RATE // 10).astype("<i2").tobytes())
    return file.getvalue()


def example_video(size: int) -> bytes:
    """Return an MP4 file of `size` random pictures."""
    av = optional("av")
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=10, width=96, height=96)
        for frame in [*(av.VideoFrame.from_image(example_image()) for _ in range(size)), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()
