"""A masked language model in the format of transformers or peft, or as a graph."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from framework.inference.export.examples import example_samples
from framework.inference.export.graph import FILES, save_graph
from framework.inference.export.hugging_face import TOLERANCE, HubExport, compare_tensors, refuse
from framework.inference.model import TrainedModel
from framework.tasks.masked_language.model import MaskedLM
from framework.utils.imports import optional

_LENGTHS = {"input_ids": "tokens", "text_mask": "tokens", "positions": "masks"}


def export_filler(model: TrainedModel, format: str, saved: Mapping[str, Any], folder: Path) -> str:
    """`saved` is the run's tokenizer."""
    tokenizer = _as_published(saved)
    if format not in FILES:
        return _FillMaskExport(model, format, tokenizer).save(folder)
    tokenizer.save_pretrained(folder)
    return save_graph(model, format, folder, _LENGTHS).note


def _as_published(saved: Mapping[str, Any]) -> Any:
    """Other tasks start from this tokenizer, so it keeps its own limit, and marks the two texts of a pair."""
    return optional("transformers").PreTrainedTokenizerFast(
        tokenizer_object=optional("tokenizers").Tokenizer.from_str(saved["definition"]),
        model_max_length=saved["max_length"],
        model_input_names=["input_ids", *(["token_type_ids"] if saved["has_types"] else []), "attention_mask"],
        truncation_side=saved["pair_cut"],
        **saved["special_tokens"],
    )


class _FillMaskExport(HubExport):
    template = "tasks/masked_language/example.py.template"

    def __init__(self, model: TrainedModel, format: str, tokenizer: Any) -> None:
        super().__init__(model, format, MaskedLM)
        self._tokenizer = tokenizer

    def save_processors(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def describe(self, network: Any) -> None:
        """The tokenizer says all that its scores stand for."""

    def take_answers(self) -> dict[str, Any]:
        text = example_samples(self.model.task, 1, 2)[0]["text"]
        self._text, (self._expected,) = text, self.model.predict(text=text)["masks"]
        return {"task": "fill-mask", "generates": False, "inputs": ["text"]}

    def compare(self, loaded: Any, folder: Path) -> None:
        """Tokens that are almost equally likely may change places, so only the best one must be among the others."""
        words, scores = self._expected["words"], self._expected["scores"]
        text = self._text[: self._expected["start"]] + loaded.tokenizer.mask_token + self._text[self._expected["end"] :]
        found = loaded(text, top_k=len(words))
        logs = torch.tensor([scores, [own["score"] for own in found]]).log()
        compare_tensors("scores", logs[0], logs[1], TOLERANCE)
        if words[0].strip() not in [own["token_str"].strip() for own in found]:
            refuse(f"it guesses {found[0]['token_str']!r}, and not {words[0]!r}")
