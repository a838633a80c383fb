"""Groups of completions for an update, each with the tokens on which a loss is taken."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from framework.contracts import Batch, Completion, Output
from framework.errors import SettingError
from framework.tasks.language.processing.processor import ChatProcessor
from framework.tasks.language.processing.token_batches import UNSCORED
from framework.utils.seeding import key


def complete(
    run: Callable[[Batch], Output] | None,
    batches: Sequence[Batch],
    generation: Mapping[str, Any],
    processor: ChatProcessor,
) -> list[list[Completion]]:
    """Without `run`, the completions are made up, and as long as they can be."""
    size, most = generation["num_completions"], generation["max_new_tokens"]
    prompts = [item for batch in batches for item in batch["items"]]
    for prompt in prompts:
        if prompt["room"] is not None and most > prompt["room"]:
            raise SettingError(
                "generation.max_new_tokens",
                f"is {most:,}, and the prompt at {prompt['place']} leaves the model room for {prompt['room']:,}. "
                "Lower it, or shorten or remove that row.",
            )
    if run is None:
        return [_made_up(prompt, number, size, most, processor) for number, prompt in enumerate(prompts)]
    copies = [
        prompt | {"noise_key": key(prompt["noise_key"], prompt["id"], number)}
        for prompt in prompts
        for number in range(size)
    ]
    # When a text is scored, the model would look for an image for each such token in it.
    marks = (getattr(processor.format.processor, f"{kind}_token_id", None) for kind in ("image", "video"))
    generation = {**generation, "suppress_tokens": [own for own in marks if own is not None and processor.reads_images]}
    output, completions = run(processor.collate(copies) | {"generation": generation}), []
    for prompt, tokens, stop in zip(copies, output["tokens"], output["stop_tokens"], strict=True):
        text = processor.answer_in(processor.decode(tokens))["text"]
        scored = tokens if stop is None else [*tokens, stop]  # The model has to learn when to stop, too.
        completions.append(Completion(text, len(scored), stop is None, _item(prompt, scored, processor)))
    return [completions[start : start + size] for start in range(0, len(completions), size)]


def _made_up(prompt: dict[str, Any], number: int, size: int, most: int, processor: ChatProcessor) -> list[Completion]:
    """Without images, prompts and completions each start differently, since shared tokens take memory once."""
    tokenizer = processor.format.tokenizer
    plain = tokenizer("a", add_special_tokens=False).input_ids[-1]  # It is no image's token.
    firsts = [plain] * size
    if "vision" not in prompt:
        prompt = prompt | {"input_ids": torch.cat([torch.tensor([number % len(tokenizer)]), prompt["input_ids"][1:]])}
        firsts = [own % len(tokenizer) for own in range(size)]
    return [Completion("", most, False, _item(prompt, [first, *[plain] * (most - 1)], processor)) for first in firsts]


def _item(prompt: Mapping[str, Any], tokens: list[int], processor: ChatProcessor) -> dict[str, Any]:
    """The sampled tokens are scored as they are. Encoding their text again could give other tokens."""
    ids, written = prompt["input_ids"], torch.tensor(tokens)
    if processor.encoder.seq2seq:
        return {"input_ids": ids, "targets": written}
    item = {
        "input_ids": torch.cat([ids, written[:-1]]),
        "targets": nn.functional.pad(written, (len(ids) - 1, 0), value=UNSCORED),
        "per_token": {
            name: nn.functional.pad(row, (0, len(tokens) - 1)) for name, row in prompt.get("per_token", {}).items()
        },
    }
    return item | ({"vision": prompt["vision"]} if "vision" in prompt else {})
