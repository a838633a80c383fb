"""A classifier, or any other model of `model=transformers`, in the format of transformers or peft."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.errors import ConfigError
from framework.inference.export.examples import example_samples
from framework.inference.export.hugging_face import TOLERANCE, HubExport, compare_tensors, refuse
from framework.inference.model import TrainedModel
from framework.models.pretrained.labels import last_layer
from framework.models.transformers_model import TransformersModel
from framework.step.forward import call_model
from framework.targets.scaling import SCALED, take_scale
from framework.tasks.common.hub_processors import save_processors
from framework.utils.imports import optional

_WITH_IMAGES = 2e-2  # The libraries' ways to resize differ by a grey level.
_PIPELINES = {
    ("ForSequenceClassification", "text"): "text-classification",
    ("ForImageClassification", "image"): "image-classification",
}


class ScoringExport(HubExport):
    def __init__(self, model: TrainedModel, format: str) -> None:
        super().__init__(model, format, TransformersModel)
        if model.info.get(SCALED):
            self._fold_scale()

    @torch.no_grad()
    def _fold_scale(self) -> None:
        """transformers has no place for the scale of a regression's targets, so the last layer takes it on."""
        model, head = self.model, last_layer(self.holder.network)
        if head is None or head.bias is None or model.module is not self.holder or model.part or not model.task.inputs:
            raise ConfigError(
                "The model predicts scaled targets, and has no last layer with a bias that could hold their scale. "
                "Use --format onnx, or train it with losses.regression.scale=false."
            )
        batch = model.batch(example_samples(model.task, 2, 5))
        expected = call_model(model.module, batch)["scores"]
        mean, deviation = take_scale(model.module)
        head.weight.mul_(deviation[:, None])
        head.bias.mul_(deviation).add_(mean)
        compare_tensors("scores", expected, call_model(model.module, batch)["scores"], TOLERANCE)

    def save_processors(self, folder: Path) -> None:
        save_processors(self.model.processors, self.holder.uses_attention_mask, folder)

    def describe(self, network: Any) -> None:
        info, config = self.model.info, network.config
        names = info.get("target_names") if info.get("real_targets") else info.get("classes")
        if isinstance(names, list) and len(names) == getattr(config, "num_labels", None):
            config.id2label = dict(enumerate(map(str, names)))
            config.label2id = {str(name): number for number, name in enumerate(names)}
        if info.get("real_targets"):
            config.problem_type = "regression"
        elif info.get("multi_label") or info.get("soft_targets"):
            config.problem_type = "multi_label_classification"
        elif names and len(names) > 1:
            config.problem_type = "single_label_classification"

    def take_answers(self) -> dict[str, Any]:
        model, names, class_name = self.model, list(self.model.processors), type(self.holder.network).__name__
        found = (task for (end, name), task in _PIPELINES.items() if class_name.endswith(end) and names == [name])
        self._pipeline = next(found, None)
        # The longer text is cut, as a user's may be. A dataset that recorded no inputs has no example.
        self._samples = [example_samples(model.task, 1, size)[0] for size in (3, 600)] if model.task.inputs else []
        self._batches = [model.batch([sample]) for sample in self._samples]
        self._outputs = [call_model(model.module, batch) for batch in self._batches]
        return {"task": self._pipeline, "generates": False, "inputs": list(model.task.inputs) if names else []}

    def compare(self, loaded: Any, folder: Path) -> None:
        for sample, batch, output in zip(self._samples, self._batches, self._outputs, strict=True):
            if self._pipeline:
                self._compare_piped(loaded, sample, output["scores"])
                continue
            _compare_inputs(sample, batch, folder)
            self.holder.network = loaded
            for name, found in call_model(self.model.module, batch).items():
                if isinstance(found, Tensor):
                    compare_tensors(name, output[name], found, TOLERANCE)

    def _compare_piped(self, pipeline: Any, sample: Mapping[str, Any], scores: Tensor) -> None:
        info, config = self.model.info, pipeline.model.config
        options: dict[str, Any] = {"top_k": scores.shape[1]} | ({"truncation": True} if "text" in sample else {})
        given = dict(sample) if "text" in sample else sample["image"]
        tolerance = TOLERANCE if "text" in sample else _WITH_IMAGES

        def piped(**more: Any) -> Tensor:
            by_name = {row["label"]: row["score"] for row in pipeline([given], **options, **more)[0]}
            return torch.tensor([[by_name[config.id2label[number]] for number in range(scores.shape[1])]])

        compare_tensors("scores", scores, piped(function_to_apply="none"), tolerance)
        if info.get("real_targets"):
            compare_tensors("predictions", scores, piped(), tolerance)
        elif scores.shape[1] > 1:
            chances = scores.sigmoid() if config.problem_type == "multi_label_classification" else scores.softmax(1)
            compare_tensors("probabilities", chances, piped(), tolerance * max(1, float(scores.abs().max())))


def _compare_inputs(sample: Mapping[str, Any], batch: Mapping[str, Any], folder: Path) -> None:
    library = optional("transformers")
    if "text" in sample:
        tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        found = tokenizer(sample["text"], sample.get("text_pair"), truncation=True).input_ids
        if found != batch["input_ids"][batch["text_mask"]].tolist():
            refuse(f"its tokenizer gives other tokens for {sample['text']!r:.80}")
    if "image" in sample and "image" in batch:
        pixels = library.AutoImageProcessor.from_pretrained(folder)(sample["image"], return_tensors="pt").pixel_values
        compare_tensors("pixels", batch["image"], pixels, _WITH_IMAGES)
