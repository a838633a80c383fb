"""A dataset that Hugging Face's `datasets` can load."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework.data.builder import SPLITS
from framework.data.tables.builder import TableBuilder
from framework.data.tables.columns import Columns, Role
from framework.data.tables.problems import Origin, Problems
from framework.data.tables.rows import Layout, Row, Source
from framework.utils.imports import optional
from framework.utils.pretrained import explaining_downloads


@dataclass(kw_only=True, eq=False)
class HuggingFace(TableBuilder):
    """`name` is on the hub, or a folder. `train`, `val` and `test` name its splits, or slices such as train[:10%]."""

    name: str
    subset: str | None = None
    revision: str | None = None
    train: str = "train"
    val: str | None = None
    test: str | None = None
    columns: dict[Role, str | None] = field(default_factory=dict)
    label_separators: str = ",;|"

    def sources(self) -> dict[str, Source]:
        return {split: self._source(name) for split in SPLITS if (name := getattr(self, split))}

    def _source(self, split: str) -> Source:
        columns = Columns(self.columns, self.required_inputs, self.label_separators)

        def read(layout: Layout, problems: Problems) -> Iterator[Row]:
            layout.origin = Origin(layout.origin.name, "row")
            return columns.rows(enumerate(self._records(split, columns, layout), 1), layout, problems)

        files = sorted(path for path in self._folder.rglob("*") if path.is_file()) if self._folder.is_dir() else []
        options = {name: getattr(self, name) for name in ("subset", "revision", "columns", "label_separators")}
        return Source(f"{self.name} ({split})", read, files, Path(), Path(), options)

    @property
    def _folder(self) -> Path:
        return Path(self.name).expanduser()

    def _records(self, split: str, columns: Columns, layout: Layout) -> Iterator[dict[str, Any]]:
        library = optional("datasets")
        with explaining_downloads(self.name):
            if (self._folder / "dataset_dict.json").exists():  # From save_to_disk.
                dataset = library.load_from_disk(str(self._folder / split))
            else:
                name = str(self._folder) if self._folder.is_dir() else self.name
                dataset = library.load_dataset(name, self.subset, split=split, revision=self.revision)
        for name, feature in dataset.features.items():
            if isinstance(feature, library.Image):  # Its bytes are passed on as they are.
                dataset = dataset.cast_column(name, library.Image(decode=False))
        found = columns.find(dataset.column_names)
        labels = found.get("labels") or found.get("label")
        feature = dataset.features[labels] if labels else None
        layout.classes = getattr(getattr(feature, "feature", feature), "names", None)
        for record in dataset:
            yield record | {labels: _named(record[labels], layout.classes)} if layout.classes else record


def _named(value: Any, classes: list[str]) -> Any:
    """-1 stands for no label."""
    if isinstance(value, list):
        return [_named(item, classes) for item in value]
    return None if value is None or value < 0 else classes[value]
