"""A run's tokenizer, chat template and image steps as files of transformers, which make the same inputs there."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from framework.data.processors.image import ImageProcessor
from framework.data.processors.regions import RegionProcessor
from framework.data.processors.text import TextProcessor
from framework.data.processors.tokenizers import Words, describe_words
from framework.errors import ConfigError
from framework.inference.model import TrainedModel
from framework.tasks.common.companions import image_settings
from framework.tasks.language.processing import template_text
from framework.tasks.language.processing.processor import ChatProcessor
from framework.utils.files import read_json, write_text
from framework.utils.imports import optional

_REMEDY = "Use --format onnx, or ship the run's model/."
_PROBE = "Hello"


def save_processors(model: TrainedModel, folder: Path) -> None:
    for name, processor in model._processors.items():
        if isinstance(processor, ChatProcessor):
            _save_chat(processor, model.info.get("scored_marks", {}), folder)
        elif isinstance(processor, TextProcessor):
            _tokenizer(processor, getattr(model.module, "uses_attention_mask", True)).save_pretrained(folder)
        elif isinstance(processor, ImageProcessor):
            _image_processor(processor).save_pretrained(folder)
        elif not isinstance(processor, RegionProcessor):  # Regions are given to transformers as they are.
            raise ConfigError(f"transformers has nothing that prepares '{name}' as the run did. {_REMEDY}")


def _save_chat(processor: ChatProcessor, scored_marks: Mapping[str, int], folder: Path) -> None:
    own, encoder = processor.format.processor, processor.encoder
    frame = processor.system, processor.prefix, processor.suffix, encoder.takes_parts
    templates = encoder.template.standalone(processor.thinks) if encoder.template else _plain_templates(processor)
    framed = {name: template_text.with_frame(text, *frame) for name, text in templates.items()}
    own.chat_template = framed if len(framed) > 1 else framed.get("default")
    if encoder.seq2seq:
        processor.format.tokenizer.model_max_length = encoder.max_length
    own.save_pretrained(folder)
    unwritten = {*processor.unwritten_ids, *encoder.checkpoint_stops}
    _keep_in_texts([mark for mark, number in scored_marks.items() if number not in unwritten], folder)


def _plain_templates(processor: ChatProcessor) -> dict[str, str]:
    """A model without a template gets one only if its prompt is more than the user's text, tokenized as usual."""
    tokenizer, question = processor.format.tokenizer, [{"role": "user", "content": _PROBE}]
    ours = processor.prompt(question)["input_ids"].tolist()
    if processor.continues or ours == tokenizer(_PROBE).input_ids:
        return {}
    marked = tokenizer(_PROBE, return_special_tokens_mask=True)
    tokens, is_added = tokenizer.convert_ids_to_tokens(marked.input_ids), marked.special_tokens_mask
    before = "".join(tokens[: is_added.index(0)])
    after = "".join(tokens[len(tokens) - is_added[::-1].index(0) :]) if processor.encoder.seq2seq else ""
    # SentencePiece puts a space before a text's first word, and some tokenizers leave it out after a mark.
    text = before + processor.prefix + _PROBE + processor.suffix + after
    space = "" if tokenizer(text, add_special_tokens=False).input_ids == ours else " "
    return {"default": template_text.plain_template(before + space, after, tokenizer.eos_token)}


def _keep_in_texts(marks: Collection[str], folder: Path) -> None:
    """transformers drops special tokens from what a model writes, and these are part of its answers."""
    if not marks or not (folder / "tokenizer.json").exists():
        return
    definition, settings = read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json")
    for token in (*definition["added_tokens"], *settings.get("added_tokens_decoder", {}).values()):
        token["special"] &= token["content"] not in marks
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(settings.get(key), list):
            settings[key] = [token for token in settings[key] if token not in marks]
    for name, content in (("tokenizer.json", definition), ("tokenizer_config.json", settings)):
        write_text(folder / name, json.dumps(content, ensure_ascii=False, indent=2))


def _tokenizer(processor: TextProcessor, has_mask: bool) -> Any:
    arguments = processor.export_arguments()
    if saved := arguments["tokenizer"]:
        backend = optional("tokenizers").Tokenizer.from_str(saved["definition"])
    else:
        backend, saved = _of_words(arguments["words"]), {"pad_id": Words.pad_id, "mask_id": Words.mask_id}
    ids = {"pad_token": saved["pad_id"], "mask_token": saved["mask_id"]}
    has_types = bool(processor.pairs and saved.get("has_types"))
    return optional("transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=arguments["max_length"],
        padding_side="left" if arguments["padding"] == "left" else "right",
        model_input_names=["input_ids", *["token_type_ids"] * has_types, *["attention_mask"] * has_mask],
        **{name: backend.id_to_token(number) for name, number in ids.items() if number is not None},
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
