"""Any model of transformers, as it is."""

import inspect
from typing import Any

from torch import nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.errors import ConfigError, abridge
from framework.models import transformers_zoo
from framework.utils.pretrained import fetching

_INPUTS = {"text_mask": "attention_mask", "image": "pixel_values"}
_INPUTS |= {"features": "visual_embeds", "region_mask": "visual_attention_mask"}
_OUTPUTS = {"logits": "scores", "image_embeds": "image_embeds", "text_embeds": "text_embeds"}


class TransformersModel(nn.Module):
    """`model_class` of `name`. It gets those entries of a batch that its `forward` names.

    `inputs` renames further entries, as {ours: theirs}. `outputs` names further ones to keep, as {theirs: ours}.
    """

    def __init__(
        self,
        name: str | None = None,
        model_class: str = "AutoModelForSequenceClassification",
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        inputs: dict[str, str] | None = None,
        outputs: dict[str, str] | None = None,
        num_classes: int | None = None,
        vocab_size: int | None = None,
        pad_id: int | None = None,
    ) -> None:
        super().__init__()
        self.check_arguments(name, model_class, config)
        given = transformers_zoo.make_config(name, config, {"vocab_size": vocab_size, "pad_token_id": pad_id})
        if num_classes and "num_labels" not in (config or {}):
            given.num_labels = num_classes
        if pad_id is not None and getattr(given, "pad_token_id", 0) is None:
            given.pad_token_id = pad_id  # GPT-2 has none, and needs it to find where a text ends.
        self.network = transformers_zoo.build(model_class, name, given, pretrained)
        self._inputs, self._outputs = _INPUTS | (inputs or {}), _OUTPUTS | (outputs or {})
        self._accepted = {*inspect.signature(self.network.forward).parameters, *(inputs or {}).values()}
        if "input_ids" in self._accepted:
            transformers_zoo.check_vocabulary(self.network, vocab_size)

    @staticmethod
    def check_arguments(
        name: str | None = None, model_class: str = "AutoModel", config: dict[str, Any] | None = None
    ) -> None:
        transformers_zoo.model_class(model_class)
        if not name and "model_type" not in (config or {}):
            raise ValueError("it needs a name or, for a new model, config.model_type.")

    @staticmethod
    def data_needs(name: str | None = None, config: dict[str, Any] | None = None) -> Needs:
        given = transformers_zoo.make_config(name, config, {})
        needs: Needs = {}
        if hasattr(given.get_text_config(), "vocab_size"):
            needs |= transformers_zoo.text_needs(name, config, {})
        vision = getattr(given, "vision_config", given)
        if hasattr(given, "visual_embedding_dim"):
            needs["features"] = {}
        elif hasattr(vision, "num_channels") or hasattr(vision, "image_size"):
            size = getattr(vision, "image_size", None)
            needs["image"] = ({"size": size} if isinstance(size, int) else {}) | (_statistics(name) if name else {})
        return needs

    def forward(self, batch: Batch) -> dict[str, Any]:
        renamed = {self._inputs.get(key, key): value for key, value in batch.items()}
        output = self.network(**{key: value for key, value in renamed.items() if key in self._accepted})
        if not (kept := {ours: output[theirs] for theirs, ours in self._outputs.items() if theirs in output}):
            raise ConfigError(f"model.outputs: the model gives {abridge(output)}. Name one, or another model_class.")
        return kept

    def export_arguments(self) -> dict[str, Any]:
        return transformers_zoo.saved_config(self.network.config)


def _statistics(name: str) -> dict[str, Any]:
    """What the pretrained model's images were normalised with, if it says."""
    try:
        with fetching(name) as transformers:
            known, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    except ConfigError:
        return {}
    return {key: known[f"image_{key}"] for key in ("mean", "std") if isinstance(known.get(f"image_{key}"), list)}
