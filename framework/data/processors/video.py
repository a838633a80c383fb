"""A clip to a tensor: a few of its frames, each prepared as an image is."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from framework.data.processors.audio_io import Part
from framework.data.processors.image import ImageProcessor, Steps
from framework.data.processors.video_io import read_frames
from framework.errors import DataError
from framework.utils.process_state import RandomState

_USUAL_FRAMES = 8


class VideoProcessor:
    """Turns a clip into a tensor of (frames, channels, height, width).

    The clip is divided into as many equal stretches of time as there are frames. Training takes a random moment of
    each, and evaluation the middle. Without steps, each frame is resized to a square, which crops and mirrors nothing.
    A pretrained video model's `preset` takes the place of that.

    Args:
        frames: The number of frames taken from a clip. By default it is the model's, or else 8.
        size: The side of a frame in pixels. By default it is the model's.
        train: The steps of `transforms.v2` for training, by name, such as `[RandomResizedCrop, ColorJitter]`. All
            frames of a clip get the same random choices.
        eval: The steps for all other clips.
        mean: The mean of each channel. By default it is the pretrained model's.
        std: The standard deviation of each channel. By default it is the pretrained model's.
        preset: How the pretrained model's own library resizes and crops. Its checkpoint fills it in.
    """

    def __init__(
        self,
        frames: Annotated[PositiveInt, Field(le=1024)] | None = None,
        size: PositiveInt | None = None,
        train: Steps | None = None,
        eval: Steps | None = None,
        mean: list[float] | None = None,
        std: list[PositiveFloat] | None = None,
        preset: dict[str, Any] | None = None,
    ) -> None:
        self._given_frames, self.frames = frames, frames or _USUAL_FRAMES
        self._has_statistics = mean is not None and std is not None
        self.images = ImageProcessor(size, train, eval, mean, std, preset=preset)

    check_arguments = staticmethod(ImageProcessor.check_arguments)

    def configure(self, wanted: Mapping[str, Any]) -> None:
        """Take what the config leaves open from what the model's pretrained weights were trained with."""
        if "unknown" in wanted and not self._has_statistics:
            raise ValueError(f"{wanted['unknown']} Set video_processor.mean and video_processor.std.")
        self.frames = self._given_frames or wanted.get("frames", _USUAL_FRAMES)
        self.images.configure(wanted)

    def __call__(self, video: Any, training: bool = False, sample_id: object = None) -> dict[str, Tensor]:
        """`video` is a path, a file's bytes, or either in a tuple with a start and an end in seconds."""
        offsets = torch.rand(self.frames, dtype=torch.float64) if training else 0.5
        shares = (torch.arange(self.frames, dtype=torch.float64) + offsets) / self.frames
        frames, draws = [], RandomState() if training else None
        # A frame is shrunk as soon as it is decoded, since all of them at full size could fill the memory.
        for picture in read_frames(as_clip(video), shares.tolist(), sample_id):
            if draws:
                draws.restore()
            frames.append(self.images.pixels_of(picture, training))
        return {"video": self.images.normalised_item(torch.stack(frames))["image"]}

    def info(self) -> dict[str, Any]:
        saved = self.export_arguments()
        return {"video_shape": [self.frames, *self.images.shape], "video_statistics": [saved["mean"], saved["std"]]}

    def export_arguments(self) -> dict[str, Any]:
        saved = self.images.export_arguments()
        own = {name: saved[name] for name in ("size", "train", "eval", "preset")}
        return {"frames": self.frames, **own, "mean": list(saved["mean"]), "std": list(saved["std"])}


def as_clip(video: Any) -> Part:
    match video:
        case Part():
            return video
        case bytes():
            return Part(video)
        case str() | os.PathLike():
            return Part(Path(video))
        case (bytes() | str() | os.PathLike() as file, int() | float() as start, int() | float() as end):
            if 0 <= start < end:
                return Part(as_clip(file).file, start, end - start)
    raise DataError("A video must be a path, a file's bytes, or (path, start, end) with rising times in seconds.")
