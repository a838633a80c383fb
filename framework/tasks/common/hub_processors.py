"""A run's tokenizer and image steps as files of transformers, which make the same inputs there."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from framework.data.processors.image import ImageProcessor
from framework.data.processors.regions import RegionProcessor
from framework.data.processors.text import TextProcessor
from framework.data.processors.tokenizers import Words, describe_words
from framework.data.processors.windows import WindowProcessor
from framework.errors import ConfigError
from framework.tasks.common.companions import image_settings
from framework.utils.imports import optional

_REMEDY = "Use --format onnx, or ship the run's model/."


def save_processors(processors: Mapping[str, Any], has_mask: bool, folder: Path) -> None:
    for name, processor in processors.items():
        if isinstance(processor, TextProcessor):
            _tokenizer(processor, has_mask).save_pretrained(folder)
        elif isinstance(processor, ImageProcessor):
            _image_processor(processor).save_pretrained(folder)
        elif not isinstance(processor, RegionProcessor):  # Regions are given to transformers as they are.
            raise ConfigError(f"transformers has nothing that prepares '{name}' as the run did. {_REMEDY}")


def _tokenizer(processor: TextProcessor, has_mask: bool) -> Any:
    arguments = processor.export_arguments()
    if saved := arguments["tokenizer"]:
        backend = optional("tokenizers").Tokenizer.from_str(saved["definition"])
    else:
        backend, saved = _of_words(arguments["words"]), {"pad_id": Words.pad_id, "mask_id": Words.mask_id}
    ids = {"pad_token": saved["pad_id"], "mask_token": saved["mask_id"]}
    inputs = {
        "input_ids": True,
        "token_type_ids": processor.pairs and saved.get("has_types"),
        "attention_mask": has_mask,
    }
    # A pipeline that points into a text must know the unknown token, which covers a whole word.
    of_windows = {"split_special_tokens": True, "unk_token": getattr(backend.model, "unk_token", None)}
    return optional("transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=arguments["max_length"],
        padding_side="left" if processor.padding == "left" else "right",
        truncation_side=saved.get("pair_cut", "right") if processor.pairs else "right",
        model_input_names=[name for name, is_given in inputs.items() if is_given],
        **{name: backend.id_to_token(number) for name, number in ids.items() if number is not None},
        **(of_windows if isinstance(processor, WindowProcessor) else {}),
    )


def _of_words(words: list[str]) -> Any:
    library, own = optional("tokenizers"), describe_words(words)
    marks = {"[PAD]": own["pad_id"], "[UNK]": own["unknown_id"], "[CLS]": own["start_id"], "[MASK]": Words.mask_id}
    backend = library.Tokenizer(library.models.WordLevel(marks | own["word_ids"], unk_token="[UNK]"))
    backend.normalizer = library.normalizers.Sequence([library.normalizers.NFC(), library.normalizers.Lowercase()])
    backend.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(own["word_pattern"]), "removed", invert=True)
    backend.post_processor = library.processors.TemplateProcessing(
        single="[CLS] $A", pair="[CLS] $A [CLS] $B", special_tokens=[("[CLS]", own["start_id"])]
    )
    return backend


def _image_processor(processor: ImageProcessor) -> Any:
    """BiT's resizes, crops and normalises, and does nothing else, so it serves any model."""
    own = image_settings(processor)
    if own["grey"] or "steps" in own:
        steps = "in grey" if own["grey"] else f"with the steps {own['steps']}"
        raise ConfigError(f"The model takes images {steps}, and transformers only resizes and crops them. {_REMEDY}")
    sides = ("height", "width") if len(own["resize"]) == 2 else ("shortest_edge",)
    return optional("transformers").BitImageProcessor(
        size=dict(zip(sides, own["resize"], strict=True)),
        resample=Image.Resampling[own["interpolation"].upper()],
        crop_size=dict(zip(("height", "width"), own["crop"], strict=True)),
        image_mean=own["mean"],
        image_std=own["std"],
    )
