"""Models that see one vector for each modality."""

import copy
from functools import partial

from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.models.base import ENCODERS, Composed, encode, encode_pooled, size_of, words_of
from framework.models.heads import HeadMap, Heads, MaskedLanguageHead, States
from framework.models.multimodal.fusions import FUSIONS, FusionName, Joined
from framework.models.multimodal.image_pairs import BothImages


class Unimodal(Composed):
    """Puts heads on one encoder. Give exactly one of the three encoders.

    Args:
        heads: The heads by name. Each turns the model's features into outputs, and `null` removes one.
        image_encoder: The encoder of images.
        text_encoder: The encoder of texts.
        audio_encoder: The encoder of sounds.
        image_pairs: Whether a sample has two images. The dataset fills it in.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        heads: HeadMap,
        image_encoder: nn.Module | None = None,
        text_encoder: nn.Module | None = None,
        audio_encoder: nn.Module | None = None,
        image_pairs: bool = False,
    ) -> None:
        super().__init__()
        if [image_encoder, text_encoder, audio_encoder].count(None) != 2:
            raise ValueError("it takes one of image_encoder, text_encoder and audio_encoder.")
        self.image_encoder, self.text_encoder, self.audio_encoder = image_encoder, text_encoder, audio_encoder
        self.heads = Heads(heads, size_of(self._encoder), words_of(text_encoder) if text_encoder else None)
        self.reads_image_pairs = image_pairs
        self.both_images = BothImages(size_of(image_encoder)) if image_pairs else None
        self.reads_pooled = not any(isinstance(head, MaskedLanguageHead) for head in self.heads.values())
        self._declare()

    @property
    def _encoder(self) -> nn.Module:
        return next(part for part in (self.image_encoder, self.text_encoder, self.audio_encoder) if part is not None)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if self.both_images:
            return self.heads(States(self.both_images.pool(partial(encode_pooled, self._encoder), batch)), batch)
        if getattr(self._encoder, "precomputed", None):
            return self.heads(States(encode_pooled(self._encoder, batch)), batch)
        encoded = encode(self._encoder, batch)
        return self.heads(States(encoded.pooled, encoded.tokens), batch)


class Fused(Composed):
    """Joins the pooled vectors of an image and a text.

    Args:
        image_encoder: The encoder of images.
        text_encoder: The encoder of texts.
        heads: The heads by name. Each turns the model's features into outputs, and `null` removes one.
        fusion: How the two vectors are joined.
        size: The size of the joined vector.
        image_pairs: Whether a sample has two images. The dataset fills it in.
    """

    graph_safe = channels_last = True
    reads_pooled = True

    def __init__(
        self,
        image_encoder: nn.Module,
        text_encoder: nn.Module,
        heads: HeadMap,
        fusion: FusionName = "concat",
        size: PositiveInt = 512,
        image_pairs: bool = False,
    ) -> None:
        super().__init__()
        self.image_encoder, self.text_encoder = image_encoder, text_encoder
        # Encoders differ widely in the scale of their outputs, and the larger would drown the other.
        self.image_norm, self.text_norm = nn.LayerNorm(size_of(image_encoder)), nn.LayerNorm(size_of(text_encoder))
        self.fusion = FUSIONS[fusion](size_of(image_encoder), size_of(text_encoder), size)
        self.heads = Heads(heads, size)
        self.reads_image_pairs = image_pairs
        self.both_images = BothImages(size_of(image_encoder)) if image_pairs else None
        self._declare()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        look = partial(encode_pooled, self.image_encoder)
        image = self.both_images.pool(look, batch) if self.both_images else look(batch)
        text = encode_pooled(self.text_encoder, batch)
        return self.heads(States(self.fusion(self.image_norm(image), self.text_norm(text))), batch)


class LateFusion(Composed):
    """Gives the image and the text heads of their own, and averages their scores.

    Args:
        image_encoder: The encoder of images.
        text_encoder: The encoder of texts.
        heads: The heads by name. Each turns the model's features into outputs, and `null` removes one.
    """

    graph_safe = channels_last = True
    reads_pooled = True

    def __init__(self, image_encoder: nn.Module, text_encoder: nn.Module, heads: HeadMap) -> None:
        super().__init__()
        self.image_encoder, self.text_encoder = image_encoder, text_encoder
        self.text_heads = Heads(copy.deepcopy(dict(heads)), size_of(text_encoder))
        self.heads = Heads(heads, size_of(image_encoder))
        self._declare()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        image = self.heads(States(encode_pooled(self.image_encoder, batch)), batch)
        text = self.text_heads(States(encode_pooled(self.text_encoder, batch)), batch)
        return {name: (image[name] + text[name]) / 2 for name in image}


class Tabular(Composed):
    """Encodes a row's numbers and categories, and joins them with its text, image, sound and video.

    Any of the encoders may be left out, also that of the numbers.

    Args:
        heads: The heads by name. Each turns the model's features into outputs, and `null` removes one.
        table_encoder: The encoder of numbers and categories.
        text_encoder: The encoder of texts.
        image_encoder: The encoder of images.
        audio_encoder: The encoder of sounds.
        size: The size of the joined vector, where there are several encoders.
        video_encoder: The encoder of clips.
    """

    graph_safe = channels_last = True
    reads_pooled = True

    def __init__(
        self,
        heads: HeadMap,
        table_encoder: nn.Module | None = None,
        text_encoder: nn.Module | None = None,
        image_encoder: nn.Module | None = None,
        audio_encoder: nn.Module | None = None,
        size: PositiveInt = 256,
        video_encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.table_encoder, self.text_encoder = table_encoder, text_encoder
        self.image_encoder, self.audio_encoder, self.video_encoder = image_encoder, audio_encoder, video_encoder
        if not (sizes := list(map(size_of, self._encoders))):
            raise ValueError("it needs an encoder.")
        self.fusion = Joined(sizes, size) if len(sizes) > 1 else None
        self.heads = Heads(heads, size if self.fusion else sizes[0])
        self._declare()

    @property
    def _encoders(self) -> list[nn.Module]:
        return [encoder for name in ENCODERS if (encoder := getattr(self, name)) is not None]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        vectors = [encode_pooled(encoder, batch) for encoder in self._encoders]
        return self.heads(States(self.fusion(vectors) if self.fusion else vectors[0]), batch)


class DualEncoder(Composed):
    """Gives `image_embeds` and `text_embeds` of length 1 in one space, as CLIP does (Radford et al., 2021).

    Either input may be left out. With both, it gives their `similarity`, and any heads see their product.

    Args:
        image_encoder: The encoder of images.
        text_encoder: The encoder of texts.
        heads: The heads by name. Each turns the model's features into outputs, and `null` removes one.
        size: The size of an embedding.
    """

    graph_safe = channels_last = True
    reads_pooled = True

    def __init__(
        self, image_encoder: nn.Module, text_encoder: nn.Module, heads: HeadMap | None = None, size: PositiveInt = 256
    ) -> None:
        super().__init__()
        self.image_encoder, self.text_encoder = image_encoder, text_encoder
        self.image_projection = nn.Linear(size_of(image_encoder), size)
        self.text_projection = nn.Linear(size_of(text_encoder), size)
        self.heads = Heads(heads or {}, size)
        self._declare()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        has_text, has_image = "input_ids" in batch, "image" in batch or "features" in batch or "video" in batch
        output = {}
        if has_image or not has_text:
            output["image_embeds"] = _unit(self.image_projection(encode_pooled(self.image_encoder, batch)))
        if has_text:
            output["text_embeds"] = _unit(self.text_projection(encode_pooled(self.text_encoder, batch)))
        if has_image and has_text:
            product = output["image_embeds"] * output["text_embeds"]
            output |= {"similarity": product.sum(1), **self.heads(States(product * product.shape[1]), batch)}
        return output


def _unit(vectors: Tensor) -> Tensor:
    return nn.functional.normalize(vectors.float(), dim=1)
