"""A pretrained model as a reward."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import nn

from framework.contracts import Sample
from framework.errors import abridge, suggest
from framework.models.pretrained import transformers_zoo
from framework.models.pretrained.sources import source_of
from framework.utils.pretrained import fetching


class RewardModel(nn.Module):
    """Scores a text with a sequence classifier of transformers. Each worker holds a copy, which is never trained.

    A model with a chat template reads the conversation. Any other reads the prompt and the text as a pair.

    Args:
        name: The model on the hub or in a folder.
        label: The class whose probability is the reward. A model with a single output needs none, and gives that.
        reads_prompt: Whether the model gets the prompt too. Turn it off for a classifier of single texts.
        max_length: The most tokens that the model gets. By default it is the model's own limit. A longer conversation
            loses its start, and a longer text or pair its end.
        dtype: The type in which the model is held and run.
    """

    def __init__(
        self,
        name: str,
        label: str | None = None,
        reads_prompt: bool = True,
        max_length: PositiveInt | None = None,
        dtype: Literal["float32", "bfloat16"] = "float32",
    ) -> None:
        super().__init__()
        config = transformers_zoo.make_config(name, None, {})
        classes = {own: number for number, own in config.id2label.items()}
        self.network = transformers_zoo.build(
            "AutoModelForSequenceClassification", name, config, True, getattr(torch, dtype)
        )
        if new := [own for own, weight in self.network.named_parameters() if not source_of(weight)]:
            raise ValueError(f"{name} is no trained classifier or reward model: it lacks {abridge(new, 2)}.")
        if label not in classes and (label is not None or len(classes) > 1):
            raise ValueError(f"label must name the class of {name} to reward. {suggest(label or '', classes)}")
        with fetching(name) as library:
            self._tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._class = classes[label] if len(classes) > 1 else None
        self._reads_prompt = reads_prompt
        limit = transformers_zoo.text_needs(name, None, {})["text"].get("max_length", self._tokenizer.model_max_length)
        self._max_length = max_length or min(limit, self._tokenizer.model_max_length, 2**31 - 1)

    def forward(self, texts: Sequence[str], rows: Sequence[Sample]) -> list[float]:
        """Each text runs alone, since many reward models have no padding token to find a text's end by."""
        scores = []
        for text, row in zip(texts, rows, strict=True):
            inputs = self._inputs(row["prompt_messages"], text).to(self.network.device)
            logits = self.network(**inputs).logits[0].float()
            scores.append(logits[0] if self._class is None else logits.softmax(0)[self._class])
        values: list[float] = torch.stack(scores).tolist()
        return values

    def _inputs(self, messages: list[dict[str, Any]], text: str) -> Any:
        tokenizer = self._tokenizer
        options = {"truncation": True, "max_length": self._max_length, "return_tensors": "pt"}
        if not self._reads_prompt:
            return tokenizer(text, **options)
        if not tokenizer.chat_template:
            return tokenizer([messages[-1]["content"]], [text], **options)
        tokenizer.truncation_side = "left"  # The score is read at the last token.
        chat = tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": text}], tokenize=False)
        return tokenizer(chat, add_special_tokens=False, **options)
