"""From what a caller gives a language model to a batch of prompts."""

from collections.abc import Mapping, Sequence
from typing import Any

from framework.errors import ConfigError, DataError, abridge, suggest
from framework.tasks.language.generation.decoding import round_size
from framework.tasks.language.models.base import LanguageModel
from framework.tasks.language.processing.messages import as_content, as_messages, as_options
from framework.tasks.language.processing.processor import ChatProcessor

_INPUTS = ("text", "prompt", "messages", "image", "images")


def prompt_batch(samples: Sequence[Mapping[str, Any]], processor: ChatProcessor) -> dict[str, Any]:
    try:
        items = [_item(sample, processor) for sample in samples]
        if not processor.cuts_prompts and any(item.get("is_cut") for item in items):
            raise ValueError(
                f"it has more than the {processor.encoder.max_length:,} tokens that the model reads. Shorten it. "
                "Only a model whose run set dataset.max_length cuts its prompts"
            )
        return processor.collate(items)
    except ValueError as error:
        raise DataError(f"The prompt cannot be used: {error}.") from None


def refuse_long_prompts(model: LanguageModel, batch: Mapping[str, Any], processor: ChatProcessor) -> None:
    """Plain text goes on from its last tokens, but a question without its start would be another one."""
    room = None if processor.continues else model.room_for(batch)
    longest = max(batch["text_lengths"])
    if room and longest > (kept := room - round_size(batch["generation"]["max_new_tokens"], room)):
        raise DataError(f"A prompt has {longest:,} tokens, and the model has room for {kept:,}. Shorten it.")


def _item(sample: Mapping[str, Any], processor: ChatProcessor) -> dict[str, Any]:
    options = as_options(sample.get("tools"))
    sample = {name: value for name, value in sample.items() if name != "tools" or processor.continues}
    inputs = _INPUTS[: 5 if processor.reads_images else 2 if processor.continues else 3]
    if unknown := [name for name in sample if name not in inputs]:
        name = unknown[0]
        raise ConfigError(f"The model takes no {name}. {suggest(name, inputs)}")
    texts = [name for name in _INPUTS[:3] if name in sample]
    if not sample or len(texts) > 1:
        also = ", or a text and images" if processor.reads_images else ""
        raise ConfigError(f"Give the model one of {abridge(inputs)}{also}.")
    given = sample.get("images", sample.get("image"))
    images = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    if "messages" not in sample:
        text = as_content(sample[texts[0]], "text", processor.reads_images) if texts else ""
        return processor.prompt([{"role": "user", "content": text, "options": options}], images)
    messages, held, parts = as_messages(sample["messages"], processor.reads_images)
    if messages[-1]["role"] == "assistant":
        raise ValueError("its last turn is the assistant's, so there is nothing to answer")
    if parts and not processor.reads_images:
        raise ValueError("it has an image, and the model reads none")
    return processor.prompt([messages[0] | {"options": options}, *messages[1:]], images or held)
