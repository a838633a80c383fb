"""YOLO's format, which has a text file for each image, and a list of the classes."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from framework.data.checks.problems import Kind, Problems
from framework.data.formats.cells import as_label
from framework.data.formats.coco_instances import UNKNOWN_CLASS
from framework.data.formats.layout import Layout
from framework.data.formats.records import READ_ERRORS, open_text, reason_of
from framework.data.processors.image_io import SUFFIXES
from framework.errors import DataError, abridge
from framework.tasks.detection.data.annotated import BAD_BOX, OTHER_CONVENTION, Annotated, Box, Listing, numbers_in
from framework.utils.console import log
from framework.utils.files import is_visible

MISNAMED = Kind("Label files under another name than their image", "Give each its image's name, with the ending .txt.")
_CONVENTION = "A YOLO line has the class's number, the centre's x and y, the width and the height, from 0 to 1"
_CLASS_LISTS = ("classes.txt", "labels/classes.txt", "obj.names", "classes.names", "_darknet.labels")
_BOX = re.compile(rb"\W*\d[\d.]*([ \t]+[-+.\de]+){4}")
_NO_SHARE = 2  # A number above this is surely in pixels, or in percent.


def settings_file(folder: Path) -> Path | None:
    """Return the folder's data.yaml, which may have another name."""
    found = [folder / "data.yaml", *sorted(folder.glob("*.y*ml"))]
    return next((path for path in found if path.is_file() and "names" in read_settings(path)), None)


def read_settings(path: Path) -> dict[str, Any]:
    try:  # Every value stays text, or a class called "no" would be false.
        settings = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    return settings if isinstance(settings, dict) else {}


def read_text(path: Path) -> str:
    try:
        with open_text(path) as file:
            return file.read()
    except READ_ERRORS as error:
        raise DataError(f"{path} cannot be read: {reason_of(error)}.") from None


def yolo_listing(
    name: Path, folder: Path, images: Sequence[str], settings: Path | None, class_names: Sequence[str] | None
) -> Listing:
    """`images` start from `folder`. Without `settings` or `class_names`, the list of classes is sought near them."""
    start = Path(os.path.abspath(folder))
    label_files = [os.path.relpath(_label_file(start / image), start.resolve()) for image in images]
    present = [own for own in label_files if (folder / own).is_file()]
    classes_file = settings or (_classes_file(start / images[0]) if images and not class_names else None)

    strays, labelled = _stray_labels(start, images, label_files), set(present)
    bare = [image for image, file in zip(images, label_files, strict=True) if file not in labelled]

    def read(layout: Layout, problems: Problems) -> list[Annotated]:
        names, has_keypoints = _classes_in(classes_file) if classes_file else (None, False)
        names = dict(enumerate(class_names)) if class_names else names
        found = []
        for image, file in zip(images, label_files, strict=True):
            path = Path(os.path.normpath(folder.resolve() / file))
            boxes = _boxes(path, names, has_keypoints, problems) if file in labelled else []
            place = str(path if file in labelled else folder / image)
            found.append(Annotated(place, os.path.splitext(image)[0], image, None, boxes if labelled else None))
        _report_strays([folder.resolve() / own for own in strays], bare, problems)
        names = names or {int(box.label): box.label for own in found for box in own.boxes or ()}
        layout.classes, layout.columns["category_ids"] = list(names.values()), list[Any](names)
        return found

    files = [own for own in dict.fromkeys([name, classes_file]) if own and own.is_file()]
    return Listing(str(name), folder, read, _CONVENTION, files, [*images, *present, *strays], in_shares=True)


def _stray_labels(folder: Path, images: Sequence[str], label_files: Sequence[str]) -> list[str]:
    """Return the files with boxes that belong to no image. Another split may have its images in the same folder."""
    pairs = {(os.path.dirname(image), os.path.dirname(file)) for image, file in zip(images, label_files, strict=True)}
    strays = set()
    for of_images, of_labels in pairs:
        stems = map(os.path.splitext, _names_in(folder / of_images))
        wanted = {f"{stem}.txt" for stem, suffix in stems if suffix.lower() in SUFFIXES}
        others = (own for own in _names_in(folder / of_labels) if own.lower().endswith(".txt") and own not in wanted)
        strays |= {os.path.join(of_labels, own) for own in others}
    return sorted(own for own in strays if _BOX.match((folder / own).read_bytes()))


