"""A model of transformers that scores each token."""

from typing import Any, Literal

import torch

from framework.contracts import Batch
from framework.models.encoders import unpadded
from framework.models.pretrained import transformers_zoo
from framework.models.transformers_model import TransformersModel


class TokenClassifier(TransformersModel):
    """Gives `scores` of each tag for each token, with any model that transformers has a head of that kind for.

    Args:
        packed: Whether a model that allows it, such as BERT or RoBERTa, computes no padding. `auto` does so on a CPU.
        classes: The tag of each output. The dataset fills it in.
    """

    def __init__(
        self,
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        packed: bool | Literal["auto"] = "auto",
        classes: list[str] | None = None,
        vocab_size: int | None = None,
        pad_id: int | None = None,
    ) -> None:
        self.classes = classes or []
        sizes: dict[str, Any] = {"num_classes": len(self.classes), "vocab_size": vocab_size, "pad_id": pad_id}
        super().__init__(name, "AutoModelForTokenClassification", pretrained, config, classes=classes, **sizes)
        own = self.network.config
        self.graph_safe = transformers_zoo.takes_whole_mask(own) and not own.is_encoder_decoder
        self.packed = packed and unpadded.prepare(self.network)

    @staticmethod
    def can_pack() -> bool:
        return True

    def forward(self, batch: Batch) -> dict[str, Any]:
        mask = batch["text_mask"]
        if self.packed and mask.is_cpu and not torch.compiler.is_compiling():  # A GPU would be asked for the lengths.
            return {"scores": unpadded.run_end_to_end(self.network, batch["input_ids"], mask)}
        return {"scores": super().forward(batch)["scores"].masked_fill(~mask[..., None], 0)}  # As when it is packed.

    def export_arguments(self) -> dict[str, Any]:
        return transformers_zoo.saved_config(self.network.config)
