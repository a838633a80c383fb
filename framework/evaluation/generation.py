"""What an evaluation makes of the tokens that a model writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from framework.contracts import Batch
from framework.data.loading.loaders import DataLoader
from framework.errors import ConfigError, abridge
from framework.metrics.adapter import MetricAdapter
from framework.tasks.language.processing.processor import ChatProcessor
from framework.utils.console import log

_NOTABLE = 0.05  # A share of the texts.


class Written(NamedTuple):
    """A micro-batch of prompts."""

    task: str | None
    ids: list[Any]
    columns: dict[str, list[Any]]  # prompt, text and references.
    unfinished: int


def reads_text(adapter: MetricAdapter) -> bool:
    return bool(adapter.target_key == "references")


def texts_of(output: Mapping[str, Any], processor: ChatProcessor) -> list[str]:
    """A model of a user's, or an update rule, may give the `text` itself."""
    if not output.keys() & {"text", "tokens"}:
        raise ConfigError(
            f"model: it was given prompts, and gave only {abridge(output)}. For a batch that has 'generation', "
            "return the `text` or the `tokens` that it writes."
        )
    return list(output["text"] if "text" in output else map(processor.decode, output["tokens"]))


@dataclass
class PromptPass:
    loader: DataLoader
    processor: ChatProcessor
    max_new_tokens: int
    examples: int
    unfinished_share: float = 0.0  # Of the latest pass's texts, those that max_new_tokens ended.
    _has_warned: bool = False

    def read(self, batch: Batch, output: Mapping[str, Any], task: str | None) -> Written:
        tokens, texts = output.get("tokens", []), texts_of(output, self.processor)
        answers = list(map(self.processor.answer_in, texts))
        written = {name: [answer[name] for answer in answers] for name in answers[0]}
        columns = {"prompt": batch["prompt"], **written, "references": batch["references"]}
        return Written(task, batch["id"], columns, sum(len(own) >= self.max_new_tokens for own in tokens))

    def note_unfinished(self, unfinished: int, total: int, split: str) -> None:
        """Plain text has no end to reach."""
        self.unfinished_share = unfinished / total if total and not self.processor.continues else 0.0
        if self.unfinished_share > _NOTABLE and total > self.examples and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{unfinished:,} of {total:,} texts of {split} were cut off at generation.max_new_tokens, "
                f"{self.max_new_tokens:,}. If the answers are longer than that, raise it."
            )
