"""A folder of sounds, whose labels are in their folders' names or their own."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from framework.config.run_hash import full_digest
from framework.data.annotations.named_columns import NamedColumns
from framework.data.annotations.rows import AnnotatedRow, Source
from framework.data.annotations.split_rules import Rules, SplitRules, typed
from framework.data.builder import SPLIT_NAMES, SPLITS
from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.datasets.class_folders import Selection, find_splits
from framework.data.formats.cells import folded
from framework.data.formats.layout import Layout, Records
from framework.data.processors.media import SOUNDS
from framework.data.remote import copies
from framework.errors import abridge
from framework.run_folder.fingerprint import Folder
from framework.utils.console import log

OTHER_NAMES = Kind("Files whose names do not fit", "Rename or remove them, or change dataset.pattern.")
_FIELD = re.compile(r"\{(\w*)\}")


@dataclass(kw_only=True, eq=False)
class AudioFolder(NamedColumns):
    """Reads sounds from `root/CLASS/*` or `root/{train,val,test}/CLASS/*`.

    Args:
        root: The folder of sounds.
        train: The folder of the training split, if its name does not say so.
        val: The folder of the validation split, if its name does not say so.
        test: The folder of the test split, if its name does not say so.
        pattern: Reads the label from each file's name, as in `{label}_{speaker}_{take}`.
        splits: A rule for each held-out split, on the parts of `pattern`, such as `{test: take < 5}`.
        exclude: Patterns for the names of files and folders to leave out.
        check_files: Whether to refuse files that must be converted first.
    """

    root: str
    train: str | None = None
    val: str | None = None
    test: str | None = None
    pattern: str | None = None
    splits: Rules = field(default_factory=dict)
    exclude: list[str] = field(default_factory=list)
    check_files: bool = True

    def __post_init__(self) -> None:
        if self.columns:
            raise ValueError("a folder has no columns. See pattern.")
        super().__post_init__()
        self._selection = Selection(SOUNDS, self.exclude, self.check_files)
        if self._named and not self.train:
            raise ValueError("with val or test, name the training folder in train too.")
        if unknown := SplitRules(self.splits).names - self._matcher.groupindex.keys():
            raise ValueError(f"splits reads {abridge(unknown)}, which pattern lacks. Add {{{min(unknown)}}} to it.")

    @property
    def required_inputs(self) -> list[str]:
        return list(dict.fromkeys([*super().required_inputs, "audio"]))

    def prepare_data(self) -> None:
        copies.fetch(self.data_dir, self.root)
        self._files  # noqa: B018
        for note in self._selection.notes:
            log.info(note)
        super().prepare_data()

    def sources(self) -> dict[str, Source]:
        options = self._options | {"files": full_digest(self._files), "pattern": self.pattern, "splits": self.splits}
        return {"train": Source(str(self._root), self._rows, [], self._root, self._root, options)}

    def data_files(self) -> list[Any]:
        return [Folder(self._root / name, SOUNDS.suffixes) for name in self._named.values() or ["."]]

    def _column_notes(self) -> list[str]:
        return []

    @property
    def _root(self) -> Path:
        return copies.local_path(self.data_dir, self.root)

    @property
    def _named(self) -> dict[str, str]:
        return {split: name for split in SPLITS if (name := getattr(self, split))}

    @cached_property
    def _matcher(self) -> re.Pattern[str]:
        """Compile the pattern for the end of a path. `{}` and `*` stand for a part that is not needed."""
        parts = _FIELD.split(self.pattern or "*")
        names = [folded(name) for name in parts[1::2] if name]
        if (
            len(set(names)) < len(names)
            or not all(map(str.isidentifier, names))
            or len(parts) + str(parts).count("*") > 17
        ):
            raise ValueError("pattern takes up to 8 parts with different names, as in '{label}_{speaker}_{take}'.")
        parts[::2] = [re.escape(text).replace(r"\*", "[^/]*") for text in parts[::2]]
        parts[1::2] = [f"(?P<{folded(name)}>[^/]+?)" if name else "[^/]+?" for name in parts[1::2]]
        return re.compile("(?:.*/)?" + "".join(parts), re.DOTALL)

    @cached_property
    def _files(self) -> list[tuple[str, str | None, str | None]]:
        """Each one's path, and the label and split that its folders give it."""
        if "label" not in self._matcher.groupindex:
            found, has_folders = find_splits(self._root, self._named, self.classes or (), self._selection)  # type: ignore[arg-type]
            return [(file.path, file.label, split if has_folders else None) for split in found for file in found[split]]
        files: list[tuple[str, str | None, str | None]] = []
        places = [self._root / folder for folder in self._named.values()]
        for split, folder in self._named.items() or [(None, "")]:
            for parts in self._selection.files_in(self._root / folder, f"dataset.{split or 'root'}", places):
                named = (SPLIT_NAMES[part.lower()] for part in parts[:-1] if part.lower() in SPLIT_NAMES)
                files.append((str(Path(folder, *parts)), None, split or next(named, None)))
        return files

    def _rows(self, layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
        layout.origin, rules = Origin(str(self._root), "file"), SplitRules(self.splits)

        def finish(row: AnnotatedRow, record: Any) -> AnnotatedRow:
            if not rules.names or row.split not in (None, "train"):
                return row
            return row._replace(
                split=rules.split_of({name: typed(record["parts"][name]) for name in rules.names}, row.id)
            )

        yield from self._columns().rows(self._records(problems), layout, problems, finish)
        rules.check_all_met(str(self._root), problems)

    def _records(self, problems: Problems) -> Records:
        has_splits = any(split for _, _, split in self._files)
        for number, (path, label, split) in enumerate(self._files, 1):
            if found := self._matcher.fullmatch(path.rpartition(".")[0]) or self._matcher.fullmatch(path):
                record = {"id": path, "audio": path, "label": found.groupdict().get("label", label), "parts": found}
                yield number, record | ({"split": split or "train"} if has_splits else {})
            else:
                problems.add(OTHER_NAMES, str(self._root / path), f"it is not like {self.pattern}")
