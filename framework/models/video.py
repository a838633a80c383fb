"""Encoders of clips: an image encoder over the frames, or a model that was made for video."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch, declares
from framework.data.builder import Needs
from framework.models.base import encode, size_of
from framework.models.encoders.backbones import TimmEncoder
from framework.models.encoders.base import Encoded, Encoder, read
from framework.models.encoders.image import from_map, from_tokens
from framework.models.pretrained import transformers_zoo, video_zoo

_MOTION_SIZE = 128


class _OverTime(nn.Module):
    """Joins the frames of a clip. Their mean says what is seen, and 3D convolutions say how it moves.

    An image encoder's pooled vector is the same wherever a thing is, so no layer over those vectors could tell left
    from right. The convolutions therefore read the grid of its tokens.
    """

    def __init__(self, frame_size: int, size: int) -> None:
        super().__init__()
        self.size = frame_size + size
        self.narrow = nn.Sequential(nn.LayerNorm(frame_size), nn.Linear(frame_size, size, bias=False))
        self.convolutions = nn.Sequential(nn.Conv3d(size, size, 3, 1, 1), nn.GELU(), nn.Conv3d(size, size, 3, 1, 1))
        self.looks_norm, self.motion_norm = nn.LayerNorm(frame_size), nn.LayerNorm(size)

    def forward(self, frames: Encoded, count: int) -> Encoded:
        """`frames` has `count` rows for each clip. The result has a token for each of them."""
        cells = self.narrow(frames.tokens).unflatten(0, (-1, count))
        side = math.isqrt(cells.shape[2])
        grid = (cells - cells.mean(1, keepdim=True)).unflatten(2, (side if side**2 == cells.shape[2] else 1, -1))
        motion = self.convolutions(grid.permute(0, 4, 1, 2, 3)).amax((3, 4)).transpose(1, 2)
        looks = self.looks_norm(frames.pooled).unflatten(0, (-1, count))
        tokens = torch.cat([looks, self.motion_norm(motion)], -1)
        return from_tokens(tokens, tokens.mean(1))


def _for_frames(needs: Needs) -> Needs:
    """An image model's crop is left out, since it would cut off half of a wide frame."""
    others = {name: wanted for name, wanted in needs.items() if name != "image"}
    return others | {"video": {key: value for key, value in needs.get("image", {}).items() if key != "preset"}}


class FrameEncoder(Encoder):
    """Encodes each frame of a clip with any image encoder, and joins the frames with layers that see their order.

    Args:
        image_encoder: The encoder of one frame.
        motion_size: The channels of the convolutions over time and space.
    """

    def __init__(self, image_encoder: nn.Module, motion_size: PositiveInt = _MOTION_SIZE) -> None:
        super().__init__()
        self.image_encoder, self.over_time = image_encoder, _OverTime(size_of(image_encoder), motion_size)
        self.size, self.channels_last = self.over_time.size, declares(image_encoder, "channels_last")

    needs_of_part = staticmethod(_for_frames)

    @staticmethod
    def data_needs() -> Needs:
        return {"video": {}}

    def forward(self, batch: Batch) -> Encoded:
        video = read(batch, "video")
        return self.over_time(encode(self.image_encoder, {"image": video.flatten(0, 1)}), video.shape[1])


