"""What lies beside an exported graph: how its inputs are made, what its scores stand for, and an example."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from framework.data.processors import tokenizers
from framework.data.processors.image import ImageProcessor
from framework.data.processors.text import TextProcessor
from framework.inference.model import TrainedModel
from framework.targets.kinds import info_of
from framework.tasks.common.text_pairs import reads_pairs
from framework.tasks.tabular.processor import CLIP, TableProcessor
from framework.utils.files import plain, write_json, write_text
from framework.utils.imports import optional


def write_companions(
    model: TrainedModel,
    task: str | None,
    file: str,
    inputs: Mapping[str, Tensor],
    lengths: Mapping[str, str],
    outputs: list[str],
    folder: Path,
) -> set[str]:
    """Return the inputs that the example makes from raw ones."""
    info, processors = info_of(model.info, task), model._processors_of(task)
    settings = {name: _settings(processor, folder) for name, processor in processors.items()}
    shapes = {name: _described(value, lengths.get(name)) for name, value in inputs.items()}
    write_json(folder / "preprocessing.json", {"inputs": shapes, "outputs": outputs, **settings})
    if names := info.get("target_names") or info.get("classes"):
        write_json(folder / "classes.json", names)
    np.savez(folder / "example_inputs.npz", **{name: value[:1].numpy() for name, value in inputs.items()})  # type: ignore[arg-type]
    made = {name for name, own in settings.items() if _example_makes(name, own, processors[name])}
    made = made if made == settings.keys() and ("row" not in made or len(made) == 1) else set()
    values = {
        "file": file,
        "made": made,
        "pairs": "text" in made and reads_pairs(processors),
        "has_tokenizer": (folder / "tokenizer.json").exists(),
        "has_names": bool(names) and outputs == ["scores"],
        "kind": "real" if info.get("real_targets") else "several" if info.get("multi_label") else "one",
    }
    write_text(folder / "example.py", rendered("example.py.template", values))
    return made


def rendered(template: str, values: Mapping[str, Any]) -> str:
    """A script. No value may hold a user's text, which stays in the JSON files."""
    scripts = Environment(
        loader=PackageLoader(__package__, "."), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return scripts.get_template(template).render(values).rstrip() + "\n"


def _described(example: Tensor, length: str | None) -> dict[str, Any]:
    free = ["batch", *filter(None, [length])]
    return {"dtype": str(example.dtype).removeprefix("torch."), "shape": [*free, *example.shape[len(free) :]]}


def _example_makes(name: str, settings: Mapping[str, Any], processor: Any) -> bool:
    if type(processor) is TableProcessor:
        return all(column.kind in ("number", "category") for column in processor.columns)
    return (name, type(processor)) in (("text", TextProcessor), ("image", ImageProcessor)) and "steps" not in settings


def _settings(processor: Any, folder: Path) -> dict[str, Any]:
    if type(processor) is ImageProcessor:
        return image_settings(processor)
    if type(processor) is TextProcessor:
        return _text_settings(processor, folder)
    own: dict[str, Any] = plain(processor.export_arguments()) if hasattr(processor, "export_arguments") else {}
    return own | ({"clip": CLIP} if type(processor) is TableProcessor else {})


def image_settings(processor: ImageProcessor) -> dict[str, Any]:
    """In Pillow's terms where they can say it, and otherwise as steps of torchvision's transforms.v2."""
    saved = processor.export_arguments()
    common = {"mean": saved["mean"], "std": saved["std"], "grey": processor.shape[0] == 1}
    common["draft_side"] = 2 * side if saved["draft"] and (side := processor.side_needed(False)) else None
    if preset := saved["preset"]:
        return common | {key: preset[key] for key in ("resize", "interpolation", "crop")}
    steps: Any = [
        step for step in processor.pipelines[False] if type(step).__name__ != "Grayscale" or not common["grey"]
    ]
    if [type(step).__name__ for step in steps] not in (["Resize"], ["Resize", "CenterCrop"]) or steps[0].max_size:
        return common | {"size": saved["size"], "steps": saved["eval"]}
    interpolation = getattr(steps[0].interpolation, "value", steps[0].interpolation).removesuffix("-exact")
    return common | {"resize": steps[0].size, "interpolation": interpolation, "crop": processor.shape[1:]}


def _text_settings(processor: TextProcessor, folder: Path) -> dict[str, Any]:
    saved = processor.export_arguments()
    settings = {"max_length": saved["max_length"], "padding": saved["padding"] or "right"}
    if saved["tokenizer"] is None:
        return settings | tokenizers.describe_words(saved["words"])
    tokenizer = optional("tokenizers").Tokenizer.from_str(saved["tokenizer"]["definition"])
    tokenizer.enable_truncation(saved["max_length"])
    tokenizer.enable_padding(
        direction="left" if saved["padding"] == "left" else "right",
        pad_id=(pad_id := saved["tokenizer"]["pad_id"]),
        pad_token=tokenizer.id_to_token(pad_id),
        length=saved["max_length"] if saved["padding"] == "full" else None,
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return settings | {"pad_id": pad_id}
