"""What all datasets of images, texts and labels share. A subclass says only where its rows come from."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from framework.data.annotations import checks
from framework.data.annotations.cache import Cache
from framework.data.annotations.from_tables import FromTables
from framework.data.annotations.notes import (
    column_note,
    compare_targets,
    cut_sounds,
    share_of_cut_texts,
    share_of_trained_images,
    sounds_note,
    videos_note,
    warn_of_share,
)
from framework.data.annotations.pairs import decided, without_undecided, without_withheld_scores
from framework.data.annotations.prepared import PreparedTable, Split
from framework.data.annotations.rows import LABEL_ROLES, NUMBERS
from framework.data.annotations.samples import MATCH_CLASSES, Samples
from framework.data.annotations.sound_parts import PART_ROLES
from framework.data.annotations.splitting import divide
from framework.data.annotations.video_checks import check_splits_apart
from framework.data.builder import ANYTHING, Fraction, check_fractions
from framework.data.checks import labels
from framework.data.checks.problems import Kind, Problems
from framework.data.checks.shares import Shares, cut_share
from framework.data.folds import FoldCount, FoldNumber, SplitBy
from framework.data.formats.cells import folded
from framework.data.formats.layout import Layout
from framework.data.items import ignores_pixels
from framework.data.processors.audio import AudioProcessor
from framework.data.processors.base import Item, Processor, collate
from framework.data.processors.image import ImageProcessor
from framework.data.processors.regions import RegionProcessor
from framework.data.processors.text import TextProcessor
from framework.data.processors.tokenizers import split_words
from framework.data.processors.video import VideoProcessor
from framework.errors import abridge
from framework.run_folder.fingerprint import Listed
from framework.targets.classes import BY_ROLE, OneClass, choose_classes, in_order_of
from framework.targets.regression import RealValues
from framework.utils.console import log

_INPUTS = ("image", "features", "text", "audio", "video")
MISSING_LABELS = Kind("Missing columns of labels", "Name yours as in dataset.columns.label=category.")
SPLIT_COLUMN = Kind(
    "Columns that seem to name each row's split",
    "Name such a column in dataset.columns.split, or set that to null to hold rows out by their content.",
)
NO_PAIR = Kind("Missing second texts", "Give every file both texts, or read one with dataset.columns.text_pair=null.")
UNREAD_TEXT = Kind(
    "Texts beside two images that the model would not read",
    "Choose a model that reads them, such as model=vilt or model=concat, or set dataset.columns.text=null.",
)
LINKED_PAIRS = Kind(
    "Pairs that cannot be held out without their images",
    "Name a file in dataset.val, or set dataset.split_by=id to let a second image occur in several splits.",
)
_TEXTS_AT_ONCE, _BYTES_AT_ONCE = 10_000, 2**22


@dataclass(kw_only=True, eq=False)
class TableBuilder(FromTables):
    """The base of datasets whose rows hold images, texts, sounds, videos and labels.

    Args:
        data_dir: The folder for downloads and prepared data. Lockstep fills it in from `env.data_dir`.
        model_needs: The inputs that the model reads, and how it wants them processed. Lockstep fills it in.
        words: The vocabulary of a trained run. Lockstep fills it in.
        target_names: The names of a trained run's numeric targets. Lockstep fills it in.
        text_pairs: Whether a row's second text is read. By default it is, where the file has one.
        classes: The classes in order. By default they are the training split's labels, sorted.
        image_processor: Turns each image into a tensor.
        text_processor: Turns each text into token ids.
        region_processor: Reads each file of precomputed region features.
        audio_processor: Turns each sound into a tensor.
        video_processor: Turns each clip into a tensor.
        val_fraction: The share of the training samples that is held out for validation, if no validation split is
            given.
        test_fraction: The share of the training samples that is held out for testing, if no other split is given.
        folds: The number of folds for cross-validation. The validation split is then one of them.
        fold: The fold that is the validation split, counted from 0.
        split_by: What decides whether a sample is held out. With `content`, copies of a sample stay in one split. With
            `id`, its id, name or position decides.
        max_answers: How many of the commonest answers become classes, in visual question answering.
        mismatch: The share of samples that get the text of another image, for a model that learns to tell those apart.
        check_labels: Whether to refuse labels that look like prices, ids, lists or joined classes.
        check_columns: Whether to refuse columns that seem to be misread or to give the target away.
        check_overlap: Whether to refuse a held-out split of which over half is also in the training split, and
            any video that is in two splits.
    """

    data_dir: str
    model_needs: dict[str, dict[str, Any]] = field(default_factory=dict)
    words: list[str] | None = None
    target_names: list[str] | None = None
    text_pairs: bool | None = None
    classes: list[str | int] | None = None
    image_processor: ImageProcessor = field(default_factory=ImageProcessor)
    text_processor: TextProcessor = field(default_factory=TextProcessor)
    region_processor: RegionProcessor = field(default_factory=RegionProcessor)
    audio_processor: AudioProcessor = field(default_factory=AudioProcessor)
    video_processor: VideoProcessor = field(default_factory=VideoProcessor)
    val_fraction: Fraction = 0.1
    test_fraction: Fraction = 0.1
    folds: FoldCount = None
    fold: FoldNumber = None
    split_by: SplitBy = "content"
    max_answers: PositiveInt = 3129
    mismatch: Annotated[float, Field(ge=0, le=1)] = 0.0
    check_labels: bool = True
    check_columns: bool = True
    check_overlap: bool = True

    def __post_init__(self) -> None:
        check_fractions(self.val_fraction, self.test_fraction)
        if self.classes and len(set(map(str, self.classes))) < len(self.classes):
            raise ValueError("classes names a class twice.")
        self.image_processor.configure(self.model_needs.get("image", {}))
        self.audio_processor.configure(self.model_needs.get("audio", {}))
        self.video_processor.configure(self.model_needs.get("video", {}))
        self.text_processor.configure({"words": self.words} | self.model_needs.get("text", {}))

    @property
    def required_inputs(self) -> list[str]:
        return [name for name in _INPUTS if name in self.model_needs]

    @property
    def reads_all(self) -> bool:
        """Where the model has not said all that it needs, it gets whatever the rows have."""
        return ANYTHING in self.model_needs or not self.required_inputs

    def prepare_data(self) -> None:
        problems = Problems()
        self._tables = {name: self._cache.prepare(self._sources[name], problems) for name in self._source_splits}
        if not self.mismatch and self.run_type != "predict" and all(len(table) for table in self._tables.values()):
            self._check_labels(problems)
        if all(len(table) for table in self._tables.values()):
            self._check_columns(problems)
            self._check_videos_apart(problems)
        problems.raise_if_any(self._problems_file)
        if "train" in self._tables:
            self._divided  # noqa: B018 - This hashes the rows, for the other ranks to find.
        if self.run_type == "train" and "train" in self._tables:
            self._remember_training_rows()
            self._warn_of_unread_text(self._tables["train"].layout)
        if self.run_type == "train":
            self._warn_of_splits()
        if "text" in self.processors():  # This counts the words, for the other ranks to find.
            self.text_processor.fetch()

    def load(self, split: str) -> Samples | None:
        if (rows := self._split(split)) is None:
            return None
        source = self._sources[self._source_split(split)]
        scored = self._decided(rows) if self.run_type == "predict" else rows
        kind = self._targets if scored.is_labelled and (self.run_type != "predict" or self._fits(scored)) else None
        return self._samples(split, rows, source.folders, self.processors(), kind, self.mismatch, self.augments(split))

    def split_shares(self) -> Shares:
        shares, processor = super().split_shares(), self.text_processor
        for name in self.needed_splits if "text" in self._inputs and isinstance(processor, TextProcessor) else ():
            if samples := self.load(name):
                share, key = share_of_cut_texts(samples, processor), "dataset.text_processor.max_length"
                shares[name] |= cut_share(name, share, processor.max_length, key, processor.has_chosen_length)
        for name in self.needed_splits if "audio" in self._inputs else ():
            if samples := self.load(name):
                shares[name] |= cut_sounds(name, samples, self.audio_processor)
        return {name: own | self._trained_images(name) | self._left_out(name) for name, own in shares.items()}

    def _split(self, name: str) -> Split | None:
        split = super()._split(name)
        return split if split is None or self.run_type == "predict" else self._decided(split)

    def _decided(self, split: Split) -> Split:
        is_own_file = split.table is not self._tables.get("train")
        if self._reads_pairs and is_own_file and split.table.layout.label_role == NUMBERS:
            return without_withheld_scores(split)
        classes = self._classes if self._reads_pairs else None
        return decided(split, classes.classes) if classes and classes.role == "label" else split

    def _left_out(self, name: str) -> dict[str, float]:
        whole = super()._split(name)
        share = 1 - len(self._decided(whole)) / len(whole) if whole else 0
        return {"unlabelled_share": share} if share else {}

    def _samples(self, split: str, *arguments: Any) -> Samples:
        return Samples(*arguments)

    def processors(self) -> dict[str, Processor]:
        if self.lacks_words:
            self.text_processor.learn(self.word_counts())
        if self._reads_pairs:
            self.text_processor.take_pairs()
        every: dict[str, Processor] = {
            "image": self.image_processor,
            "features": self.region_processor,
            "text": self.text_processor,
            "audio": self.audio_processor,
            "video": self.video_processor,
        }
        return {name: every[name] for name in self._inputs}

    @ignores_pixels
    def collate(self, items: Sequence[Item]) -> Item:
        return collate(items, self.processors().values())

    def info(self) -> dict[str, Any]:
        info: dict[str, Any] = {}
        train, processors = self._split("train"), self.processors()
        if self.mismatch:
            info |= OneClass(MATCH_CLASSES).info()
        elif self._targets:
            info |= self._targets.info()
            if isinstance(self._targets, OneClass) and self._targets.role == "label" and train is not None:
                counts = checks.label_counts(train)
                info["class_counts"] = [counts.get(name, 0) for name in self._targets.classes]
        elif self.run_type == "predict" and (known := self.model_needs.get("classes")):
            info |= BY_ROLE[known.get("role", "label")](self.classes or known["order"]).info()
        if "image" in processors:
            info["image_shape"] = self.image_processor.shape
        if self._paired_images:
            info["image_pairs"] = True
        if "features" in processors and (samples := self.load("train")):
            info["feature_size"] = samples[0]["features"].shape[1]
        if "audio" in processors:
            info |= self.audio_processor.info()
        if "video" in processors:
            info |= self.video_processor.info()
            info.setdefault("image_shape", info["video_shape"][1:])  # For an image encoder that reads the frames.
            if "audio" in processors:
                info["hears_sound_track"] = not self._tables[self._source_splits[0]].has_input("audio")
        if "text" in processors:
            info["text_pairs"] = self._reads_pairs
        return info | (self.text_processor.info() if "text" in processors else {})

    def data_files(self) -> list[Any]:
        files: list[Any] = [path for name in self._source_splits for path in self._sources[name].files]
        for name, table in self._tables.items():
            for column, folder in self._sources[name].folders.items():
                if column in (*self._inputs, *self._paired_images):
                    files.append(Listed(folder, table.columns[column].unique().drop_null().to_pylist()))
        return files

    def _column_notes(self) -> list[str]:
        roles = {*self._inputs, *self._paired_images, *LABEL_ROLES, "id", "split"}
        roles |= {"text_pair"} if self._reads_pairs else set()
        roles |= set(PART_ROLES) if {"audio", "video"} & {*self._inputs} else set()
        notes = {column_note(table.layout, roles): name for name, table in reversed(self._tables.items())}
        if len(notes) == 1:
            return [f"Columns: {note}" for note in notes if note]
        return [f"Columns of {name}: {note}" for note, name in reversed(notes.items()) if note]

    def reading_notes(self) -> list[str]:
        own = self._column_notes()
        if any(map(self._left_out, self.needed_splits)):
            own.append(
                "Pairs labelled - or -1 have no class, and are left out, unless dataset.classes lists that label."
            )
        if "audio" in self._inputs and "train" in self._tables and (samples := self.load("train")):
            own.append(sounds_note(samples))
        if "video" in self._inputs and "train" in self._tables and (samples := self.load("train")):
            own.append(videos_note(samples, self.video_processor.frames))
        return own

    @property
    def lacks_words(self) -> bool:
        return "text" in self._inputs and self.text_processor.lacks_words

    def word_counts(self) -> Mapping[str, int]:
        """Count the words of the training split."""
        self._training_table("words")
        train = self._divided["train"]

        def count() -> Mapping[str, int]:
            counts: Counter[str] = Counter()
            for texts in train.table.columns.select(["text", "text_pair"] if self._reads_pairs else ["text"]).columns:
                step = max(1, min(_TEXTS_AT_ONCE, _BYTES_AT_ONCE * len(texts) // max(1, texts.nbytes)))
                for start in range(0, len(train), step):
                    rows = train.rows[start : start + step]
                    some = texts[rows[0] : rows[-1] + 1].take(rows - rows[0])
                    counts.update(split_words(" ".join(some.to_pylist())))
            return counts

        return dict(self._cache.remembered(train.table, self._division, count))

    def image_files(self, split: str) -> set[str]:
        if (rows := self._split(split)) is None:
            return set()
        folder = os.path.realpath(self._sources[self._source_split(split)].images)
        names = rows.column("image").unique().drop_null().to_pylist()
        return {os.path.normpath(os.path.join(folder, name)) for name in names}

    @cached_property
    def _cache(self) -> Cache:
        inputs = {*self.required_inputs, *self._paired_images, *(["image", ANYTHING] if self.reads_all else [])}
        return Cache(self.data_dir, inputs, getattr(self.image_processor, "max_value", None))

    @cached_property
    def _inputs(self) -> list[str]:
        table = self._tables[self._source_splits[0]]
        present = [name for name in _INPUTS if self.reads_all and table.has_input(name)]
        return [name for name in _INPUTS if name in (*self.required_inputs, *present)]

    @property
    def _reads_pairs(self) -> bool:
        has_pairs = any(table.has("text_pair") for table in self._tables.values())
        return (has_pairs if self.text_pairs is None else self.text_pairs) and "text" in self._inputs

    @property
    def _paired_images(self) -> list[str]:
        """Name the roles of a sample's two images, if it has two."""
        return []

    @cached_property
    def _targets(self) -> OneClass | RealValues | None:
        role = next(filter(None, (table.layout.label_role for table in self._tables.values())), None)
        if role == NUMBERS:
            return RealValues(
                next(table.layout.classes or [] for table in self._tables.values() if table.layout.label_role)
            )
        classes = [str(name) for name in self.classes or []]
        if role and not classes and "train" in self.needed_splits:
            if "train" in self._tables:
                # A rare class may fall wholly into a part that is held out, which is no mistake of the user's.
                pools = [self._divided["train"] if role == "answers" else divide(self._tables["train"], {})["train"]]
            else:
                pools = [Split(table) for table in self._tables.values() if table.layout.label_role]
            counts = sum((Counter(checks.label_counts(pool)) for pool in pools), Counter[str]())
            known = without_undecided(counts) if self._reads_pairs and role == "label" else counts
            found = pools[0].table.layout.classes or choose_classes(role, known, self.max_answers)
            classes = in_order_of(self.model_needs, found, trains=self.run_type == "train")
        return BY_ROLE[role](classes) if role and classes and not self.mismatch else None

    @property
    def _label_column(self) -> str:
        columns = getattr(self, "columns", None) or {}
        named = [repr(name) for role, name in columns.items() if name and role in LABEL_ROLES]
        return named[0] if named else "'label', 'labels' or 'answers'"

    @property
    def _needs_labels(self) -> bool:
        return "label" in self.model_needs

    @property
    def _wants_numbers(self) -> bool:
        return bool(self.model_needs.get("label", {}).get("real"))

    @property
    def _classes(self) -> OneClass | None:
        """Give the classes if each label must be one of them, which a person's answer need not be."""
        return self._targets if isinstance(self._targets, OneClass) and self._targets.role != "answers" else None

    def _fits(self, split: Split) -> bool:
        """A prediction needs no labels, so it leaves out those that it cannot use."""
        if self._targets is None or split.column("labels").null_count:
            return False
        if isinstance(self._targets, RealValues):
            return list(map(folded, split.table.layout.classes or ())) == list(map(folded, self.target_names or ()))
        return self._classes is None or checks.label_counts(split).keys() <= set(self._classes.classes)

    def _check_labels(self, problems: Problems) -> None:
        targets, splits = self._targets, {name: self._split(name) for name in self.needed_splits}
        if (train := splits.get("train")) is not None:
            if self._needs_labels and not train.is_labelled:
                unread = train.table.layout.unread
                detail = f"no {self._label_column} to learn"
                if unread:
                    detail += f", only {abridge(unread)}"
                problems.add(MISSING_LABELS, self._sources["train"].name, detail)
                return
            if self._needs_labels and "val" in self._tables and not self._tables["val"].layout.label_role:
                self._check_unlabelled_val(problems)
            if self._classes and not self.classes and not train.table.layout.classes:
                self._check_found_classes(train.table, self._classes, problems)
        if isinstance(targets, RealValues) and self.target_names:
            compare_targets(targets.names, self.target_names)
        for split in splits.values():
            if targets and split is not None and split.is_labelled:
                checks.check_labelling(split, targets.role, problems)
                if self._classes:
                    checks.check_classes(split, self._classes.classes, problems)
                elif targets.role == NUMBERS and train is not None:
                    checks.check_targets(split, train, problems)

    def _check_unlabelled_val(self, problems: Problems) -> None:
        name, known = self._sources["val"].name, set(map(folded, self._tables["train"].layout.unread))
        others = [column for column in self._tables["val"].layout.unread if folded(column) not in known]
        if others and self.check_columns:
            remedy = "If one holds its labels, rename it; if it has none, set dataset.val=null"
            problems.add(MISSING_LABELS, name, f"no {self._label_column}, but {abridge(others)}. {remedy}")
        else:
            log.warning(f"{name} has no column {self._label_column}, so the run is not validated.")

    def _check_columns(self, problems: Problems) -> None:
        for table in self._tables.values() if self._reads_pairs else ():
            if not table.has("text_pair"):
                problems.add(NO_PAIR, table.layout.origin.name, "it has one text a row, and the model reads pairs")
        if self._paired_images and self.run_type == "train":
            self._check_image_pairs(self._tables["train"], problems)
        if self.run_type != "train" or not self.check_columns or self._source_splits != ["train"]:
            return
        table = self._tables["train"]
        if not table.has("split") and (self.folds or any(self._fractions.values())):
            for column in self._unread_split_columns(table):
                problems.add(SPLIT_COLUMN, table.layout.origin.name, f"'{column}' is not read as the split")

    def _check_image_pairs(self, table: PreparedTable, problems: Problems) -> None:
        name = table.layout.origin.name
        if "text" not in self._inputs and (texts := table.layout.columns.get("text")):
            problems.add(UNREAD_TEXT, name, f"it has '{texts[0]}'")
        groups = None if problems or table.has("split") else self._groups(table)
        if groups is not None and (most := np.unique(groups, return_counts=True)[1].max()) > len(table) / 2:
            problems.add(LINKED_PAIRS, name, f"shared images link {most:,} of its {len(table):,} rows")

    def _check_videos_apart(self, problems: Problems) -> None:
        if "video" not in self._inputs or self.run_type != "train" or not self.check_overlap:
            return
        splits = {}
        for name in self.needed_splits:
            source = self._source_split(name)
            # Naming the training data as a held-out split shows what was learnt, and misleads nobody.
            if (rows := self._split(name)) and (source == "train" or not self._is_training_data(source)):
                splits[name] = rows, self._sources[source].folders["video"]
        if self._sources.keys() >= {"val", "test"} and self._sources["val"].name == self._sources["test"].name:
            splits.pop("test", None)  # Many sets have one held-out split, which then serves as both.
        check_splits_apart(splits, self._cache.folder, problems)

    def _unread_split_columns(self, table: PreparedTable) -> list[str]:
        return table.layout.split_columns

    def _check_found_classes(self, table: PreparedTable, targets: OneClass, problems: Problems) -> None:
        if self.check_labels:
            separators = getattr(self, "label_separators", "")
            checks.check_found_classes(divide(table, {})["train"], separators, problems, self._reads_pairs)
        if self._needs_labels and targets.role == "label" and len(targets.classes) == 1:
            problems.add(labels.ONE_CLASS, table.layout.origin.name, f"every row has the label '{targets.classes[0]}'")

    def _warn_of_unread_text(self, layout: Layout) -> None:
        for name in layout.unread_texts[:1]:
            log.warning(
                f"The column '{name}' of {layout.origin.name} holds text too, and is not read. Set "
                f"dataset.columns.text_pair to '{name}' to read it as a second text, or to null to ignore it."
            )

    def _warn_of_splits(self) -> None:
        splits = {name: split for name in self.needed_splits if (split := self._split(name)) is not None}
        for name, split in splits.items():
            if name == "train" or "train" not in splits:
                continue
            if self._classes:
                labels.warn_of_untrained(name, checks.label_counts(split), checks.label_counts(splits["train"]))
            if self._source_split(name) == "train" and not split.table.has("split"):
                warn_of_share(name, split, self._shares[name], self._groups(split.table))

    def _trained_images(self, name: str) -> dict[str, float]:
        if name == "train" or "train" not in self.needed_splits:
            return {}
        split, train = self._split(name), self._split("train")
        if split is None or train is None or not (split.table.has("text") and split.table.has("image")):
            return {}
        return share_of_trained_images(split, train) if self._has_images_of_train(name) else {}

    def _has_images_of_train(self, split: str) -> bool:
        return self._sources[self._source_split(split)].images == self._sources["train"].images
