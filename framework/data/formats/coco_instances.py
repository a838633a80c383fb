"""COCO's instances files, which hold the boxes and the outlines of the objects in some images."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from framework.data.builder import SPLIT_NAMES
from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.formats.cells import as_flag, as_id, as_label, filled
from framework.data.formats.layout import Layout
from framework.data.formats.records import READ_ERRORS, kind_of, open_text, reason_of

NOT_COCO = Kind("Files that are not in COCO's layout", "One JSON object holds images, annotations and categories.")
BAD_RECORD = Kind("Records that cannot be used", "Correct them, or remove them.")
UNKNOWN_CLASS = Kind("Objects of an unknown class", "Add the class to the list of classes, or correct the objects.")

_IMAGE_FOLDERS = ("", "images", "data", "JPEGImages")  # As Roboflow, CVAT, FiftyOne and labelme write them.
_PROBED = 16  # This many images decide which folder holds them all.


class CocoImage(NamedTuple):
    place: int  # Its number in the list of images, from 1.
    id: int | str
    file: str
    size: tuple[int, int] | None  # The width and the height that the record states.
    annotations: list[dict[str, Any]]  # As in the file, but `iscrowd` is a bool and `label` is the category's name.


class Instances(NamedTuple):
    categories: dict[Any, str]  # The names, by ascending id.
    images: list[CocoImage]
    is_labelled: bool  # COCO's test files have no annotations.


def instances_file(path: Path) -> Path | None:
    """Return the COCO file that a path means: itself, its namesake in `annotations/`, or the only one in a folder."""
    if path.is_dir():
        found = [own for own in path.glob("*.json") if re.search("annotations|instances|labels|coco|result", own.name)]
        return found[0] if len(found) == 1 else None
    if kind_of(path) != ".json":
        return None
    official = path.parent / "annotations" / path.name
    return official if official.exists() and not path.exists() else path


def read_instances(path: Path, folder: Path, layout: Layout, problems: Problems, masks: bool) -> Instances:
    """Read a file, and give its images' paths from `folder`. Without `masks`, the large outlines are left out."""
    layout.origin = Origin(str(path), "image")
    try:
        content = _content(path, masks)
    except (*READ_ERRORS, ValueError, RecursionError) as error:
        problems.add(NOT_COCO, str(path), reason_of(error))
        return Instances({}, [], False)
    annotations = content.get("annotations") or []
    categories = _categories(content.get("categories") or [], annotations, path, problems)
    images = _images(content["images"], layout.origin, problems)
    names, listed = (
        {str(key): name for key, name in categories.items()},
        {str(own.get("id")) for own in content["images"]},
    )
    for place, own in enumerate(annotations, 1):
        where, image, category = f"{path}, annotation {place}", str(own.get("image_id")), str(own.get("category_id"))
        if image not in listed:
            problems.add(BAD_RECORD, where, f"its image_id is {image}, which no image has")
        elif category not in names:
            problems.add(UNKNOWN_CLASS, where, f"its category_id is {category}, which no category has")
        elif image in images:
            own.update(label=names[category], iscrowd=bool(as_flag(own.get("iscrowd"))))
            images[image].annotations.append(own)
    found = _located(list(images.values()), path, folder)
    return Instances(categories, found, bool(annotations))


def _content(path: Path, masks: bool) -> dict[str, Any]:
    def without_outline(value: dict[str, Any]) -> dict[str, Any]:
        value.pop("segmentation", None)
        return value

    with open_text(path) as file:
        content = json.load(file, object_hook=None if masks else without_outline)
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise ValueError("it has no list of images")
    for key in ("images", "annotations", "categories"):
        records = content.get(key) or []
        if not isinstance(records, list) or not all(isinstance(own, dict) for own in records):
            raise ValueError(f"its {key} are no list of objects")
    if content.get("annotations") and not content.get("categories"):
        raise ValueError("it has no categories. Name a file of instances, not one of captions")
    return content


def _categories(records: list[Any], annotations: list[Any], path: Path, problems: Problems) -> dict[Any, str]:
    used = {str(own.get("category_id")) for own in annotations}
    parents = [own.get("supercategory") for own in records]
    found: dict[Any, str] = {}
    for place, own in enumerate(records, 1):
        if own.get("supercategory") == "none" and own.get("name") in parents and str(own.get("id")) not in used:
            continue  # Roboflow lists the parent of all classes as one more.
        try:
            key, name = as_id(own.get("id")), filled(as_label(own.get("name")), "name")
            if key in found or name in found.values():
                raise ValueError(f"an earlier category has its id {key} or its name '{name}'")
            found[key] = name
        except ValueError as error:
            problems.add(BAD_RECORD, f"{path}, category {place}", str(error))
    return dict(sorted(found.items(), key=lambda pair: (len(str(pair[0])), str(pair[0]))))


def _images(records: list[Any], origin: Origin, problems: Problems) -> dict[str, CocoImage]:
    found: dict[str, CocoImage] = {}
    for place, own in enumerate(records, 1):
        try:
            key, file = as_id(own.get("id")), filled(own.get("file_name"), "file_name")
            if str(key) in found:
                raise ValueError(f"its id {key} is also that of image {found[str(key)].place}")
            found[str(key)] = CocoImage(place, key, file, stated_size(own.get("width"), own.get("height")), [])
        except ValueError as error:
            problems.add(BAD_RECORD, origin.at(place), str(error))
    return found


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return the size that an annotation file states. Tools write 0 for a size that they do not know."""
    try:
        size = round(float(width or 0)), round(float(height or 0))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"its width and height are {width!r:.20} and {height!r:.20}, which are no numbers") from None
    return size if min(size) > 0 else None


def _located(images: list[CocoImage], path: Path, folder: Path) -> list[CocoImage]:
    """A file does not say where its images are. If none is found, the check of the images names them in `folder`."""
    names = [own.file.replace("\\", "/") for own in images]
    # Label Studio and others write the paths that the images had on their own machine.
    for spelled in (names, [name.rpartition("/")[2] for name in names]):
        probed = spelled[:: len(spelled) // _PROBED + 1]
        counts = {own: sum(os.path.isfile(own / name) for name in probed) for own in _image_folders(path, folder)}
        best = max(counts, key=counts.__getitem__)
        if counts[best] and len(set(spelled)) == len(set(names)):
            start = Path(os.path.relpath(best.resolve(), folder.resolve()))
            return [own._replace(file=(start / name).as_posix()) for own, name in zip(images, spelled, strict=True)]
    return images


def _image_folders(path: Path, folder: Path) -> Iterator[Path]:
    """The likeliest come first. One that is named after the split comes before one that may hold another's images."""
    stem = path.name.partition(".")[0]
    words = [word for word in re.split(r"[\W_]+", stem) if word.rstrip("0123456789").lower() in SPLIT_NAMES]
    subsets = list(dict.fromkeys([stem.removeprefix("instances_").removeprefix("image_info_"), *words]))
    parent = folder.resolve().parent
    starts = [folder] if folder != path.parent else [folder, parent]  # The user has named any other folder.
    for start in starts:
        yield from (start / inner / subset for subset in subsets for inner in _IMAGE_FOLDERS)
        yield from (start / subset / "images" for subset in subsets)
    yield from (start / inner for start in starts for inner in _IMAGE_FOLDERS)
    # COCO's images and annotations are separate downloads, which may each be unpacked into a folder.
    if folder == path.parent and re.fullmatch(r"(train|val|test)20\d\d", subsets[0]):
        yield from sorted(parent.glob(f"*/{subsets[0]}"))
