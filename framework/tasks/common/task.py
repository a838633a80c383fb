"""The part of a task that reads inputs through the dataset's processors, or as tensors where it has none."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from framework.config.specs import public_path
from framework.contracts import Batch, Column, ColumnKind, Columns, Output
from framework.data.processors.audio import AudioProcessor
from framework.data.processors.base import collate
from framework.data.processors.image import ImageProcessor
from framework.data.processors.regions import RegionProcessor
from framework.data.processors.text import TextProcessor
from framework.data.processors.video import VideoProcessor
from framework.errors import ConfigError, SettingError, abridge, suggest
from framework.inference.export.examples import example_image, example_sound, example_text, example_video
from framework.inference.export.graph import FILES, save_graph
from framework.inference.export.scripts import write_example
from framework.inference.model import TrainedModel
from framework.inference.tensor_inputs import tensor_batch
from framework.targets.outputs import per_sample_outputs
from framework.tasks.common.companions import processor_settings
from framework.tasks.common.hub_export import ScoringExport
from framework.tasks.common.script_check import check_script
from framework.utils.files import write_json

_KINDS: dict[str, ColumnKind] = {"text": "text", "image": "image", "audio": "audio", "video": "video"}
_LENGTHS = {
    **dict.fromkeys(("input_ids", "text_mask", "token_type_ids"), "tokens"),
    **dict.fromkeys(("features", "boxes", "region_mask"), "regions"),
    **dict.fromkeys(("audio", "audio_mask"), "frames"),
}
_LARGEST_INPUT = 2**28  # Elements.


class ScoringTask:
    """A subclass says what the model's `scores` mean."""

    script_functions: str | None = None  # A template with further functions for an export's example.py.

    def __init__(
        self,
        info: dict[str, Any],
        processors: dict[str, Any] | None = None,
        tensor_inputs: dict[str, Any] | None = None,
    ) -> None:
        self.facts, self.processors, self._tensor_inputs = info, processors or {}, tensor_inputs or {}
        self._reads_pairs = bool(getattr(self.processors.get("text"), "pairs", False))
        self._reads_two_images = bool(info.get("image_pairs"))

    def export_arguments(self) -> dict[str, Any]:
        return {}  # `model/` holds all three arguments by themselves.

    @property
    def columns(self) -> dict[str, Column]:
        columns = {name: Column(_KINDS.get(name, "file")) for name in self.processors}
        if self._reads_pairs:
            columns["text_pair"] = Column("text")
        if self._reads_two_images:
            columns["image_pair"] = Column("image")
        return columns or dict.fromkeys(self._tensor_inputs, Column("json"))

    def meaning(self, scores: Any) -> dict[str, Any]:
        """Return the columns that a prediction has beside the model's own outputs."""
        raise NotImplementedError

    def describe(self, targets: Any) -> dict[str, Any]:
        """Return the columns that say what was right. They are empty for targets of another shape."""
        raise NotImplementedError

    def check_model(self, model: nn.Module) -> None:
        """A model of the user's gets both images, and may do with them what it likes."""
        is_shipped = public_path(type(model)).startswith("framework.")
        if self._reads_two_images and is_shipped and not getattr(model, "reads_image_pairs", False):
            remedy = "Choose model=image_only or, with a text, model=vilt or model=concat."
            raise SettingError("model", f"reads one image, and each sample has two. {remedy}")

    def decode(self, output: Output, batch: Batch) -> Columns:
        outputs = per_sample_outputs(output, len(batch["id"]))
        return self.meaning(outputs.get("scores")) | outputs

    def truth(self, batch: Batch) -> Columns:
        return self.describe(per_sample_outputs({"targets": batch.get("targets")}, len(batch["id"])).get("targets"))

    def make_batch(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        for number, sample in enumerate(samples):
            if sample.keys() != samples[0].keys():
                raise ConfigError(f"Sample {number} has {abridge(sample)}, and sample 0 has {abridge(samples[0])}.")
        if self._tensor_inputs:
            return tensor_batch(samples, self._tensor_inputs)
        return collate([self._item(sample) for sample in samples], self.processors.values())

    def predict(self, model: TrainedModel, samples: Sequence[Mapping[str, Any]]) -> Columns:
        """A model may do without some of its inputs, so a missing one is blamed only once the model has failed."""
        batch = model.batch(samples)
        try:
            output = model.run(batch)
        except (ConfigError, KeyError):
            if missing := self.columns.keys() - samples[0].keys():
                raise ConfigError(f"The model needs {' and '.join(sorted(missing))} as well.") from None
            raise
        return self.decode(output, {"id": samples})

    def example(self, size: int) -> dict[str, Any]:
        if not self.columns:
            raise ConfigError(
                "The model's dataset saved no processors(), and its run recorded no inputs that are tensors. "
                "Export load_model(RUN).module yourself, with an input of your own."
            )
        if not self.processors:
            return {name: _example_tensor(**about) for name, about in self._tensor_inputs.items()}
        return {name: self._example_input(name, size) for name in self.columns}

    def export(self, model: TrainedModel, format: str, folder: Path) -> str:
        if format not in FILES:
            return ScoringExport(model, format).save(folder)
        is_recurrent = any(isinstance(part, nn.RNNBase) for part in model.module.modules())
        if format == "torch" and "text" in self.processors and is_recurrent:
            raise ConfigError("torch.export fixes the length of the text that an LSTM reads. Use --format onnx.")
        graph = save_graph(model, format, folder, _LENGTHS if self.processors else None, only="scores")
        settings = self.script_settings(folder)
        write_json(folder / "preprocessing.json", graph.description | settings)
        if names := self.facts.get("target_names") or self.facts.get("classes"):
            write_json(folder / "classes.json", names)
        made = set(settings) if self.script_reads(settings) else set()
        values = {
            "file": graph.file,
            "made": made,
            "functions": self.script_functions,
            "pairs": "text" in made and self._reads_pairs,
            "two_images": "image" in made and self._reads_two_images,
            "has_tokenizer": (folder / "tokenizer.json").exists(),
            "has_names": bool(names) and graph.outputs == ["scores"],
            "kind": "real" if self.facts.get("real_targets") else "several" if self.facts.get("multi_label") else "one",
        }
        write_example("tasks/common/example.py.template", values, folder)
        if not made:
            return graph.note
        with torch.no_grad():
            check_script(model, self.script_arguments, graph.outputs, folder)
        return f"{graph.note}\nFrom raw input, its example.py answers as predict does."

    def script_settings(self, folder: Path) -> dict[str, Any]:
        return {name: processor_settings(processor, folder) for name, processor in self.processors.items()}

    def script_reads(self, settings: Mapping[str, Any]) -> bool:
        """Whether an export's example.py can make all inputs from raw ones."""
        known = {"text": TextProcessor} | (
            {"video": VideoProcessor} if "video" in settings else {"image": ImageProcessor}
        )
        return all(
            type(own) is known.get(name) and "steps" not in settings[name] for name, own in self.processors.items()
        )

    def script_arguments(self, sample: Mapping[str, Any]) -> list[str]:
        return [sample[name] for name in ("image", "image_pair", "video", "text", "text_pair") if name in sample]

    def _item(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        if not self.processors:
            raise ConfigError("The model's dataset saved no processors(). Call its `module` yourself instead.")
        if not sample:
            raise ConfigError(f"Give the model its input: {' and '.join(self.processors)}.")
        if self._reads_pairs:  # The text processor takes both at once.
            if not {"text", "text_pair"} <= sample.keys():
                raise ConfigError("The model was trained on pairs of texts. Give it both text and text_pair.")
            others = {name: value for name, value in sample.items() if name != "text_pair"}
            sample = others | {"text": (sample["text"], sample["text_pair"])}
        if self._reads_two_images and not {"image", "image_pair"} <= sample.keys():
            raise ConfigError("The model was trained on pairs of images. Give it both image and image_pair.")
        if unknown := sorted(sample.keys() - self.columns.keys()):
            raise ConfigError(f"The model takes no {unknown[0]}. {suggest(unknown[0], self.columns)}")
        item = {"image_pair": self.processors["image"](sample["image_pair"])["image"]} if self._reads_two_images else {}
        for name in (name for name in sample if name in self.processors):
            item |= self.processors[name](sample[name])
        return item

    def _example_input(self, name: str, size: int) -> Any:
        processor = self.processors.get(name)
        if isinstance(processor, ImageProcessor) or name in ("image", "image_pair"):
            return example_image()
        if isinstance(processor, TextProcessor) or name in ("text", "text_pair"):
            return example_text(size, self.facts.get("words"))
        if isinstance(processor, RegionProcessor):
            return {"features": np.random.randn(size, self.facts["feature_size"]), "boxes": np.random.rand(size, 4)}
        if isinstance(processor, AudioProcessor):
            return example_sound(size)
        if isinstance(processor, VideoProcessor):
            return example_video(size)
        raise ConfigError(f"No example of '{name}' can be made, so export load_model(RUN).module yourself.")


def _example_tensor(shape: list[int], dtype: str) -> torch.Tensor:
    """Whole numbers are 0 or 1, which any embedding has."""
    if np.prod(shape, dtype=float) > _LARGEST_INPUT:
        raise ConfigError(f"The model's input of {shape} is too large to make an example of.")
    values = np.random.random(shape) if "float" in dtype else np.random.randint(0, 2, shape)
    return torch.tensor(values).to(getattr(torch, dtype))


def without(predictions: Columns, *names: str) -> dict[str, Any]:
    return {name: values for name, values in predictions.items() if name not in names}
