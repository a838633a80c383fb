"""Images and their masks, from folders, a table or a COCO file."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from framework.data.annotations.cache import stamp_of_many
from framework.data.annotations.prepared import Split
from framework.data.annotations.rows import Source
from framework.data.builder import Needs
from framework.data.checks.paths import FileFinder
from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.datasets.rows import Rows, RowSamples
from framework.data.formats.cells import as_file, folded
from framework.data.formats.coco_instances import instances_file, read_instances
from framework.data.formats.layout import Layout, Records
from framework.data.formats.records import READ_ERRORS, kind_of, open_text
from framework.data.processors.image import Steps, pipeline_of
from framework.data.processors.image_io import SUFFIXES
from framework.data.processors.orientation import AnnotatedOn, frame_of
from framework.data.remote import copies
from framework.errors import abridge
from framework.tasks.segmentation.data.conventions import Classes, Conventions, GivenValues, fitted_to_model
from framework.tasks.segmentation.data.legend import IGNORED, Legend
from framework.tasks.segmentation.data.mask_files import Contents, survey
from framework.tasks.segmentation.data.outlines import draw_mask
from framework.tasks.segmentation.data.pairs import files_in, find_pairs
from framework.tasks.segmentation.task import Segmentation
from framework.tasks.segmentation.tiling import Tiling

Sides = PositiveInt | tuple[PositiveInt, PositiveInt]

BAD_MASK = Kind("Images and masks that cannot be used", "Correct them, or remove them.")
NO_MASKS = Kind(
    "Folders without images and masks",
    "Name the folder that holds both, as in images/ and masks/, or name them in dataset.images and dataset.masks. "
    "For COCO, name each split's JSON file in dataset.train, dataset.val and dataset.test.",
)
_LARGEST_TILE, _TILE_STEP = 512, 32


@dataclass(kw_only=True, eq=False)
class Masks(Rows):
    """Reads images with a class for each pixel, from folders of masks, a table of `image` and `mask`, or a COCO file.

    Args:
        train: The training folder or file. A folder may hold subfolders for train, val and test.
        val: The validation folder or file. Without one, `val_fraction` of the training images are held out.
        test: The test folder or file. If `train` is all there is, `test_fraction` of its images are held out.
        root: The folder or URL from which these paths start.
        files: The folder from which the paths in a table or a COCO file start. By default, it is the file's own.
        images: The images within a folder, as a subfolder or a pattern with one `*`. By default their names tell.
        masks: The masks within a folder, in the same form. An image and its mask have the same text in place of `*`.
        classes: The names of the classes in the order of their values from 0, or each name with its values, its
            colours such as `'#804080'`, or its categories in a COCO file. By default each value is a class.
        ignore: The values, colours or categories whose pixels are neither trained on nor scored.
        instances: Whether the masks number the objects of one class, so that every value but 0 is that class.
        threshold: For blurred masks of two classes, the grey level from which a pixel has the second class.
        annotated_on: For photographs that EXIF turns, whether masks were drawn on the `upright` or the `stored` image.
        size: The side, or the height and width, of a training crop and of a tile. By default it is a pretrained
            segmentation model's own, or else enough for most training images, up to 512.
        resize: The shorter side, or the height and width, to which an image is resized before it is cut. With `auto`,
            only a pretrained segmentation model resizes, as in its own library.
        augmentations: The steps of `transforms.v2` that change a training crop and its mask together, by name.
        max_value: The value of white, for images of more than 8 bits.
        columns: For `image`, `mask`, `id` or `split`, its name in a table, where that differs.
        val_fraction: The share of images that is held out for validation.
        test_fraction: The share of images that is held out for the test.
        folds: The number of folds, for cross-validation.
        fold: The fold that validates, from 0.
        split_by: With `content`, copies of an image stay in one split. With `id`, images count by name.
        check_overlap: Whether to refuse a held-out split of which much is also in the training split.
        legend: The classes and their values, which a trained run fills in.
        tiling: How images are resized and cut, which a trained run fills in.
        model_needs: What the model wants of its images, which Lockstep fills in.
        data_dir: The folder for prepared data, which Lockstep fills in.
    """

    derived_role = "image"

    task: Any = field(init=False)
    images: str | None = None
    masks: str | None = None
    classes: Classes = None
    ignore: GivenValues | None = None
    instances: bool | None = None
    threshold: PositiveInt | None = None
    annotated_on: AnnotatedOn = "auto"
    size: Sides | None = None
    resize: Sides | Literal["auto"] | None = "auto"
    augmentations: Steps | None = None
    max_value: PositiveFloat | None = None
    legend: dict[str, Any] | None = None
    tiling: dict[str, Any] | None = None
    model_needs: Needs = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (self.images is None) != (self.masks is None):
            raise ValueError("images and masks go together. Set both, as in images=photos masks='outlines/*_L.png'.")
        pipeline_of(self.augmentations or [], _LARGEST_TILE)
        self._conventions = Conventions(self.classes, self.ignore, self.instances, self.threshold)
        self.task = Segmentation(augmentations=self.augmentations, max_value=self.max_value)
        if self.legend and self.tiling:
            legend = Legend(**self.legend | {"numbers": self.legend["numbers"] | self._conventions.ignored})
            self.task.configure(legend, Tiling(**self.tiling | self._chosen_tiling()))
        super().__post_init__()

    def sources(self) -> dict[str, Source]:
        return {split: self._watching_masks(source) for split, source in super().sources().items()}

    def records(self, path: Path, layout: Layout, problems: Problems) -> Records:
        if coco := self._coco_file(path):
            return self._from_coco(coco, self._folder_of(path), layout, problems)
        if path.is_dir():
            return self._from_folder(path, layout, problems)
        return self._from_table(path, layout, problems)

    def learn(self, rows: RowSamples) -> dict[str, Any]:
        """The classes come from the whole file, so that a rare one may fall among the held-out images."""
        table = rows.split.table
        legend = self._conventions.legend(_contents_of(replace(rows, split=Split(table))), table.layout.classes)
        legend = fitted_to_model(legend, self.model_needs, self.run_type == "train")
        masks, counts = _contents_of(rows), np.zeros(len(legend.classes), np.int64)
        for own in masks:
            with suppress(ValueError):  # An unknown value is reported with its file.
                numbers = np.array(legend.numbers_of(own))
                np.add.at(counts, numbers[numbers != IGNORED], np.array(own["pixels"])[numbers != IGNORED])
        self.task.configure(legend, tiling := self._tiling_for(masks))
        sizes = {"num_classes": len(legend.classes), "class_counts": counts.tolist(), "image_shape": [3, *tiling.size]}
        parts = {"legend": legend.model_dump(mode="json"), "tiling": tiling.model_dump(mode="json")}
        return {"classes": legend.classes, **sizes, **parts}

    def reading_notes(self) -> list[str]:
        legend, tiling = self.task.legend, self.task.tiling
        names = dict(enumerate(legend.classes)) | {IGNORED: "ignored"}
        meanings = [f"{value} is {names[number]}" for value, number in legend.numbers.items() if value != names[number]]
        if legend.instances or legend.threshold is not None:
            meanings[1:2] = [f"values from {legend.threshold or 1} up are {names[1]}"]
        scale = f"are resized to {_sides(tiling.resize)}" if tiling.resize else "keep their scale (dataset.resize)"
        return [
            *([f"In the masks, {abridge(meanings, 8)}."] if meanings else []),
            f"Images {scale}, and training takes crops of {_sides(tiling.size)} (dataset.size). Classes count pixels.",
        ]

    def sample_as_text(self, batch: Mapping[Any, Any]) -> list[tuple[str, str]]:
        tiles, _, height, width = batch["image"].shape
        lines = [("id", str(batch["id"][0])), ("image", f"{tiles} of {height} x {width} pixels")]
        if "targets" not in batch:
            return lines
        numbers = batch["targets"][batch["targets"] != IGNORED]
        pairs = zip(self.task.legend.classes, numbers.bincount().tolist(), strict=False)
        return [*lines, ("targets", abridge(f"{name} {count / len(numbers):.1%}" for name, count in pairs if count))]

    def _chosen_tiling(self) -> dict[str, Any]:
        chosen: dict[str, Any] = {}
        if self.size is not None:
            chosen |= {"size": [self.size] * 2 if isinstance(self.size, int) else self.size, "whole": False}
        if self.resize != "auto":
            chosen |= {"resize": [self.resize] if isinstance(self.resize, int) else self.resize, "whole": False}
        return chosen

    def _tiling_for(self, masks: list[Contents]) -> Tiling:
        wanted = {name: own for name, own in self.model_needs.get("image", {}).items() if name in Tiling.model_fields}
        if isinstance(wanted.get("size"), int):  # A model of the user's may ask as a classifier does.
            wanted["size"] = [wanted["size"]] * 2
        settings = wanted | self._chosen_tiling()
        tiling = Tiling.model_validate({"size": [_LARGEST_TILE] * 2} | settings)
        if "size" in settings or not masks:
            return tiling
        sides = np.quantile([tiling.scaled_shape((own["size"][1], own["size"][0])) for own in masks], 0.9, axis=0)
        size = np.minimum(np.ceil(sides / _TILE_STEP) * _TILE_STEP, _LARGEST_TILE)
        return Tiling(**settings, size=size.astype(int).tolist())

    def _folder_of(self, path: Path) -> Path:
        if path.is_dir():
            return path
        return copies.local_path(self.data_dir, self.root, self.files) if self.files else path.parent

    def _coco_file(self, path: Path) -> Path | None:
        if self.masks or not (file := instances_file(path)):
            return None
        with suppress(*READ_ERRORS, ValueError), open_text(file) as text:
            if text.read(4096).lstrip().startswith("["):  # It is a table.
                return None
        return file

    def _watching_masks(self, source: Source) -> Source:
        """What was found in the masks is kept with the rows, so a change to any mask makes those stale."""
        path, named = source.files[0], list[str]()
        folder, files = self._folder_of(path), [] if path.is_dir() else [path]
        if coco := self._coco_file(path):
            files = [coco]
        elif path.is_dir():
            named = files_in(path)
        elif kind_of(path) != ".parquet":  # Such a file holds the masks themselves.
            find = FileFinder(folder, SUFFIXES)
            for _, record in super().records(path, Layout(Origin(str(path))), Problems()):
                with suppress(ValueError):
                    named += (
                        [os.path.abspath(find(cell))] if isinstance(cell := self._cell(record, "mask"), str) else []
                    )
        stamps = stamp_of_many(folder, named)
        options = {"masks": [self.images, self.masks, self.annotated_on, self.threshold is None], "stamps": stamps}
        return replace(source, files=files, images=folder, options=source.options | options, depends_on_images=True)

    def _from_folder(self, root: Path, layout: Layout, problems: Problems) -> Records:
        layout.origin, before = Origin(str(root), "image"), len(problems)
        pairs = find_pairs(root, [self.images, self.masks] if self.images and self.masks else None, problems)
        is_trained_on = self.train and root == copies.local_path(self.data_dir, self.root, self.train)
        if len(problems) == before and (not pairs or (is_trained_on and not any(pair.mask for pair in pairs))):
            problems.add(NO_MASKS, str(root), f"it has {len(pairs):,} images, and no masks")
            return
        has_splits = any(pair.split for pair in pairs)
        for place, pair in enumerate(pairs, 1):
            cells = {"id": pair.image, "image": pair.image, **({"mask": pair.mask} if pair.mask else {})}
            if has_splits:
                cells["split"] = pair.split or "train"
            try:
                found = self._surveyed(root / pair.image, root / pair.mask) if pair.mask else {}
                yield place, self._renamed(cells) | found
            except ValueError as error:
                problems.add(BAD_MASK, str(root / (pair.mask or pair.image)), str(error))

    def _from_table(self, path: Path, layout: Layout, problems: Problems) -> Records:
        folder = self._folder_of(path)
        find = FileFinder(folder, SUFFIXES)
        for place, record in super().records(path, layout, problems):
            if not (self._cell(record, "image") and self._cell(record, "mask")):
                yield place, record  # It is unlabelled, or it is reported as any row that lacks a column.
                continue
            try:
                cells = [as_file(self._cell(record, name), name) for name in ("image", "mask")]
                image, mask = (own if isinstance(own, bytes) else find(str(own)) for own in cells)
                found = self._surveyed(image, mask)
            except ValueError as error:
                name = cell if isinstance(cell := self._cell(record, "mask"), str) else "its mask"
                problems.add(BAD_MASK, layout.origin.at(place), f"{name:.120}: {error}")
                continue
            spelled = self._renamed({"mask": find.renamed[cells[1]]}) if cells[1] in find.renamed else {}
            yield place, record | spelled | found

    def _from_coco(self, path: Path, folder: Path, layout: Layout, problems: Problems) -> Records:
        instances, find = read_instances(path, folder, layout, problems, masks=True), FileFinder(folder, SUFFIXES)
        layout.classes = list(instances.categories.values())
        for image in instances.images:
            cells: dict[str, Any] = {"id": image.id, "image": image.file}
            try:
                if instances.is_labelled:
                    frame = frame_of(find(image.file), image.size, self.annotated_on)
                    cells["mask"], cells["mask_contents"] = draw_mask(image.annotations, frame)
                yield image.place, self._renamed(cells)
            except ValueError as error:
                problems.add(BAD_MASK, layout.origin.at(image.place), f"{image.file:.120}: {error}")

    def _surveyed(self, image: Path | bytes, mask: Path | bytes) -> dict[str, Contents]:
        return {"mask_contents": survey(image, mask, self.annotated_on, self.threshold is not None)}

    def _cell(self, record: Mapping[str, Any], name: str) -> Any:
        wanted = folded(self.columns.get(name) or name)
        return next((cell for key, cell in record.items() if folded(str(key)) == wanted), None)

    def _renamed(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        return {self.columns.get(name) or name: cell for name, cell in cells.items()}


def _contents_of(rows: RowSamples) -> list[Contents]:
    return [row["mask_contents"] for row in rows.without_files() if "mask_contents" in row]


def _sides(sides: tuple[int, ...]) -> str:
    return f"{sides[0]} x {sides[1]}" if len(sides) == 2 else f"a shorter side of {sides[0]}"
