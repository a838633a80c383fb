"""Generated videos."""

from fractions import Fraction
from itertools import cycle
from pathlib import Path

import av
import numpy as np

DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
_CODECS = {".webm": "libvpx-vp9", ".avi": "mpeg4", ".gif": "gif", ".wmv": "wmv2"}
_SOUND_RATE = 16_000


def write_video(path, frames, codec=None, rate=10, times=None, options=None, muxer=None, turn=None, sound=None):
    """`times` are in milliseconds, `turn` describes a display rotation, and `sound` is a wave at 16 kHz."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    codec = codec or _CODECS.get(path.suffix, "libx264")
    with av.open(str(path), "w", container_options=muxer) as container:
        stream = container.add_stream(codec, rate, options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.codec_context.thread_count = "rgb8" if codec == "gif" else "yuv420p", 1
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(**turn)
        track = None if sound is None else container.add_stream("aac", _SOUND_RATE, layout="mono")
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if times is not None:
                frame.pts, frame.time_base = int(times[number]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if track:
            frame = av.AudioFrame.from_ndarray(np.asarray(sound, np.float32)[None], "fltp", "mono")
            frame.sample_rate, frame.pts = _SOUND_RATE, 0
            container.mux([*track.encode(frame), *track.encode()])
    return path


def moving(direction, seed, count=16, side=32):
    """A square crosses a still background and wraps around. It starts anywhere, so no frame shows the direction."""
    random = np.random.default_rng(seed)
    background = random.integers(0, 90, (4, 4, 3), np.uint8).repeat(side // 4, 0).repeat(side // 4, 1)
    square, colour = np.zeros((side, side, 1), bool), random.integers(150, 256, 3, np.uint8)
    square[: side // 4, : side // 4] = True
    start, step = random.integers(0, side, 2), np.array(DIRECTIONS[direction]) * side * random.uniform(0.6, 1) / count
    places = (tuple((start + number * step).round().astype(int)) for number in range(count))
    return [np.where(np.roll(square, place, (0, 1)), colour, background) for place in places]


def write_directions(root, each=10, side=32, first_seed=0):
    for kind, direction in enumerate(DIRECTIONS):
        for number in range(each):
            frames = moving(direction, first_seed + 4 * number + kind, side=side)
            write_video(Path(root, direction, f"{number}.mp4"), frames, options={"preset": "ultrafast"})


def write_narrated(path, count=12):
    """A table of clips with a sound track, and a text for each."""
    rows = ["video,text,label"]
    for number, direction in zip(range(count), cycle(DIRECTIONS)):
        sound = np.sin(np.arange(8000) * (1 + number) / 20)
        write_video(Path(path).parent / f"narrated/{number}.mp4", moving(direction, number, 5), sound=sound)
        rows.append(f"narrated/{number}.mp4,it goes {direction},{direction}")
    Path(path).write_text("\n".join(rows))


def decoded(path):
    """Each frame and its time in seconds, from a plain pass of PyAV over the whole file."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
        return [frame.to_ndarray(format="rgb24") for frame in frames], [frame.time for frame in frames]
