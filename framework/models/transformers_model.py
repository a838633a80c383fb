"""Any model of transformers, as it is."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.errors import ConfigError, SettingError, abridge, suggest
from framework.models.pretrained import images, labels, texts, transformers_zoo
from framework.utils.pretrained import fetching

_INPUTS = {"text_mask": "attention_mask", "image": "pixel_values"}
_INPUTS |= {"features": "visual_embeds", "region_mask": "visual_attention_mask"}
_GRAPH_SAFE_FOR_IMAGES = ("convnext", "deit", "dinov2", "resnet", "vit")
_OUTPUTS = {"logits": "scores", "image_embeds": "image_embeds", "text_embeds": "text_embeds"}


class TransformersModel(nn.Module):
    """Runs any model of transformers. It gets those entries of a batch that its `forward` names.

    Args:
        name: The model on the hub or in a folder. Without it, a new model of `config.model_type` is built.
        model_class: The class of transformers that builds it.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers, such as `{num_hidden_layers: 2}`.
        inputs: Further entries of the batch to pass on, as `{our name: the model's argument}`.
        outputs: Further outputs to keep beside the logits and embeddings, as `{the model's name: our name}`.
        num_classes: The number of classes. The dataset fills it in.
        vocab_size: The size of the tokenizer's vocabulary. The dataset fills it in.
        pad_id: The id of the padding token. The dataset fills it in.
        classes: The names of the classes, by which a pretrained head's rows are ordered. The dataset fills it in.
        attention_mask: Whether the model gets a mask of the padding. SigLIP was trained without one.
        text_pairs: Whether a sample has two texts. The dataset fills it in.
        image_pairs: Whether a sample has two images, as `ViltForImagesAndTextClassification` takes them. The dataset
            fills it in.
    """

    accepts_lora = True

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
        classes: list[Any] | None = None,
        attention_mask: bool = True,
        text_pairs: bool = False,
        image_pairs: bool = False,
    ) -> None:
        super().__init__()
        self.check_arguments(name, model_class, config)
        given = transformers_zoo.make_config(name, config, {"vocab_size": vocab_size, "pad_token_id": pad_id})
        is_open = not {"num_labels", "transformers_version"} & set(config or {})  # A saved config knows.
        is_reranker = text_pairs and is_open and (given.num_labels, num_classes) == (1, 2)
        is_reranker &= model_class.endswith("ForSequenceClassification")
        if num_classes and is_open and not is_reranker:
            given.num_labels = num_classes
        self.reads_image_pairs = image_pairs and model_class == "ViltForImagesAndTextClassification"
        if self.reads_image_pairs:
            given.num_images, given.modality_type_vocab_size = 2, 3
        if pad_id is not None and getattr(given, "pad_token_id", 0) is None:
            given.pad_token_id = pad_id  # GPT-2 has none, and needs it to find where a text ends.
        self.network = transformers_zoo.build(model_class, name, given, pretrained)
        if is_reranker:
            labels.widen_head(self.network)
        if pad_id is not None and hasattr(self.network, "score"):
            self.network.config.pad_token_id = pad_id  # A causal classifier reads the last token that is not this one.
        if name and pretrained and classes and "id2label" not in (config or {}):
            labels.match_head(self.network, name, classes)
        self._named_inputs, self._named_outputs, self.uses_attention_mask = inputs or {}, outputs or {}, attention_mask
        self._inputs, self._outputs = _INPUTS | self._named_inputs, _OUTPUTS | self._named_outputs
        self._accepted = {*inspect.signature(self.network.forward).parameters, *self._named_inputs.values()}
        self._accepted -= set() if attention_mask else {"attention_mask"}
        _refuse_unknown_inputs(self.network, self._named_inputs)
        is_known = transformers_zoo.takes_whole_mask(given) or given.model_type in _GRAPH_SAFE_FOR_IMAGES
        self.graph_safe = is_known and not given.is_encoder_decoder and type(self).forward is TransformersModel.forward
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

    @staticmethod
    def checkpoint_decides(name: str, pretrained: bool = True, config: dict[str, Any] | None = None) -> dict[str, Any]:
        if not (name and pretrained):
            return {}
        given, reads = transformers_zoo.make_config(name, config, {}), TransformersModel.data_needs(name, config)
        needs: Needs = {"classes": {"order": order}} if (order := labels.names_of(given)) else {}
        if order and given.problem_type == "multi_label_classification":
            needs["classes"]["role"] = "labels"
        arguments = {}
        if "image" in reads or given.model_type == "timm_wrapper":
            needs["image"] = images.of_transformers(name, given)
        if "text" in reads:
            needs["text"] = texts.padding_of(given)
            arguments = {"attention_mask": False} if texts.is_read_at_full_length(given) else {}
        return {"name": name, "needs": needs, "arguments": arguments}

    @property
    def loss_arguments(self) -> dict[str, float]:
        """Give the temperature and bias with which the loss of a model such as CLIP or SigLIP starts."""
        found = {name: getattr(self.network, name, None) for name in ("logit_scale", "logit_bias")}
        own = {
            name: item.detach() for name, item in found.items() if isinstance(item, nn.Parameter) and not item.is_meta
        }
        temperature = {"temperature": float((-own.pop("logit_scale")).exp())} if "logit_scale" in own else {}
        return temperature | {name: float(value) for name, value in own.items()}

    def forward(self, batch: Batch) -> dict[str, Any]:
        # A prediction has no targets, and a mixture's tasks differ in their entries.
        is_complete = self.training and "task" not in batch
        if is_complete and (key := next((key for key in self._named_inputs if key not in batch), None)):
            raise SettingError(f"model.inputs.{key}", f"the batch has no '{key}'. {suggest(key, batch)}")
        renamed = {self._inputs.get(key, key): value for key, value in batch.items()}
        if self.reads_image_pairs:
            renamed["pixel_values"] = torch.stack([batch["image"], batch["image_pair"]], 1)
        if isinstance(mask := renamed.get("attention_mask"), Tensor) and mask.dtype == torch.bool and mask.dim() == 2:
            renamed["attention_mask"] = transformers_zoo.attention_mask(self.network, mask)
        elif mask is None and self.graph_safe and (ids := renamed.get("input_ids")) is not None and not ids.is_cpu:
            # Given none, the library makes a mask only while a graph is recorded, and takes another kernel for it.
            renamed["attention_mask"] = transformers_zoo.attention_mask(self.network, torch.ones_like(ids).bool())
        output = self.network(**{key: value for key, value in renamed.items() if key in self._accepted})
        if is_complete and (key := next((key for key in self._named_outputs if key not in output), None)):
            raise SettingError(f"model.outputs.{key}", f"the model gives no '{key}'. {suggest(key, output)}")
        if not (kept := {ours: output[theirs] for theirs, ours in self._outputs.items() if theirs in output}):
            raise ConfigError(f"model.outputs: the model gives {abridge(output)}. Name one, or another model_class.")
        return kept

    def export_arguments(self) -> dict[str, Any]:
        return transformers_zoo.saved_config(self.network.config) | {"attention_mask": self.uses_attention_mask}


def _refuse_unknown_inputs(network: nn.Module, inputs: dict[str, str]) -> None:
    """The library's models take any keyword, and ignore most."""
    forwards = {type(module).forward for module in network.modules()} if inputs else ()
    known = {name for forward in forwards for name in inspect.signature(forward).parameters}
    known |= transformers_zoo.library().utils.TransformersKwargs.__annotations__.keys()
    for ours, theirs in inputs.items():
        if theirs not in known:
            advice = suggest(theirs, inspect.signature(network.forward).parameters)
            raise SettingError(f"model.inputs.{ours}", f"{type(network).__name__} takes no '{theirs}'. {advice}")


def _statistics(name: str) -> dict[str, Any]:
    """Return the images' mean and deviation, for a model that takes only its architecture from a checkpoint."""
    try:
        with fetching(name) as transformers:
            known, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    except ConfigError:
        return {}
    return {key: known[f"image_{key}"] for key in ("mean", "std") if isinstance(known.get(f"image_{key}"), list)}
