"""Recordings with their transcripts."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from framework.contracts import Batch, Sample
from framework.data.annotations.contents import FEWEST_GROUPS, least_of_equals
from framework.data.annotations.prepared import PreparedTable, Split, subject_ids
from framework.data.annotations.rows import AnnotatedRow, Source
from framework.data.annotations.sound_parts import PART_ROLES
from framework.data.builder import Needs
from framework.data.checks.images import in_threads
from framework.data.checks.problems import Kind, Problems
from framework.data.column_values import BAD_ROW
from framework.data.datasets.rows import Rows, RowSamples
from framework.data.formats.cells import as_split, as_text
from framework.data.formats.layout import Layout
from framework.data.processors.audio_io import seconds_of
from framework.errors import SettingError, abridge, suggest
from framework.tasks.speech.manifests import USUAL_NAMES, manifest_rows
from framework.tasks.speech.metrics import normalized

NO_WORDS = Kind("Empty transcripts", "Write what is said, or remove these rows.")
TOO_LONG = Kind(
    "Training recordings that are longer than the model's window",
    "Divide each into rows with an offset and a duration, or leave them out with dataset.skip_long=true.",
)


@dataclass(kw_only=True, eq=False)
class Transcripts(Rows):
    """Reads recordings and their transcripts from a manifest in JSONL, JSON, CSV, TSV, Parquet or Excel.

    Args:
        task: The task, as a component with a `_target_`.
        train: The training manifest. A column `split` may assign its rows to train, val and test.
        val: The validation manifest. Without one, `val_fraction` of the training speakers or recordings are held out.
        test: The test manifest. If `train` is the only one, `test_fraction` of them are held out.
        root: The folder or URL from which these paths start.
        files: The folder from which the paths in the rows start. By default, it is each manifest's own folder.
        columns: The column for `audio`, `text`, `speaker`, `start`, `end`, `duration`, `id` or `split`, where it has
            no usual name. With null, such a column is ignored.
        val_fraction: The share that is held out for validation.
        test_fraction: The share that is held out for the test.
        folds: The number of folds, for cross-validation.
        fold: The fold that validates, from 0.
        split_by: With `content`, each speaker and all copies of a file stay in one split. With `id`, only the parts of
            one file do.
        check_overlap: Whether to refuse a held-out manifest of which much is also in the training one.
        data_dir: The folder for prepared data, which Lockstep fills in.
        skip_long: Whether training leaves out recordings that are longer than the model's window. Otherwise they are
            refused.
        model_needs: How the model wants its sounds and texts, which Lockstep fills in.
    """

    train: str | None = None
    skip_long: bool = False
    model_needs: Needs = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._named, self.columns, known = self.columns, {}, [*USUAL_NAMES, *PART_ROLES]
        if unknown := sorted(self._named.keys() - set(known)):
            raise ValueError(f"a manifest has no column '{unknown[0]}'. {suggest(unknown[0], known)}")
        if "speech" not in self.model_needs:
            raise SettingError("model", "does not say how it hears speech. Use framework.models.SpeechRecognizer.")
        self.task.speech = self.model_needs["speech"]
        super().__post_init__()

    def learn(self, rows: RowSamples) -> Mapping[str, Any]:
        texts = (row["text"] for row in rows.without_files() if "text" in row)
        learnt: Mapping[str, Any] = self.task.learn(texts, trains=self.run_type == "train")
        return learnt

    def reading_notes(self) -> list[str]:
        notes, train = [], self._split("train") if "train" in self.needed_splits else None
        if train and self.split_by == "content" and any(self._fractions.values()) and _has_speakers(train.table):
            notes.append("Whole speakers are held out. With dataset.columns.speaker=null, recordings would be.")
        if train and (skipped := len(self._divided["train"]) - len(train)):
            notes.append(f"Training leaves out {skipped:,} recordings of over {self.task.window:g} seconds.")
        if characters := self.info().get("characters"):
            notes.append(f"The model's vocabulary gains {abridge(map(repr, characters), 40)}.")
        return notes

    def sample_as_text(self, batch: Batch) -> list[tuple[str, str]]:
        shown = [("audio", f"{batch['prompt'][0]}, {batch['samples'][0] / self.task.rate:.1f} seconds")]
        if "references" in batch:
            shown.append(("text", f"{batch['references'][0][0]!r:.300}"))
            shown.append(("tokens", abridge(self.task.tokenizer.convert_ids_to_tokens(batch["targets"][0]), 40)))
        return shown

    def _source(self, split: str) -> Source:
        source = super()._source(split)
        read = partial(self._read, Path(source.name), source.images, split)
        return replace(source, read=read, options=source.options | {"names": self._named})

    def _read(self, path: Path, folder: Path, split: str, layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
        for place, row in manifest_rows(path, folder, self._named, split == "train", layout, problems):
            try:
                cells = {"text": as_text(row["text"], "transcript")} if "text" in row else {}
                own = as_split(row["split"]) if "split" in row and split == "train" else None
                speaker = as_text(row.get("speaker"), "speaker").strip()
            except ValueError as error:
                problems.add(BAD_ROW, layout.origin.at(place), str(error))
                continue
            if cells and not normalized(cells["text"]):
                problems.add(NO_WORDS, layout.origin.at(place), f"its transcript is {cells['text']!r:.60}")
                continue
            sound = {"audio": row["audio"], "part": row["part"], "labels": [speaker] if speaker else None}
            yield AnnotatedRow(place, row["id"], split=own, cells=json.dumps(cells), **sound)

    def _samples(self, source: str, rows: Split, augments: bool = False) -> RowSamples:
        return _Recordings(rows, self._task, self._sources[source].images, self._media, augments)

    def _groups_by_content(self, table: PreparedTable) -> Any:
        """Keep speakers together or, if there are too few, files or, if there are too few of those, only copies."""
        files = super()._groups_by_content(table)
        if _has_speakers(table):
            speakers = [own[0] if own else str(file) for own, file in zip(_speakers(table), files, strict=True)]
            return least_of_equals(subject_ids(speakers), files)
        if len(np.unique(files)) >= FEWEST_GROUPS:
            return files
        return (self._hashes_of("train", table)["ids"] >> np.uint64(1)).astype(np.int64)

    def _split(self, name: str) -> Split | None:
        rows = super()._split(name)
        if name != "train" or not rows or not self.skip_long:
            return rows
        kept = np.zeros(len(rows.table), bool)
        kept[rows.rows] = self._seconds(rows.table)[rows.rows] <= self.task.window
        return Split(rows.table, kept)

    def _check_rows(self, source: str, samples: RowSamples, problems: Problems) -> None:
        super()._check_rows(source, samples, problems)
        if source == "train" and self.run_type == "train" and (train := self._split("train")):
            seconds, window = self._seconds(train.table), self.task.window
            for row in train.rows[seconds[train.rows] > window]:
                detail = f"it lasts {seconds[row]:g} seconds, and the window {window:g}"
                problems.add(TOO_LONG, train.table.place_of(row), detail)

    def _seconds(self, table: PreparedTable) -> Any:
        """Return the length of each row of the training manifest."""
        samples = self._samples("train", Split(table))

        def length(row: int) -> float:
            try:
                return seconds_of(samples.sound(row))
            except ValueError:  # The table's own checks report it.
                return 0.0

        def lengths() -> list[float]:
            return list(in_threads(len(table), length))

        return np.array(self._cache.remembered(table, "seconds", lengths) if table.path.exists() else lengths())


class _Recordings(RowSamples):
    def read(self, index: int) -> Sample:
        return super().read(index) | {"audio": self.sound(index)}


def _speakers(table: PreparedTable) -> list[list[str] | None]:
    """The prepared table holds a row's speaker as its label."""
    speakers: list[list[str] | None] = table.columns["labels"].to_pylist()
    return speakers


def _has_speakers(table: PreparedTable) -> bool:
    return len({own[0] for own in _speakers(table) if own}) >= FEWEST_GROUPS
