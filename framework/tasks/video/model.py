"""A classifier of clips that is chosen by one name."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.models.encoders.base import Encoder
from framework.models.pretrained import video_zoo
from framework.models.video import VideoEncoder


class VideoClassifier(VideoEncoder):
    """Classifies a clip with a video model of torchvision or transformers, or with an image model over its frames.

    A pretrained video classifier keeps its last layer if the dataset has its classes.

    Args:
        video_shape: The frames, channels, height and width of a clip. The dataset fills it in.
        num_classes: The number of classes. The dataset fills it in.
        name: A video model of torchvision, such as `r2plus1d_18`; an image model of timm, such as `resnet18.a1_in1k`;
            or a video or image model of transformers, on the hub or in a folder.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers, or arguments for the builder of torchvision or timm.
        architecture: A name of torchvision or timm, built without weights. A saved model has it in place of `name`.
        classes: The names of the classes, by which a pretrained head's rows are ordered. The dataset fills it in.
    """

    channels_last = True

    def __init__(
        self,
        video_shape: Sequence[int],
        num_classes: int,
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        architecture: str | None = None,
        classes: list[Any] | None = None,
    ) -> None:
        Encoder.__init__(self)
        self.build(
            video_zoo.choose(name, pretrained, config, architecture), video_shape, False, num_classes, classes or ()
        )
        self.head = nn.Identity() if self.over_time is None else nn.Linear(self.size, num_classes)

    @staticmethod
    def data_needs(
        name: str | None = None, config: dict[str, Any] | None = None, architecture: str | None = None
    ) -> Needs:
        return VideoEncoder.data_needs(name, config, architecture) | {"label": {}}

    @staticmethod
    def checkpoint_decides(name: str, pretrained: bool = True, config: dict[str, Any] | None = None) -> dict[str, Any]:
        decided = VideoEncoder.checkpoint_decides(name, pretrained, config)
        if decided and (order := video_zoo.classes_of(video_zoo.choose(name, True, config, None))):
            decided["needs"]["classes"] = {"order": order}
        return decided

    def forward(self, batch: Batch) -> dict[str, Tensor]:  # type: ignore[override]
        return {"scores": self.head(super().forward(batch).pooled)}
