"""Images with the boxes of their objects."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveFloat

from framework.contracts import Batch, Column
from framework.data.annotations.cache import Cache, stamp_of_many
from framework.data.annotations.from_tables import FromTables
from framework.data.annotations.prepared import PreparedTable
from framework.data.annotations.rows import AnnotatedRow, Source
from framework.data.builder import SPLITS, Fraction, Needs, check_fractions
from framework.data.checks.images import in_threads
from framework.data.checks.paths import FileFinder
from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.datasets.rows import RowSamples
from framework.data.folds import FoldCount, FoldNumber
from framework.data.formats.coco_instances import UNKNOWN_CLASS
from framework.data.formats.layout import Layout
from framework.data.processors.image import Steps, pipeline_of
from framework.data.processors.image_io import SUFFIXES
from framework.data.processors.orientation import AnnotatedOn, Frame, frame_of
from framework.data.remote import copies
from framework.data.task_adapter import TaskAdapter
from framework.errors import SettingError, abridge, suggest
from framework.run_folder.fingerprint import Listed
from framework.tasks.detection.data.annotated import Listing, checked_objects
from framework.tasks.detection.data.layouts import Finder, Splits
from framework.utils.console import log

UNFIT_IMAGE = Kind("Images that cannot be used", "If they lie in another folder, name it in dataset.images.")
NO_OBJECTS = Kind(
    "Training splits without any object",
    "Name the annotations, and not only the images. YOLO's labels lie in labels/ beside images/, or beside each image.",
)
_CROPPED = 640  # This is the side that a step such as RandomResizedCrop gives, unless it is told another.


@dataclass(kw_only=True, eq=False)
class Objects(FromTables):
    """Reads images and the boxes of their objects from COCO, YOLO or Pascal VOC, and finds out which it is.

    Args:
        task: The task, as a component with a `_target_`.
        train: A COCO file, a YOLO `data.yaml`, a list in VOC's `ImageSets`, or a folder. If it holds several splits,
            they are all used.
        val: The validation split, in any of these forms. Without one, `val_fraction` of the images are held out.
        test: The test split. If there is only a training split, `test_fraction` of its images are held out.
        root: The folder or URL from which these paths start.
        images: The folder of the images of COCO or VOC. By default it is sought near the annotations.
        class_names: The names of YOLO's classes in the order of their numbers, where no file lists them.
        augmentations: The steps of torchvision's `transforms.v2` that change a training image and its boxes, by name.
        annotated_on: Whether boxes were drawn on photographs as EXIF turns them, or on their pixels as they are stored.
            With `auto`, the width and height that the annotations state must tell.
        skip_empty_boxes: Whether boxes of no area are left out. Otherwise they are refused.
        max_value: The value of white, for images of more than 8 bits.
        val_fraction: The share of images that is held out for validation.
        test_fraction: The share of images that is held out for the test.
        folds: The number of folds, for cross-validation.
        fold: The fold that validates, from 0.
        check_overlap: Whether to refuse a held-out split of which much is also in the training split.
        model_needs: The size in which the model wants its images, which Lockstep fills in.
        data_dir: The folder for prepared data, which Lockstep fills in.
    """

    derived_role = "image"

    task: Any
    train: str | None = None
    val: str | None = None
    test: str | None = None
    root: str = "."
    images: str | None = None
    class_names: list[str] | None = None
    augmentations: Steps | None = None
    annotated_on: AnnotatedOn = "auto"
    skip_empty_boxes: bool = False
    max_value: PositiveFloat | None = None
    val_fraction: Fraction = 0.1
    test_fraction: Fraction = 0.1
    folds: FoldCount = None
    fold: FoldNumber = None
    check_overlap: bool = True
    model_needs: Needs = field(default_factory=dict)
    data_dir: str

    def __post_init__(self) -> None:
        check_fractions(self.val_fraction, self.test_fraction)
        if self.max_value:
            self.task.columns = {**self.task.columns, "image": Column("image", max_value=self.max_value)}
        self._task = TaskAdapter(self.task)
        self.task.augmentations = pipeline_of(self.augmentations or [], _CROPPED)
        self.task.resize = self.model_needs.get("image", {}).get("resize", self.task.resize)
        self.split_by = "content"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_listings"}

    def make_task(self, info: dict[str, Any]) -> Any:
        return self.task

    def sources(self) -> dict[str, Source]:
        found = {}
        for split, listing in self._listings.items():
            folder, rows = listing.folder, partial(self._rows, listing)
            stamp = stamp_of_many(folder, listing.members)
            options = {"objects": [self.class_names, self.annotated_on, self.skip_empty_boxes, stamp]}
            found[split] = Source(listing.name, rows, listing.files, folder, folder, options, depends_on_images=True)
        return found

    def prepare_data(self) -> None:
        copies.fetch(self.data_dir, self.root, *filter(None, (self.train, self.val, self.test)))
        problems = Problems()
        self._tables = {name: self._cache.prepare(self._sources[name], problems) for name in self._source_splits}
        if "train" in self._tables and not problems and not any(_objects_of(self._tables["train"])):
            problems.add(NO_OBJECTS, self._sources["train"].name, f"it has {len(self._tables['train']):,} images")
        if classes := self.info()["classes"]:
            for table in self._tables.values():
                _check_classes(table, classes, problems)
        problems.raise_if_any(self._problems_file)
        if self.run_type == "train":
            self._remember_training_rows()

    def load(self, split: str) -> "ObjectSamples | None":
        self.info()
        if (rows := self._split(split)) is None:
            return None
        folder = self._sources[self._source_split(split)].images
        return ObjectSamples(rows, self._task, folder, {"image": "image"}, self.augments(split))

    def info(self) -> dict[str, Any]:
        """Classes are sorted, so that they do not depend on the format. A trained run has given the task its own."""
        if self.task.classes is None:
            tables = [self._tables["train"]] if "train" in self._tables else self._tables.values()
            self.task.classes = sorted({name for table in tables for name in table.layout.classes or ()})
        images = {"resize": self.task.resize, "max_value": self._task.columns["image"].max_value}
        return {"classes": self.task.classes, "num_classes": len(self.task.classes), **images}

    def sample_as_text(self, batch: Mapping[Any, Any]) -> list[tuple[str, str]]:
        (width, height), (_, rows, columns) = batch["size"][0].tolist(), batch["images"][0].shape
        lines = [("id", str(batch["id"][0])), ("image", f"{columns} x {rows} pixels, from {width} x {height}")]
        if "targets" not in batch:
            return lines
        counts = Counter(self.task.classes[number] for number in batch["targets"][0]["classes"].tolist())
        return [*lines, ("objects", abridge(f"{name} ({count})" for name, count in counts.items()) or "none")]

    def collate(self, items: Sequence[Any]) -> Batch:
        return self._task.collate(items)

    def data_files(self) -> list[Any]:
        files: list[Any] = []
        for name, table in self._tables.items():
            listing = self._listings[name]
            names = sorted({*listing.members, *table.columns["image"].to_pylist()})
            files += [*listing.files, Listed(listing.folder, names)]
        return files

    @cached_property
    def _cache(self) -> Cache:
        return Cache(self.data_dir, ["image"], self._task.columns["image"].max_value)

    @cached_property
    def _listings(self) -> dict[str, Listing]:
        local = partial(copies.local_path, self.data_dir, self.root)
        finder = Finder(local(self.images) if self.images else None, self.class_names)
        found: Splits = {}
        for split in SPLITS:
            if given := getattr(self, split):
                splits = finder.splits_at(local(given), split)
                if split not in splits:
                    raise SettingError(f"dataset.{split}", f"{given} has no {split} split.")
                found |= splits if split == "train" else {split: splits[split]}
        return {split: found[split]() for split in SPLITS if split in found}

    def _groups_by_content(self, table: PreparedTable) -> Any:
        """An image's name counts for nothing, so that each format gives the same splits."""
        return (self._hashes_of("train", table)["ids"] >> np.uint64(1)).astype(np.int64)

    def _rows(self, listing: Listing, layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
        layout.origin = Origin(listing.name, "image")
        images, find = listing.read(layout, problems), FileFinder(listing.folder, SUFFIXES)

        def frame_or_reason(number: int) -> Frame | str:
            try:
                path = find(images[number].file)
                if not path.is_file():
                    return f"there is no {os.path.normpath(path)}"
                # Without boxes, there is nothing to turn.
                has_boxes = images[number].boxes
                return frame_of(path, images[number].size, self.annotated_on) if has_boxes else Frame((0, 0))
            except ValueError as error:
                return str(error)

        for number, frame in enumerate(in_threads(len(images), frame_or_reason)):
            image, cells = images[number], {}
            if isinstance(frame, str):
                problems.add(UNFIT_IMAGE, image.place, frame)
                continue
            if image.boxes is not None:
                cells["objects"] = checked_objects(image.boxes, frame, listing, self.skip_empty_boxes, problems)
            yield AnnotatedRow(number + 1, image.id, image.file, cells=json.dumps(cells))
        if empty := sum(image.boxes == [] for image in images):
            log.info(f"{empty:,} of the {len(images):,} images of {listing.name} have no object.")


class ObjectSamples(RowSamples):
    def __getitem__(self, index: int) -> dict[str, Any]:
        return super().__getitem__(index) | self._category_ids

    @cached_property
    def _category_ids(self) -> dict[str, Any]:
        """Each file may number the classes in its own way."""
        layout = self.split.table.layout
        ids = layout.columns.get("category_ids")
        return {"category_ids": dict(zip(layout.classes or (), ids, strict=True))} if ids else {}


def _objects_of(table: PreparedTable) -> Iterator[list[dict[str, Any]]]:
    return (json.loads(table.cell("cells", row)).get("objects", []) for row in range(len(table)))


def _check_classes(table: PreparedTable, classes: Sequence[str], problems: Problems) -> None:
    if not (unknown := set(table.layout.classes or ()) - set(classes)):
        return
    for row, objects in enumerate(_objects_of(table)):
        for label in sorted(unknown & {own["label"] for own in objects}):
            place = f"{table.place_of(row)} ({Path(table.cell('image', row)).name})"
            problems.add(UNKNOWN_CLASS, place, f"the training split has no '{label}'. {suggest(label, classes)}")
