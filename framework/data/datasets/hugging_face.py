"""A dataset that Hugging Face's `datasets` can load."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.data.annotations.named_columns import NamedColumns
from framework.data.annotations.rows import AnnotatedRow, Source
from framework.data.builder import SPLIT_NAMES, SPLITS
from framework.data.checks.problems import Origin, Problems
from framework.data.formats.cells import as_label
from framework.data.formats.layout import Layout
from framework.errors import SettingError
from framework.utils.console import log
from framework.utils.files import visible_files
from framework.utils.imports import optional
from framework.utils.pretrained import explaining_downloads


@dataclass(kw_only=True, eq=False)
class HuggingFace(NamedColumns):
    """Reads any dataset that Hugging Face's `datasets` can load.

    Args:
        name: The dataset's name on the hub, or a folder.
        subset: The name of its configuration.
        revision: Its commit, branch or tag on the hub.
        train: The split to train on, or a slice such as `train[:10%]`.
        val: The split to validate on.
        test: The split to test on.
    """

    name: str
    subset: str | None = None
    revision: str | None = None
    train: str | None = "train"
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

    def _rows(self, split: str, layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
        library, columns = optional("datasets"), self._columns()
        with explaining_downloads(self.name):
            dataset, layout.splits = self._load(library, split)
        for name, feature in dataset.features.items():
            if isinstance(feature, library.Image | library.Audio | library.Video):  # Its bytes are passed on.
                dataset = dataset.cast_column(name, type(feature)(decode=False))
        found = columns.find(dataset.column_names)
        role = columns.label_role(found)
        feature = dataset.features[found[role]] if role else None
        if role == "labels" and isinstance(feature, library.ClassLabel) and role not in self.columns:
            columns = self._columns(label=found[role])  # transformers' models call their one target `labels`.
        classes = _distinct(getattr(getattr(feature, "feature", feature), "names", None) or []) or None
        layout.origin, layout.classes = Origin(layout.origin.name, "row"), classes
        if classes and role:
            dataset = (record | {found[role]: _named(record[found[role]], classes)} for record in dataset)
            columns.trust(classes)
        return columns.rows(enumerate(dataset, 1), layout, problems)

    def _warn_of_splits(self) -> None:
        super()._warn_of_splits()
        named = " ".join(filter(None, (self.train, self.val, self.test)))
        for name in self._tables["train"].layout.splits if "train" in self._tables else ():
            if (split := SPLIT_NAMES.get(name, "train")) not in self._sources and name not in named:
                log.warning(f"The {name} split of {self.name} is not read. To use it, set dataset.{split}={name}.")

    def _load(self, library: Any, split: str) -> tuple[Any, list[str]]:
        """Return the split, and the names of all the dataset's splits."""
        if not any((self._folder / name).exists() for name in ("dataset_dict.json", "state.json")):
            name = str(self._folder) if self._folder.is_dir() else self.name
            load = functools.partial(library.load_dataset, name, self.subset, split=split, revision=self.revision)
            if (dataset := load()).info.builder_name != "csv":
                return dataset, list(dataset.info.splits or ())
            # pandas would read the text 'null' as no value, and 007 as 7. Whole numbers stay ids.
            kept = {self._columns().find(dataset.column_names).get("id")}
            text = {
                name: library.Value("string") if isinstance(kind, library.Value) and name not in kept else kind
                for name, kind in dataset.features.items()
            }
            return load(features=library.Features(text), keep_default_na=False), list(dataset.info.splits or ())
        saved = library.load_from_disk(str(self._folder))  # From save_to_disk, which knows no slices.
        splits = saved if isinstance(saved, library.DatasetDict) else {"train": saved}
        slices = library.ReadInstruction.from_spec(split).to_absolute({name: len(own) for name, own in splits.items()})
        # A saved dataset keeps the format that it was last given, which may hide columns.
        parts = [splits[own.splitname].with_format(None).select(range(own.from_, own.to)) for own in slices]
        return library.concatenate_datasets(parts), list(splits)


def _distinct(names: list[str]) -> list[str]:
    """Names that differ only by a space at the end, as two kinds of crane may, stay two classes."""
    own = list(map(as_label, names))
    return [name if own.index(name) == number else f"{name} ({number})" for number, name in enumerate(own)]


def _named(value: Any, classes: list[str]) -> Any:
    """-1 stands for no label."""
    if isinstance(value, list):
        return [_named(item, classes) for item in value]
    return None if value is None or value < 0 else classes[value]
