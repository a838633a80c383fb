"""Ways to join a vector for each modality, most of them the image's and the text's. Each gives a vector of `size`."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

FusionName = Literal["concat", "product", "gated", "mlb", "mfb"]
_MFB_FACTORS = 5


class Concat(nn.Module):
    """One layer over both, side by side."""

    def __init__(self, image_size: int, text_size: int, size: int) -> None:
        super().__init__()
        self.layer = nn.Linear(image_size + text_size, size)

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        return self.layer(torch.cat([image, text], -1)).relu()


class Product(nn.Module):
    """Element by element, as in the first VQA baseline (Antol et al., 2015)."""

    def __init__(self, image_size: int, text_size: int, size: int) -> None:
        super().__init__()
        self.image, self.text = nn.Linear(image_size, size), nn.Linear(text_size, size)

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        return self.image(image).tanh() * self.text(text).tanh()


class Gated(Product):
    """The gated multimodal unit (Arevalo et al., 2017): both decide, for each element, which of them is heard."""

    def __init__(self, image_size: int, text_size: int, size: int) -> None:
        super().__init__(image_size, text_size, size)
        self.gate = nn.Linear(image_size + text_size, size)

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        gate = self.gate(torch.cat([image, text], -1)).sigmoid()
        return gate * self.image(image).tanh() + (1 - gate) * self.text(text).tanh()


class MLB(Product):
    """Low-rank bilinear pooling (Kim et al., 2017): a product, then a projection."""

    def __init__(self, image_size: int, text_size: int, size: int) -> None:
        super().__init__(image_size, text_size, size)
        self.projection = nn.Linear(size, size)

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        return self.projection(super().forward(image, text))


class MFB(Product):
    """Factorised bilinear pooling (Yu et al., 2017): a wide product, summed in groups, then power and L2 norms."""

    def __init__(self, image_size: int, text_size: int, size: int) -> None:
        super().__init__(image_size, text_size, size * _MFB_FACTORS)

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        pooled = (self.image(image) * self.text(text)).unflatten(-1, (-1, _MFB_FACTORS)).sum(-1).float()
        root = pooled * (pooled.abs() + 1e-2).rsqrt()  # The signed square root, but with a finite slope at 0.
        return nn.functional.normalize(root, dim=-1) * root.shape[-1] ** 0.5


class Joined(nn.Module):
    """Two layers over any number of vectors. Each is normalised first, or the largest would drown the others."""

    def __init__(self, sizes: Sequence[int], size: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(map(nn.LayerNorm, sizes))
        self.layers = nn.Sequential(nn.Linear(sum(sizes), size), nn.GELU(), nn.Linear(size, size), nn.GELU())

    def forward(self, vectors: Sequence[Tensor]) -> Any:
        return self.layers(torch.cat([norm(vector) for norm, vector in zip(self.norms, vectors, strict=True)], -1))


FUSIONS: dict[str, type[nn.Module]] = {"concat": Concat, "product": Product, "gated": Gated, "mlb": MLB, "mfb": MFB}
