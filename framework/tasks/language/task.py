"""The task of language models."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from framework.contracts import Batch, Column, Columns, Completion, Listener, Output, Review
from framework.errors import ConfigError, abridge
from framework.inference.export.examples import example_image, example_text
from framework.inference.export.graph import FILES
from framework.inference.model import TrainedModel
from framework.targets.outputs import rows_of
from framework.tasks.language.completions import complete
from framework.tasks.language.drafts import Drafting
from framework.tasks.language.export import GenerationExport
from framework.tasks.language.models.base import language_model_in
from framework.tasks.language.models.marks import refuse_untrained_marks
from framework.tasks.language.processing.processor import ChatProcessor
from framework.tasks.language.prompt_limit import PromptLimit
from framework.tasks.language.prompts import prompt_batch, refuse_long_prompts
from framework.utils.seeding import key

_REMEDY = "For a batch that has 'generation', return the `text` or the `tokens` that it generates."


class TextGeneration:
    """Answers a chat, continues a text or describes an image. It is the task of the datasets `Chat` and `Text`.

    Args:
        info: The dataset's `info()`, which Lockstep fills in.
        processors: The dataset's `processors()`, with a `ChatProcessor` under `text`. Lockstep fills them in.
    """

    generates = True

    def __init__(self, info: dict[str, Any], processors: dict[str, Any]) -> None:
        self._info = info
        self.processor: ChatProcessor = processors["text"]
        self.open_ended = self.processor.continues
        self.columns = {"text": Column("text")}
        if not self.processor.continues:
            self.columns |= {"messages": Column("json"), "tools": Column("json")}
        if self.processor.reads_images:
            self.columns |= {"image": Column("image"), "images": Column("images")}

    def export_arguments(self) -> dict[str, Any]:
        return {}  # `model/` holds both arguments by themselves.

    def make_batch(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        return prompt_batch(samples, self.processor)

    def predict(self, model: TrainedModel, samples: Sequence[Mapping[str, Any]]) -> Columns:
        batch = model.batch(samples)
        return self.decode(self._generate(model, batch), batch)

    def stream(self, model: TrainedModel, samples: Sequence[Mapping[str, Any]], listeners: Sequence[Listener]) -> None:
        batch, most = dict(model.batch(samples)), model.generation["max_new_tokens"]
        batch["noise_key"] = [
            key(noise_key, listener.variant) if listener.variant else noise_key
            for noise_key, listener in zip(batch["noise_key"], listeners, strict=True)
        ]
        batch["on_tokens"] = [
            Drafting(self.processor, listener, length, most)
            for listener, length in zip(listeners, batch["text_lengths"], strict=True)
        ]
        output = self._generate(model, batch)
        # Beam search, and a model that generates by itself, give no tokens on the way.
        for number, answer in enumerate(rows_of(self.decode(output, batch))):
            batch["on_tokens"][number].finish(answer, len(output["tokens"][number]) if "tokens" in output else None)

    def _generate(self, model: TrainedModel, batch: Batch) -> Output:
        if language_model := language_model_in(model.module):
            refuse_long_prompts(language_model, batch, self.processor)
        try:
            return model.run(batch)
        except KeyError as error:
            if error.args[:1] not in (("token_loss",), ("targets",)):
                raise
            raise ConfigError(f"model: it reads {error}, and a batch of prompts has no targets. {_REMEDY}") from error

    def decode(self, output: Output, batch: Batch) -> Columns:
        """A model of the user's, or an update rule, may give the `text` itself."""
        if not output.keys() & {"text", "tokens"}:
            raise ConfigError(f"model: it was given prompts, and gave only {abridge(output)}. {_REMEDY}")
        texts = output["text"] if "text" in output else map(self.processor.decode, output["tokens"])
        answers = list(map(self.processor.answer_in, texts))
        return {name: [answer[name] for answer in answers] for name in answers[0]}

    def truth(self, batch: Batch) -> Columns:
        return {"references": batch["references"]}

    def review(self, row: Mapping[str, Any]) -> Review:
        """The error is how far a text is from its nearest reference."""
        shown = {"prompt": row["prompt"], "written": row["text"]}
        if not row["references"]:
            return Review(None, shown)
        matchers = (difflib.SequenceMatcher(None, row["text"].split(), own.split()) for own in row["references"])
        return Review(-max(matcher.ratio() for matcher in matchers), shown | {"reference": row["references"][0]})

    def complete(
        self, run: Callable[[Batch], Output] | None, batches: Sequence[Batch], generation: Mapping[str, Any]
    ) -> list[list[Completion]]:
        return complete(run, batches, generation, self.processor)

    def collate_completions(self, completions: Sequence[Completion], prompts: Batch) -> Batch:
        return self.processor.collate([own.item for own in completions], prompts["packed"], shares_prefixes=True)

    def check_model(self, model: nn.Module) -> None:
        refuse_untrained_marks(model, self._info)

    def limit_requests(self, model: TrainedModel, max_tokens: int | None) -> Callable[[Mapping[str, Any]], None]:
        return PromptLimit(model, self.processor, max_tokens).check

    def example(self, size: int) -> dict[str, Any]:
        return {"text": example_text(size)} | ({"image": example_image()} if self.processor.reads_images else {})

    def export(self, model: TrainedModel, format: str, folder: Path) -> str:
        if format in FILES:
            raise ConfigError("A model that generates text needs a loop around its graph. Use --format transformers.")
        return GenerationExport(model, format, self.processor).save(folder)
