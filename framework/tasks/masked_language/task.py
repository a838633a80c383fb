"""The task of masked language models: hiding tokens in training, and filling a user's masks afterwards."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from framework.contracts import Batch, Column, Columns, MarkedText, Output, Review, Sample
from framework.data.checks.problems import Origin, Problems
from framework.data.column_values import BAD_ROW
from framework.data.formats.layout import Layout
from framework.data.processors.text import IGNORED
from framework.data.processors.windows import Token, WindowProcessor
from framework.errors import DataError, SettingError, abridge
from framework.inference.export.examples import example_text
from framework.inference.model import TrainedModel
from framework.tasks.common.windows import limit_tokens, run_windows
from framework.tasks.masked_language.export import export_filler
from framework.tasks.masked_language.plain_text import text_records
from framework.utils.imports import optional

MASK = "[MASK]"  # It serves for any model, beside the tokenizer's own.
_NO_MASK = f"has no mask. Write {MASK} for each word that the model is to guess"
_MASKED, _REPLACED = 0.8, 0.9  # Of the hidden tokens, BERT masks 80%, swaps 10% for random ones, and leaves the rest.
_STEP = 16  # Where shapes are to repeat, the number of positions is a multiple of this.
_SHOWN = 60  # Tokens.


class MaskFilling:
    """Fills each mask of a text with the likeliest tokens.

    Args:
        processors: The processor that cuts a text into windows, under `text`. The dataset fills it in.
    """

    columns: ClassVar[Mapping[str, Column]] = {"text": Column("text")}

    def __init__(self, processors: dict[str, Any] | None = None) -> None:
        self.processors = processors or {}

    def export_arguments(self) -> dict[str, Any]:
        return {}  # `model/` holds the processor by itself.

    def check_tokenizer(self) -> None:
        if self._saved["mask_id"] is None:
            raise SettingError("model.name", f"{self._saved['name']} has no mask token. Name an encoder such as BERT.")

    def has_masks(self, text: str) -> bool:
        return MASK in text or self._mask in text

    def hide(self, text: str, share: float) -> dict[str, Any]:
        """Return an item in which that share of the tokens is to be guessed. The text fits one window."""
        window = self._processor.cut(self._processor.tokens(text))[0]
        numbers = window["input_ids"]
        places = (~torch.isin(numbers, self._special_ids) & (window["token_numbers"] >= 0)).nonzero()[:, 0]
        chosen = places[torch.randperm(len(places))[: max(1, round(share * len(places)))]].sort().values
        targets, draws = numbers[chosen], torch.rand(len(chosen))
        others = torch.where(draws < _REPLACED, torch.randint(self._backend.get_vocab_size(), draws.shape), targets)
        numbers[chosen] = others.masked_fill(draws < _MASKED, self._saved["mask_id"])
        spans = window["offsets"][chosen].numpy()
        return {"text": text, "spans": spans, "windows": [(numbers, chosen)], "targets": targets}

    def encode(self, sample: Sample) -> dict[str, Any]:
        """Each mask is guessed in the window that has the most text around it."""
        text, mask_id = sample["text"], self._saved["mask_id"]
        encoded = self._backend.encode(text.replace(MASK, self._mask), add_special_tokens=False)
        tokens = [Token(number, 0, 0, 0) for number in encoded.ids]  # The spans come from the text as it was given.
        windows = [
            (own["input_ids"], ((own["input_ids"] == mask_id) & own["is_central"]).nonzero()[:, 0])
            for own in self._processor.cut(tokens)
        ]
        spans = np.array([own.span() for own in self._any_mask.finditer(text)], np.int64).reshape(-1, 2)
        return {"text": text, "spans": spans, "windows": [own for own in windows if len(own[1])] or windows[:1]}

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Batch:
        """Each window has a row of `positions`, of which `is_guessed` tells the real ones from padding."""
        numbers, places = zip(*(window for item in items for window in item["windows"]), strict=True)
        batch: dict[str, Any] = self._processor.collate([{"windows": [{"input_ids": own} for own in numbers]}])
        counts, step = torch.tensor(list(map(len, places))), _STEP if self._processor.buckets else 1
        is_guessed = torch.arange(-(-max(1, int(counts.max())) // step) * step) < counts[:, None]

        def padded(values: Sequence[Tensor], filling: int) -> Tensor:
            return torch.full(is_guessed.shape, filling).masked_scatter_(is_guessed, torch.cat(list(values)))

        del batch["window_sample"]
        batch |= {"positions": padded(places, 0), "is_guessed": is_guessed}
        if "targets" in items[0]:
            batch["targets"] = padded([item["targets"] for item in items], IGNORED)
        return batch | {name: [item[name] for item in items] for name in ("text", "spans")}

    def predict(self, model: TrainedModel, samples: Sequence[Mapping[str, Any]]) -> Columns:
        batch = model.batch(samples)
        if not all(map(len, batch["spans"])):
            raise DataError(f"The text {_NO_MASK}.")
        return self.decode(run_windows(model, batch), batch)

    def decode(self, output: Output, batch: Batch) -> Columns:
        is_guessed = batch["is_guessed"]
        guesses = zip(*(output[name][is_guessed].tolist() for name in ("tokens", "probabilities")), strict=True)
        masks = [
            [
                {"start": start, "end": end, "words": list(map(self._word, tokens)), "scores": scores}
                for (start, end), (tokens, scores) in zip(spans.tolist(), guesses, strict=False)
            ]
            for spans in batch["spans"]
        ]
        columns = {"text": list(map(_filled, batch["text"], masks)), "masks": masks}
        if "losses" in output:
            columns["loss"] = (output["losses"].sum(1) / is_guessed.sum(1).clamp(min=1)).tolist()
        return columns

    def truth(self, batch: Batch) -> Columns:
        return {"true_words": [[self._word(own) for own in row if own != IGNORED] for row in batch["targets"].tolist()]}

    def review(self, row: Mapping[str, Any]) -> Review:
        right = sum(mask["words"][0] == true for mask, true in zip(row["masks"], row["true_words"], strict=True))
        return Review(row.get("loss"), {"right": f"{right} of {len(row['masks'])}", "loss": row.get("loss")})

    def mark(self, sample: Sample, prediction: Mapping[str, Any] | None) -> dict[str, MarkedText]:
        """Label each hidden token with the model's guess."""
        if prediction is None:  # `as_text` shows a sample's masks to `lockstep inspect`.
            return {}
        spans = [(own["start"], own["end"], own["words"][0]) for own in prediction["masks"]]
        return {"text": MarkedText(sample["text"], spans)}

    def as_text(self, batch: Batch) -> list[tuple[str, str]]:
        """Describe a batch of one sample, for the summary before a run."""
        numbers = batch["input_ids"][batch["text_mask"]].tolist()
        seen = self._backend.decode(numbers[:_SHOWN], skip_special_tokens=False)
        hidden = self.truth(batch)["true_words"][0] if "targets" in batch else []
        return [("input", f"{len(numbers):,} tokens, from {seen!r}"), ("targets", abridge(map(repr, hidden), 12))]

    def read_file(self, path: Path) -> Iterator[tuple[Any, Sample]]:
        problems, layout = Problems("the texts"), Layout(Origin(str(path)))
        rows = list(text_records(path, None, layout, problems))
        for place in (place for place, row in rows if not self.has_masks(row["text"])):
            problems.add(BAD_ROW, layout.origin.at(place), f"it {_NO_MASK}")
        problems.raise_if_any(None)
        return ((row.get("id", index), {"text": row["text"]}) for index, (_, row) in enumerate(rows))

    def example(self, size: int) -> Sample:
        return {"text": " ".join([example_text(size), *[MASK] * (1 + size // 4), example_text(1)])}

    def limit_requests(self, model: TrainedModel, max_tokens: int | None) -> Callable[[Mapping[str, Any]], None]:
        return limit_tokens(self._processor, max_tokens, lambda sample: [sample.get("text", "")])

    def export(self, model: TrainedModel, format: str, folder: Path) -> str:
        return export_filler(model, format, self._saved, folder)

    def _word(self, number: int) -> str:
        word: str = self._backend.decode([number], skip_special_tokens=False)
        return word.strip() or word

    @property
    def _processor(self) -> WindowProcessor:
        processor: WindowProcessor = self.processors["text"]
        return processor

    @cached_property
    def _saved(self) -> dict[str, Any]:
        return dict(self._processor.export_arguments()["tokenizer"])

    @cached_property
    def _backend(self) -> Any:
        """Unlike the processor's own, it reads a mask in a text as that token."""
        backend = optional("tokenizers").Tokenizer.from_str(self._saved["definition"])
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def _special_ids(self) -> Tensor:
        return torch.tensor(self._saved["special_ids"])

    @cached_property
    def _mask(self) -> str:
        return str(self._backend.id_to_token(self._saved["mask_id"]))

    @cached_property
    def _any_mask(self) -> re.Pattern[str]:
        return re.compile(f"{re.escape(MASK)}|{re.escape(self._mask)}")


def _filled(text: str, masks: Sequence[Mapping[str, Any]]) -> str:
    """WordPiece marks with ## a token that continues the word before it."""
    parts, done = [], 0
    for mask in masks:
        before, word = text[done : mask["start"]], mask["words"][0]
        parts += [before.rstrip(), word[2:]] if word.startswith("##") and word[2:] else [before, word]
        done = mask["end"]
    return "".join(parts) + text[done:]
