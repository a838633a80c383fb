"""Generated inputs, with which a model is traced and its export checked."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from framework.data.processors.audio import AudioProcessor
from framework.data.processors.image import ImageProcessor
from framework.data.processors.regions import RegionProcessor
from framework.data.processors.text import TextProcessor
from framework.errors import ConfigError
from framework.inference.model import TrainedModel
from framework.targets.kinds import info_of
from framework.tasks.common.text_pairs import reads_pairs
from framework.tasks.tabular.column import Column

_WORDS = ["the", "red", "card", "is", "not", "what", "my", "small", "house", "and", "a", "dog"]
_LARGEST_INPUT = 2**28  # Elements.


def example_batch(model: TrainedModel, task: str | None, samples: int, length: int) -> dict[Any, Any]:
    return model._batch(example_samples(model, task, samples, length), task)


def example_samples(model: TrainedModel, task: str | None, samples: int, length: int) -> list[dict[str, Any]]:
    """The first sample has `length` words, regions or tenths of a second. The others have fewer, and get padded."""
    draw, info = np.random.default_rng([samples, length]), info_of(model.info, task)
    lengths = [length, *draw.integers(1, length + 1, samples - 1).tolist()]
    processors = model._processors_of(task)
    if not processors and not model._tensor_inputs:
        raise ConfigError(
            "The model's dataset saved no processors(), and its run recorded no inputs that are tensors. "
            "Export load_model(RUN).module yourself, with an input of your own."
        )

    def sample(length: int) -> dict[str, Any]:
        if "row" in processors:
            return {column.name: _cell(column, draw, length) for column in processors["row"].columns}
        own = {name: _input(name, processor, info, draw, length) for name, processor in processors.items()}
        if reads_pairs(processors):
            own["text_pair"] = _input("text", processors["text"], info, draw, length)
        return own or {name: _tensor(draw, **about) for name, about in model._tensor_inputs.items()}

    return [sample(length) for length in lengths]


def example_image() -> Image.Image:
    return _image(np.random.default_rng(0))


def _input(name: str, processor: Any, info: Mapping[str, Any], draw: np.random.Generator, length: int) -> Any:
    if isinstance(processor, ImageProcessor) or name == "image":
        return _image(draw)
    if isinstance(processor, TextProcessor) or name == "text":
        return " ".join(draw.choice((info.get("words") or _WORDS)[:1000], length))
    if isinstance(processor, RegionProcessor):
        return {"features": draw.normal(size=(length, info["feature_size"])), "boxes": draw.random((length, 4))}
    if isinstance(processor, AudioProcessor):
        return _sound(draw, length)
    raise ConfigError(f"No example of '{name}' can be made, so export load_model(RUN).module yourself.")


def _cell(column: Column, draw: np.random.Generator, length: int) -> Any:
    match column.kind:
        case "number":
            if draw.random() < 0.1:
                return None
            value = column.centres[0] + column.scales[0] * draw.normal()
            return f"{value:.4%}".replace(".", column.decimal) if column.unit == "%" else value
        case "date":
            return f"20{draw.integers(10, 30)}-0{draw.integers(1, 10)}-{draw.integers(13, 29)}"
        case "category":
            return str(draw.choice([*column.values, ""]))
        case "text":
            return " ".join(draw.choice(_WORDS, length))
    return _image(draw) if column.kind == "image" else _sound(draw, length)


def _image(draw: np.random.Generator) -> Image.Image:
    return Image.fromarray(draw.integers(0, 256, (6, 6, 3), np.uint8)).resize((96, 96))


def _sound(draw: np.random.Generator, length: int) -> tuple[Any, int]:
    return draw.uniform(-0.5, 0.5, 1600 * length), 16_000


def _tensor(draw: np.random.Generator, shape: list[int], dtype: str) -> torch.Tensor:
    """Whole numbers are 0 or 1, which any embedding has."""
    if np.prod(shape, dtype=float) > _LARGEST_INPUT:
        raise ConfigError(f"The model's input of {shape} is too large to make an example of.")
    values = draw.random(shape) if "float" in dtype else draw.integers(0, 2, shape)
    return torch.tensor(values).to(getattr(torch, dtype))
