"""Texts with their entities."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from framework.data.annotations.prepared import PreparedTable
from framework.data.annotations.rows import Source
from framework.data.checks.problems import Problems
from framework.data.datasets.rows import RowSamples
from framework.data.datasets.windowed_rows import WindowedRows
from framework.data.formats.layout import Layout, Records
from framework.errors import SettingError, suggest
from framework.tasks.token_classification.data.columns import ROLES
from framework.tasks.token_classification.data.reader import Reader
from framework.tasks.token_classification.scheme import OUTSIDE, Scheme, bio_tags


@dataclass(kw_only=True, eq=False)
class TaggedTexts(WindowedRows):
    """Reads texts and their entities from CoNLL, from rows of tokens with tags, or from rows of a text with spans.

    Args:
        columns: For `text`, `tokens`, `tags`, `entities`, `sentence_id`, `id` or `split`, its name in the files, where
            that is an unusual one. In CoNLL, it is the column's number, from 1.
        tag_names: The tags in the order of their numbers, for files that hold numbers and do not name them.
        classes: The tag of each of the model's outputs. By default they are those of a pretrained head that has all
            the labels of the data, and else O with a B and an I for each label.
    """

    columns: dict[str, str | int | None] = field(default_factory=dict)  # type: ignore[assignment]
    tag_names: list[str] | None = None
    classes: list[str] | None = None

    def __post_init__(self) -> None:
        if unknown := sorted(self.columns.keys() - ROLES.keys()):
            raise ValueError(f"there is no column '{unknown[0]}'. {suggest(unknown[0], ROLES)}")
        self._own_names, self.columns = self.columns, {}  # The reader gives each column the task's name for it.
        super().__post_init__()

    def records(self, path: Path, layout: Layout, problems: Problems) -> Records:
        return Reader(path, self._own_names, self.tag_names).samples(layout, problems)

    def sources(self) -> dict[str, Source]:
        options = {"own_names": self._own_names, "tag_names": self.tag_names}
        return {split: replace(own, options=own.options | options) for split, own in super().sources().items()}

    def learn(self, rows: RowSamples) -> Mapping[str, Any]:
        """The labels come from the whole file, since a rare one may occur only in the rows that are held out of it."""
        self.task.classes = self.task.classes or self._find_classes(rows.split.table)
        # A model that is not trained keeps to whole words, whatever the data is.
        return self.task.info(rows.without_files() if self.run_type == "train" else ())

    def reading_notes(self) -> list[str]:
        return [*super().reading_notes(), *self.task.notes]

    def sample_as_text(self, batch: Mapping[Any, Any]) -> list[tuple[str, str]]:
        tokens, windows = int(batch["is_central"].sum()), len(batch["input_ids"])
        return [
            ("id", str(batch["id"][0])),
            ("tokens", f"{tokens:,}" + (f" in {windows} windows" if windows > 1 else "")),
        ]

    def _find_classes(self, table: PreparedTable) -> list[str]:
        labels, is_all_tagged = set[str](), True
        for text, entities in _rows_of(table):
            labels.update(own["label"] for own in entities)
            tagged = "".join(text[own["start"] : own["end"]] for own in entities)
            is_all_tagged &= "".join(tagged.split()) == "".join(text.split())
        if self.classes:
            if not is_all_tagged and OUTSIDE not in Scheme(self.classes).prefixes:
                raise SettingError("dataset.classes", "lacks the tag O. List all tags, as in [O,B-PER,I-PER].")
            return self.classes
        ours = {label.casefold(): label for label in sorted(labels, reverse=True)}
        head: list[str] = self.model_needs.get("classes", {}).get("order", [])
        theirs = Scheme(head)
        if head and ours.keys() <= theirs.labels.keys() and (OUTSIDE in theirs.prefixes or is_all_tagged):
            return head
        if not ours:
            raise SettingError(
                "dataset.train",
                f"{table.layout.origin.name} has no entity. Its rows need `tokens` and `tags`, or `text` and "
                "`entities`. If yours have other names, give them as in dataset.columns.tags=NAME.",
            )
        return bio_tags(sorted(ours.values()))


def _rows_of(table: PreparedTable) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for row in range(len(table)):
        cells = json.loads(table.cell("cells", row))
        yield cells["text"], cells.get("entities", [])
