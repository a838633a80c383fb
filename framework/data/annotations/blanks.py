"""What stands for a missing file in a table."""

import io
import wave
from functools import cache

from PIL import Image


@cache
def blank_file(kind: str) -> bytes:
    """A grey picture, or a moment of silence."""
    file = io.BytesIO()
    if kind == "image":
        Image.new("RGB", (8, 8), "grey").save(file, "BMP")
    else:
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes(bytes(3200))
    return file.getvalue()
