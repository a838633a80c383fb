"""The task of tagging: from a text's entities to a tag for each token, and back."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from framework.contracts import Batch, Column, Columns, MarkedText, Output, Review, Sample
from framework.data.checks.problems import Origin, Problems
from framework.data.column_values import read_value
from framework.data.formats.layout import Layout
from framework.data.processors.text import IGNORED
from framework.data.processors.windows import Token, WindowProcessor
from framework.errors import ConfigError, DataError, abridge, suggest
from framework.inference.export.examples import example_text
from framework.inference.model import TrainedModel
from framework.tasks.common.shared_classes import check_classes
from framework.tasks.common.windows import limit_tokens, run_windows
from framework.tasks.token_classification.data.reader import Reader
from framework.tasks.token_classification.data.spans import Entity
from framework.tasks.token_classification.export import export_tagger
from framework.tasks.token_classification.metric import spans_of
from framework.tasks.token_classification.model import TokenClassifier
from framework.tasks.token_classification.scheme import OUTSIDE, Scheme
from framework.tasks.token_classification.words import Bounds, as_words, bounds_of, fitted, joined, words_of

_SURVEYED = 2000  # So many texts with entities show whether those keep to whole words.
_MOST_INSIDE_WORDS = 0.02  # A smaller share of such entities is taken for slips of the mouse.


class TokenClassification:
    """Finds the entities of a text. Each has a `start` and an `end` in characters, a `label` and a `score`.

    Args:
        whole_words: Whether a word gets the tag of its first token, so that no entity is a part of a word. By default
            it does, unless the training texts often mark such parts, as Korean ones do.
        classes: The tag of each of the model's outputs. The dataset fills it in.
        processors: The processor that cuts a text into windows, under `text`. The dataset fills it in.
    """

    columns: ClassVar[Mapping[str, Column]] = {
        "text": Column("text"),
        "tokens": Column("json", check=as_words),  # The text's words, if the user has divided it. Otherwise None.
        "entities": Column("json", target=True),
    }

    def __init__(
        self,
        whole_words: bool | None = None,
        classes: list[str] | None = None,
        processors: dict[str, Any] | None = None,
    ) -> None:
        self.whole_words, self.classes, self.processors = whole_words, classes, processors or {}
        self.notes: list[str] = []

    def info(self, rows: Iterable[Sample]) -> dict[str, Any]:
        total = inside_words = inside_tokens = 0
        for row in islice((row for row in rows if row.get("entities")), _SURVEYED):
            text, entities = row["text"], row["entities"]
            tokens = self._processor.tokens(text)
            total += len(entities)
            inside_words += _inside(entities, words_of(text, tokens, self._division(whole_words=True)))
            inside_tokens += _inside(entities, words_of(text, tokens, "token"))
        if self.whole_words is None:
            self.whole_words = inside_words - inside_tokens <= _MOST_INSIDE_WORDS * total
        missed, unit = (inside_words, "word") if self.whole_words else (inside_tokens, "token")
        if missed:
            self.notes = [f"{missed:,} of {total:,} entities begin or end inside a {unit}, which is tagged whole."]
        return {"classes": self.classes, "num_classes": len(self.classes or ()), "whole_words": self.whole_words}

    def check(self, sample: Sample) -> None:
        labels = self._scheme.labels
        if unknown := [own["label"] for own in sample.get("entities", ()) if own["label"].casefold() not in labels]:
            raise ValueError(f"its label '{unknown[0]}' is none of the model's, {abridge(labels.values(), 8)}")

    def check_model(self, model: nn.Module) -> None:
        check_classes(model, TokenClassifier, self.classes or [])

    def encode(self, sample: Sample) -> dict[str, Any]:
        text, given = sample["text"], sample.get("tokens")
        tokens, bounds = self._processor.tokens(text), None if given is None else bounds_of(given, text)
        if bounds is not None:
            tokens = fitted(tokens, bounds, self._stand_in)
        words = words_of(text, tokens, self._division(self.whole_words is not False) if bounds is None else "number")
        # Arrays stay on the host, and no copy of a batch goes through their elements.
        item: dict[str, Any] = {
            "windows": self._processor.cut(tokens),
            "words": np.array(words, np.int64).reshape(-1, 3),
        }
        item["bounds"] = None if bounds is None else np.array(bounds, np.int64).reshape(-1, 2)
        if "entities" in sample:
            labels = self._scheme.labels
            item["entities"] = [own | {"label": labels[own["label"].casefold()]} for own in sample["entities"]]
            targets = torch.tensor([*self._targets(tokens, words, item["entities"]), IGNORED])
            for window in item["windows"]:  # Each token is scored once, in the window from which it is predicted.
                window["targets"] = targets[window["token_numbers"].where(window["is_central"], -1)]
        return item

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Batch:
        lists = {name: [item[name] for item in items] for name in items[0] if name != "windows"}
        return {**self._processor.collate(items), **lists}

    def make_batch(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        return self.collate([{**self.encode(self._read(own)), "id": number} for number, own in enumerate(samples)])

    def predict(self, model: TrainedModel, samples: Sequence[Mapping[str, Any]]) -> Columns:
        batch = model.batch(samples)
        return self.decode(run_windows(model, batch), batch)

    def decode(self, output: Output, batch: Batch) -> Columns:
        """The windows' central tokens join to the whole text, so an entity may cross any cut."""
        is_central, classes = batch["is_central"], self.classes or []
        chances, numbers = (own.numpy() for own in output["scores"][is_central].float().softmax(-1).max(-1))
        owners = batch["window_sample"][:, None].expand_as(is_central)[is_central].numpy()
        found = []
        for number, words in enumerate(batch["words"]):
            firsts = np.searchsorted(owners, number) + words[:, 0]
            found.append(
                [
                    {"start": int(words[first, 1]), "end": int(words[stop - 1, 2]), "label": label}
                    | {"score": float(chances[firsts[first:stop]].mean())}
                    for first, stop, label in self._scheme.spans([classes[own] for own in numbers[firsts]])
                ]
            )
        if all(bounds is None for bounds in batch["bounds"]):
            return {"entities": found}
        return {"entities": found, "tags": list(map(_tags_of, found, batch["bounds"]))}

    def truth(self, batch: Batch) -> Columns:
        return {"true_entities": batch["entities"]}

    def review(self, row: Mapping[str, Any]) -> Review:
        predicted, true = spans_of(row["entities"]), spans_of(row["true_entities"])
        missed, false = len(true - predicted), len(predicted - true)
        shown = {"found": len(true & predicted), "mistakes": f"{missed} missed, {false} false"}
        return Review(missed + false, shown, is_wrong=missed + false > 0)

    def mark(self, sample: Sample, prediction: Mapping[str, Any] | None) -> dict[str, MarkedText]:
        shown = {"truth": sample["entities"]} if "entities" in sample else {}
        shown |= {"prediction": prediction["entities"]} if prediction else {}
        return {
            name: MarkedText(sample["text"], sorted(spans_of(own))) for name, own in (shown or {"text": []}).items()
        }

    def read_file(self, path: Path) -> Iterator[tuple[Any, Sample]]:
        problems = Problems("the rows")
        rows = [row for _, row in Reader(path, wants_entities=False).samples(Layout(Origin(str(path))), problems)]
        problems.raise_if_any(None)
        return (
            (row.get("id", index), {"text": row["text"], "tokens": row["tokens"]}) for index, row in enumerate(rows)
        )

    def example(self, size: int) -> Sample:
        return {"text": example_text(size)}

    def limit_requests(self, model: TrainedModel, max_tokens: int | None) -> Callable[[Mapping[str, Any]], None]:
        return limit_tokens(self._processor, max_tokens, lambda sample: [self._read(sample)["text"]])

    def export(self, model: TrainedModel, format: str, folder: Path) -> str:
        return export_tagger(model, format, self._division(self.whole_words is not False), folder)

    def _read(self, given: Mapping[str, Any]) -> Sample:
        """A caller gives a text, its tokens, or both."""
        if unknown := sorted(given.keys() - {"text", "tokens"}):
            raise ConfigError(f"The model takes no {unknown[0]}. {suggest(unknown[0], ['text', 'tokens'])}")
        try:
            own = {name: read_value(name, self.columns[name], value) for name, value in given.items()}
        except ValueError as error:
            raise DataError(f"The sample cannot be used: {error}.") from None
        if own.get("tokens") is None:
            if "text" not in own:
                raise ConfigError("Give the model its input: text, or tokens.")
        elif bounds_of(own["tokens"], own.setdefault("text", joined(own["tokens"]))) is None:
            raise DataError("The sample's tokens are not those of its text. Give one of the two.")
        return own

    def _targets(self, tokens: Sequence[Token], words: Sequence[Sequence[int]], entities: list[Entity]) -> list[int]:
        """Every token learns its tag, and not only a word's first, since a caller's text may divide in another way."""
        numbers = {tag: number for number, tag in enumerate(self.classes or ())}
        outside = next((numbers[tag] for tag, (prefix, _) in self._scheme.parts.items() if prefix == OUTSIDE), IGNORED)
        targets, taken = [outside] * len(tokens), 0
        starts, ends = [word[1] for word in words], [word[2] for word in words]
        firsts = [*(word[0] for word in words), len(tokens)]
        for entity in entities:
            first, stop = max(bisect_right(ends, entity["start"]), taken), bisect_left(starts, entity["end"])
            if first >= stop:  # Its characters have no token, or an earlier entity has that token.
                continue
            label, taken, last = entity["label"], stop, firsts[stop]
            while tokens[last - 1].start == tokens[last - 1].end:  # White space follows the entity.
                last -= 1
            within = numbers.get(self._scheme.tag_within_word(label) or "", IGNORED)
            targets[firsts[first] : last] = [within] * (last - firsts[first])
            for place, tag in zip(firsts[first:stop], self._scheme.tags_of(label, stop - first), strict=True):
                targets[place] = numbers[tag]
        return targets

    def _division(self, whole_words: bool) -> str:
        """Other tokenizers than WordPiece take 'Paris,' or a whole Chinese sentence for one word."""
        return "token" if not whole_words else "number" if self._processor.knows_words else "letters"

    @property
    def _processor(self) -> WindowProcessor:
        processor: WindowProcessor = self.processors["text"]
        return processor

    @cached_property
    def _scheme(self) -> Scheme:
        return Scheme(self.classes or ())

    @cached_property
    def _stand_in(self) -> int:
        """The token for a word of which the tokenizer leaves nothing, such as a space of no width."""
        return self._processor.tokens("_")[-1].id


def _inside(entities: Sequence[Entity], words: Sequence[Sequence[int]]) -> int:
    """Count the entities that begin or end inside one of these words."""
    inner = {place for _, start, end in words for place in range(start + 1, end)}
    return sum(own["start"] in inner or own["end"] in inner for own in entities)


def _tags_of(entities: Sequence[Entity], bounds: Bounds | None) -> list[str] | None:
    """Return a BIO tag for each of the user's own tokens."""
    if bounds is None:
        return None
    tags, (starts, ends) = [OUTSIDE] * len(bounds), np.transpose(bounds)
    for own in entities:
        first, stop = np.searchsorted(ends, own["start"], "right"), np.searchsorted(starts, own["end"])
        tags[first:stop] = [f"{'I' if place > first else 'B'}-{own['label']}" for place in range(first, stop)]
    return tags
