"""Two images a sample. One network reads both, and layers of their own join what it has made of each."""

from collections.abc import Callable

import torch
from torch import Tensor

from framework.contracts import Batch
from framework.models.encoders.base import read
from framework.models.multimodal.fusions import Joined


class BothImages(Joined):
    """The two vectors lie side by side, so the layers know which image is the first."""

    def __init__(self, size: int) -> None:
        super().__init__([size, size], size)

    def pool(self, pooled_of: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """`pooled_of` gets one batch with a row for each image, in which a sample's text stands twice."""
        pairs = {name: (batch[name],) * 2 for name in ("input_ids", "text_mask") if name in batch}
        pairs["image"] = read(batch, "image"), read(batch, "image_pair")
        vectors = pooled_of({name: torch.stack(pair, 1).flatten(0, 1) for name, pair in pairs.items()})
        joined: Tensor = self(vectors.unflatten(0, (-1, 2)).unbind(1))
        return joined