def _report_strays(strays: Sequence[Path], bare: Sequence[str], problems: Problems) -> None:
    """Images are often deleted without their labels. But one of the `bare` images must not lose its objects."""
    by_name = {_loosely(image): image for image in bare}
    for path in strays:
        if image := by_name.get(_loosely(path.stem)):
            problems.add(MISNAMED, os.path.normpath(path), f"it seems to be that of {image}")
    if strays:
        log.warning(f"Label files that have no image are not read: {abridge((own.name for own in strays), 3)}.")


def _loosely(name: str) -> str:
    """Leave out the letter case, an image's ending, and the number that a second download gets."""
    stem, suffix = os.path.splitext(name := os.path.basename(name).casefold())
    return re.sub(r" \(\d+\)$", "", stem if suffix in SUFFIXES else name)


def _names_in(folder: Path) -> list[str]:
    return list(filter(is_visible, os.listdir(folder))) if folder.is_dir() else []


def _label_file(image: Path) -> Path:
    """It lies where the image does, but under `labels` in place of `images`, or else beside the image."""
    beside, parts = image.with_suffix(".txt"), list(image.parent.parts)
    for place in reversed(range(len(parts))):
        if parts[place].lower() in ("images", "jpegimages") and not beside.is_file():
            labels = "Labels" if Path(*parts[:place], "Labels").is_dir() else "labels"
            return Path(*parts[:place], labels, *parts[place + 1 :]).resolve() / beside.name
    return beside.parent.resolve() / beside.name


def _classes_file(image: Path) -> Path | None:
    for folder in (_label_file(image).parent, *image.parents[:3]):
        listed = next((folder / own for own in _CLASS_LISTS if (folder / own).is_file()), None)
        if found := settings_file(folder) or listed:
            return found
    return None


def _classes_in(path: Path) -> tuple[dict[int, str], bool]:
    """Return the names by their numbers, and whether keypoints follow each box."""
    settings = read_settings(path) if path.suffix in (".yaml", ".yml") else {"names": read_text(path).rstrip()}
    listed = own.splitlines() if isinstance(own := settings.get("names"), str) else own
    try:
        pairs = listed.items() if isinstance(listed, Mapping) else enumerate(listed or ())
        names = {int(number): as_label(name) for number, name in pairs}
    except ValueError:
        names = {}
    if not names or not all(names.values()) or len(set(names.values())) < len(names):
        raise DataError(f"{path} must list the names of the classes, each once, and has {listed!r:.200}.")
    return names, "kpt_shape" in settings


def _boxes(path: Path, names: Mapping[int, str] | None, has_keypoints: bool, problems: Problems) -> list[Box]:
    try:
        lines = read_text(path).splitlines()
    except DataError as error:
        problems.add(BAD_BOX, str(path), str(error))
        return []
    boxes = []
    for line, text in enumerate(lines, 1):
        place, words = f"{path}:{line}", text.split()[: 5 if has_keypoints else None]
        if not words:
            continue
        try:
            number, *values = numbers_in(words)
            edges = _edges(values)
        except ValueError as error:
            problems.add(BAD_BOX, place, f"{error}. {_CONVENTION}")
            continue
        if number % 1 or number < 0 or (names and number not in names):
            known = f"the classes go from {min(names)} to {max(names)}" if names else "classes count from 0"
            problems.add(UNKNOWN_CLASS, place, f"its class is {number:g}, and {known}")
        elif max(values) > _NO_SHARE:
            problems.add(OTHER_CONVENTION, place, f"it has {max(values):g}. {_CONVENTION}")
        else:
            boxes.append(Box(place, names[int(number)] if names else str(int(number)), edges))
    return boxes


def _edges(values: list[float]) -> list[float]:
    if len(values) == 4:
        x, y, width, height = values
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f"it has {len(values) + 1} numbers")
    return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]  # It is an outline.
