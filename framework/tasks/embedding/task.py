"""The task of embedding: how texts get their prompts and tokens, and what a prediction is."""

import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from framework.contracts import Batch, Column, Columns, Output, Review, Sample
from framework.data.checks.repeats import hashed
from framework.data.column_values import read_value
from framework.errors import ConfigError, DataError, suggest
from framework.inference.export.examples import example_text
from framework.tasks.embedding.export import export_embedder
from framework.tasks.embedding.text_files import read_texts


class Embedding:
    """Turns a text into a vector, its `embedding`. A sample may name one of the model's prompts in `prompt_name`.

    Args:
        prompts: By name, the texts that may be put before a text. The dataset fills it in from the model.
        default_prompt: The name of the prompt for a text that names none. The dataset fills it in from the model.
        score_range: The lowest and the highest score of the training pairs. The dataset fills it in.
        processors: The saved tokenizer, which a trained model fills in.
    """

    columns: ClassVar[Mapping[str, Column]] = {
        "text": Column("text"),
        "prompt_name": Column("value"),
        "text_pair": Column("text", target=True),
        "negatives": Column("json", target=True),
        "score": Column("value", target=True),
    }

    def __init__(
        self,
        prompts: dict[str, str] | None = None,
        default_prompt: str | None = None,
        score_range: list[float] | None = None,
        processors: Mapping[str, Any] | None = None,
    ) -> None:
        self.prompts = {"query": "", "document": ""} | (prompts or {})
        self.default_prompt, self.score_range = default_prompt, score_range
        self.processor: Any = (processors or {}).get("text")

    @cached_property
    def special_ids(self) -> list[int]:
        return list(self.processor.export_arguments()["tokenizer"]["special_ids"])

    def export_arguments(self) -> dict[str, Any]:
        return {"prompts": self.prompts, "default_prompt": self.default_prompt}

    def encode(self, sample: Sample) -> dict[str, Any]:
        texts = list(self._prompted(sample))
        item: dict[str, Any] = {"tokens": [self.processor(prompt + text) for prompt, text in texts]}
        item["prompt_lengths"] = [self._length_of(prompt) for prompt, _ in texts]
        if "text_pair" in sample:
            given = [sample["text"], sample["text_pair"], *sample["negatives"]]
            item |= {"text_ids": list(map(_text_id, given)), "score": sample["score"]}
        return item

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Batch:
        """The first texts are padded apart from the others, since queries are much shorter than passages."""
        batch = self.processor.collate([item["tokens"][0] for item in items])
        batch["prompt_lengths"] = torch.tensor([item["prompt_lengths"][0] for item in items])
        batch["texts"] = [[own["text"] for own in item["tokens"]] for item in items]
        if "text_ids" not in items[0]:
            return dict(batch)
        pairs = self.processor.collate([own for item in items for own in item["tokens"][1:]])
        batch |= {"pair_ids": pairs["input_ids"], "pair_mask": pairs["text_mask"]}
        batch["pair_prompt_lengths"] = torch.tensor([own for item in items for own in item["prompt_lengths"][1:]])
        targets = {"text_ids": torch.tensor([item["text_ids"] for item in items])}
        # The row of `pair_ids` for each place of each sample. An empty place repeats the one before it.
        is_text = targets["text_ids"][:, 1:] != 0
        batch["pair_rows"] = is_text.flatten().cumsum(0).view_as(is_text) - 1
        if (score := items[0]["score"]) is not None and math.isnan(score):  # The file withholds its scores.
            return dict(batch)
        if score is not None:
            targets["scores"] = torch.tensor([item["score"] for item in items], dtype=torch.float32)
        return {**batch, "targets": targets}

    def make_batch(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        return self.collate([self.encode(self._checked(sample)) for sample in samples])

    def decode(self, output: Output, batch: Batch) -> Columns:
        if "similarities" not in output:
            return {"embedding": output["embedding"]}
        columns = {"similarity": output["similarities"][:, 0].tolist()}
        if output["similarities"].shape[1] > 1:
            rows = zip(output["similarities"][:, 1:], batch["targets"]["text_ids"][:, 2:], strict=True)
            columns["negative_similarities"] = [values[ids != 0].tolist() for values, ids in rows]
        return columns | {"embedding": output["embedding"]}

    def truth(self, batch: Batch) -> Columns:
        scores = batch["targets"].get("scores")
        return {} if scores is None else {"score": [float(str(score)) for score in scores.numpy()]}

    def review(self, row: Mapping[str, Any]) -> Review:
        """A scored pair's error is how far its cosine lies from its score, with the scores scaled from 0 to 1."""
        shown = {name: row[name] for name in ("score", "similarity") if name in row}
        if "score" in row:
            low, high = self.score_range or (0, 0)
            if low == high:
                return Review(shown=shown)
            scaled = (row["score"] - low) / (high - low)
            return Review(abs(row["similarity"] - scaled), shown, numbers={"similarity": (scaled, row["similarity"])})
        if not (negatives := row.get("negative_similarities")):
            return Review(-row["similarity"], shown)
        gap = max(negatives) - row["similarity"]
        return Review(gap, shown | {"best negative": max(negatives)}, is_wrong=gap >= 0)

    def read_file(self, path: Path) -> Iterator[tuple[Any, Mapping[str, Any]]]:
        return read_texts(path, self._checked)

    def example(self, size: int) -> Sample:
        return {"text": example_text(size)}

    def export(self, model: Any, format: str, folder: Path) -> str:
        return export_embedder(model, format, folder)

    def cuts(self, sample: Sample) -> bool:
        return any(self.processor.cuts(prompt + text) for prompt, text in self._prompted(sample))

    def _checked(self, given: Mapping[str, Any]) -> Sample:
        if unknown := sorted(given.keys() - {"text", "prompt_name"}):
            raise ConfigError(
                f"The model takes no {unknown[0]}. It embeds one text, with a prompt_name if you give one."
            )
        if given.get("text") is None:
            raise ConfigError("Give the model its input: text.")
        if (name := given.get("prompt_name") or None) and str(name) not in self.prompts:
            raise DataError(f"The model has no prompt {name!r:.60}. {suggest(str(name)[:60], self.prompts)}")
        try:
            return {"text": read_value("text", self.columns["text"], given["text"]), "prompt_name": name and str(name)}
        except ValueError as error:
            raise DataError(f"The sample cannot be used: {error}.") from None

    def _prompted(self, sample: Sample) -> Iterator[tuple[str, str]]:
        """Yield each text of the sample after its prompt. What a query is compared with is a document."""
        name = sample.get("prompt_name")
        others = [sample["text_pair"], *filter(None, sample["negatives"])] if "text_pair" in sample else []
        for own, text in [(name, sample["text"]), *((name and "document", text) for text in others)]:
            yield self.prompts.get(own or self.default_prompt or "", ""), text

    def _length_of(self, prompt: str) -> int:
        """The tokens that a pooling may leave out: the prompt's, with the mark that opens a text."""
        if not prompt:
            return 0
        ids = self.processor(prompt)["input_ids"].tolist()
        return len(ids) - (ids[-1] in self.special_ids)


def comparable(text: str) -> bytes:
    """Copies of a text may differ in their white space, and in how their accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", text).split()).encode()


def _text_id(text: str | None) -> int:
    """Return a number that copies of a text share, or 0 for no text."""
    return 0 if text is None else int(hashed([comparable(text)])[0]) >> 1 | 1
