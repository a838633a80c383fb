"""How the inputs of an exported graph are made, in terms that need no Lockstep."""

from pathlib import Path
from typing import Any

from framework.data.processors import tokenizers
from framework.data.processors.image import ImageProcessor
from framework.data.processors.text import TextProcessor
from framework.data.processors.video import VideoProcessor
from framework.utils.files import plain
from framework.utils.imports import optional


def processor_settings(processor: Any, folder: Path) -> dict[str, Any]:
    """Return what preprocessing.json says of a processor. A tokenizer is written into `folder`."""
    if type(processor) is ImageProcessor:
        return image_settings(processor)
    if type(processor) is VideoProcessor:
        return {"frames": processor.frames} | image_settings(processor.images)
    if type(processor) is TextProcessor:
        return _text_settings(processor, folder)
    own: dict[str, Any] = plain(processor.export_arguments()) if hasattr(processor, "export_arguments") else {}
    return own


def image_settings(processor: ImageProcessor) -> dict[str, Any]:
    """In Pillow's terms where they can say it, and otherwise as steps of torchvision's transforms.v2."""
    saved = processor.export_arguments()
    common = {"mean": saved["mean"], "std": saved["std"], "grey": processor.shape[0] == 1}
    common["draft_side"] = 2 * side if saved["draft"] and (side := processor.side_needed(False)) else None
    if preset := saved["preset"]:
        sharp = {"antialias": False} if preset["library"] == "torchvision_video" else {}
        return common | {key: preset[key] for key in ("resize", "interpolation", "crop")} | sharp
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
    side = saved["tokenizer"].get("pair_cut", "right") if processor.pairs else "right"
    tokenizer.enable_truncation(saved["max_length"], direction=side)
    tokenizer.enable_padding(
        direction="left" if saved["padding"] == "left" else "right",
        pad_id=(pad_id := saved["tokenizer"]["pad_id"]),
        pad_token=tokenizer.id_to_token(pad_id),
        length=saved["max_length"] if saved["padding"] == "full" else None,
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return settings | {"pad_id": pad_id}
