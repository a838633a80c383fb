"""A dataset that Hugging Face's `datasets` can load."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.data.builder import SPLITS
from framework.data.checks.problems import Origin, Problems
from framework.data.tables.named_columns import NamedColumns
from framework.data.tables.rows import Layout, Row, Source
from framework.errors import SettingError
from framework.utils.files import visible_files
from framework.utils.imports import optional
from framework.utils.pretrained import explaining_downloads


@dataclass(kw_only=True, eq=False)
class HuggingFace(NamedColumns):
    """`name` is on the hub, or a folder. `train`, `val` and `test` name its splits, or slices such as train[:10%]."""

    name: str
    subset: str | None = None
    revision: str | None = None
    train: str = "train"
    val: str | None = None
    test: str | None = None

    def sources(self) -> dict[str, Source]:
        if self._folder.is_file():
            raise SettingError("dataset.name", f"{self.name} is a file. Name its folder, or use dataset=annotations.")
        # The library leaves its caches beside a saved dataset.
        files = [path for path in visible_files(self._folder) if not path.name.startswith("cache-")]
        return {split: self._source(name, files) for split in SPLITS if (name := getattr(self, split))}

    def _source(self, split: str, files: list[Path]) -> Source:
        options = self._options | {"subset": self.subset, "revision": self.revision}
        return Source(f"{self.name} ({split})", lambda *sink: self._rows(split, *sink), files, Path(), Path(), options)

    @property
    def _folder(self) -> Path:
        return Path(self.name).expanduser()

    def _rows(self, split: str, layout: Layout, problems: Problems) -> Iterator[Row]:
        library, columns = optional("datasets"), self._columns()
        with explaining_downloads(self.name):
            dataset = self._load(library, split)
        for name, feature in dataset.features.items():
            if isinstance(feature, library.Image):  # Its bytes are passed on as they are.
                dataset = dataset.cast_column(name, library.Image(decode=False))
        found = columns.find(dataset.column_names)
        role = columns.label_role(found)
        feature = dataset.features[found[role]] if role else None
        if role == "labels" and isinstance(feature, library.ClassLabel) and role not in self.columns:
            columns = self._columns(label=found[role])  # transformers' models call their one target `labels`.
        classes = getattr(getattr(feature, "feature", feature), "names", None)
        layout.origin, layout.classes = Origin(layout.origin.name, "row"), classes
        if classes and role:
            dataset = (record | {found[role]: _named(record[found[role]], classes)} for record in dataset)
            columns.trust(classes)
        return columns.rows(enumerate(dataset, 1), layout, problems)

    def _load(self, library: Any, split: str) -> Any:
        if not any((self._folder / name).exists() for name in ("dataset_dict.json", "state.json")):
            name = str(self._folder) if self._folder.is_dir() else self.name
            load = functools.partial(library.load_dataset, name, self.subset, split=split, revision=self.revision)
            if (dataset := load()).info.builder_name != "csv":
                return dataset
            # pandas would read the text 'null' as no value, and 007 as 7. Whole numbers stay ids.
            kept = {self._columns().find(dataset.column_names).get("id")}
            text = {
                name: library.Value("string") if isinstance(kind, library.Value) and name not in kept else kind
                for name, kind in dataset.features.items()
            }
            return load(features=library.Features(text), keep_default_na=False)
        saved = library.load_from_disk(str(self._folder))  # From save_to_disk, which knows no slices.
        splits = saved if isinstance(saved, library.DatasetDict) else {"train": saved}
        slices = library.ReadInstruction.from_spec(split).to_absolute({name: len(own) for name, own in splits.items()})
        return library.concatenate_datasets([splits[own.splitname].select(range(own.from_, own.to)) for own in slices])


def _named(value: Any, classes: list[str]) -> Any:
    """-1 stands for no label."""
    if isinstance(value, list):
        return [_named(item, classes) for item in value]
    return None if value is None or value < 0 else classes[value]