class VideoEncoder(Encoder):
    """Encodes a clip with a video model of torchvision or transformers, or with an image model over its frames.

    Args:
        video_shape: The frames, channels, height and width of a clip. The dataset fills it in.
        name: A video model of torchvision, such as `r2plus1d_18`; an image model of timm, such as `resnet18.a1_in1k`;
            or a video or image model of transformers, on the hub or in a folder.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers, or arguments for the builder of torchvision or timm.
        architecture: A name of torchvision or timm, built without weights. A saved model has it in place of `name`.
        frozen: Whether to keep the named model as it is. It then learns nothing, has no dropout, and keeps its
            BatchNorm statistics. The new layers that join an image model's frames still learn.
    """

    channels_last = True

    def __init__(
        self,
        video_shape: Sequence[int],
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        architecture: str | None = None,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        self.build(video_zoo.choose(name, pretrained, config, architecture), video_shape, frozen)

    def build(
        self,
        choice: video_zoo.Choice,
        shape: Sequence[int],
        frozen: bool,
        outputs: int | None = None,
        classes: Sequence[Any] = (),
    ) -> None:
        """With `outputs`, a video model keeps a last layer of that size, and its pooled vectors are scores."""
        self.choice, self.over_time = choice, None
        if choice.kind == "timm":
            self.image_encoder = TimmEncoder(
                shape[1:], str(choice.name), choice.pretrained, choice.config, pooling="own"
            )
        elif choice.kind == "torchvision":
            self.network: Any = video_zoo.build_torchvision(choice, outputs, classes)
        else:
            self.network = video_zoo.build_transformers(choice, shape, outputs, classes)
        is_of_frames = choice.kind in ("timm", "image")
        self.eval()
        try:
            with torch.no_grad():
                clip = torch.zeros(1, 1 if is_of_frames else shape[0], *shape[1:])
                self.size = self._encoded(clip).pooled.shape[1]
        except RuntimeError as error:
            problem = f"it takes no clips of {list(shape)}. See dataset.video_processor.frames and .size"
            raise ValueError(f"{problem}. ({error!s:.120})") from None
        self.train().freeze_if(frozen)
        if is_of_frames:
            if choice.kind == "timm":
                self.image_encoder.freeze_if(frozen)
            self.over_time = _OverTime(self.size, _MOTION_SIZE)
            self.size = self.over_time.size

    @staticmethod
    def data_needs(
        name: str | None = None, config: dict[str, Any] | None = None, architecture: str | None = None
    ) -> Needs:
        if (choice := video_zoo.choose(name, False, config, architecture)).kind != "timm":
            return {"video": video_zoo.usual_shape(choice)}
        TimmEncoder.check_arguments(str(choice.name), config)
        return _for_frames(TimmEncoder.data_needs(str(choice.name)))

    @staticmethod
    def checkpoint_decides(name: str, pretrained: bool = True, config: dict[str, Any] | None = None) -> dict[str, Any]:
        # The data needs of timm's models hold all that their weights want.
        if not (name and pretrained) or (choice := video_zoo.choose(name, True, config, None)).kind == "timm":
            return {}
        wanted = video_zoo.wanted_by_weights(choice)
        needs = _for_frames({"image": wanted}) if choice.kind == "image" else {"video": wanted}
        return {"name": name, "needs": needs, "arguments": {}}

    def forward(self, batch: Batch) -> Encoded:
        encoded = self._encoded(video := read(batch, "video"))
        return encoded if self.over_time is None else self.over_time(encoded, video.shape[1])

    def _encoded(self, video: Tensor) -> Encoded:
        """Return a row for each clip or, from an image model, for each frame."""
        if self.choice.kind == "timm":
            return encode(self.image_encoder, {"image": video.flatten(0, 1)})
        if self.choice.kind == "image":
            return _from_states(self.network(pixel_values=video.flatten(0, 1)).last_hidden_state)
        pooled = (
            self.network(video.transpose(1, 2)) if self.choice.kind == "torchvision" else self.network(video).logits
        )
        return from_tokens(pooled[:, None], pooled)

    def export_arguments(self) -> dict[str, Any]:
        if self.choice.kind in ("timm", "torchvision"):
            return {"name": None, "architecture": self.choice.name}
        return transformers_zoo.saved_config(self.network.config if self.choice.kind == "video" else self.choice.config)


def _from_states(states: Tensor) -> Encoded:
    """A transformer's patches form a square, and its class and register tokens stand before them."""
    if states.dim() == 4:
        return from_map(states, None)
    return from_tokens(states[:, -(math.isqrt(states.shape[1]) ** 2) :], states.mean(1))
