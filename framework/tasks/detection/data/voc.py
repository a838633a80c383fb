"""Pascal VOC, which has an XML file for each image."""

import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from framework.data.checks.paths import FileFinder
from framework.data.checks.problems import Kind, Problems
from framework.data.formats.cells import as_flag, as_label, filled
from framework.data.formats.coco_instances import stated_size
from framework.data.formats.layout import Layout
from framework.data.formats.records import reason_of
from framework.data.processors.image_io import SUFFIXES
from framework.tasks.detection.data.annotated import (
    BAD_BOX,
    OTHER_CONVENTION,
    Annotated,
    Box,
    Listing,
    are_shares,
    numbers_in,
)

NOT_VOC = Kind("XML files that are not Pascal VOC's", "Correct them, or remove them.")
_CONVENTION = "VOC's xmin, ymin, xmax and ymax are the first and last pixels of a box, counted from 1"


def voc_listing(name: Path, annotations: Path, stems: Sequence[str], images: Path | None) -> Listing:
    """`stems` are the XML files' paths from `annotations`, without their ending."""
    places = [Path(os.path.abspath(annotations / ".." / own)) for own in ("JPEGImages", "images", "Images")]
    beside = any(own.suffix.lower() in SUFFIXES for own in annotations.glob("*"))
    folder = images or next((own for own in places if own.is_dir() and not beside), annotations)

    def read(layout: Layout, problems: Problems) -> list[Annotated]:
        found, find, find_xml = [], FileFinder(folder, SUFFIXES), FileFinder(annotations, ())
        for stem in stems:
            path = annotations / f"{stem}.xml"
            try:
                root = ElementTree.parse(find_xml(f"{stem}.xml")).getroot()
                if root.tag != "annotation":
                    raise ValueError(f"it holds <{root.tag}>, and not <annotation>")
                size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
                # Renaming the files leaves <filename> stale, so the XML file's own name counts first.
                named = PureWindowsPath((root.findtext("filename") or "").strip() or stem).name
                is_namesake = Path(named).stem == stem and find(named).is_file()
                image = find(stem) if not is_namesake and find(stem).is_file() else find(named)
            except (OSError, ValueError, LookupError, ElementTree.ParseError) as error:
                problems.add(NOT_VOC, str(path), reason_of(error))
                continue
            found.append(Annotated(str(path), stem, os.path.relpath(image, folder), size, _boxes(root, path, problems)))
        layout.classes = sorted({box.label for own in found for box in own.boxes or ()})
        return found

    members = [os.path.relpath(annotations.resolve() / f"{stem}.xml", folder.resolve()) for stem in stems]
    return Listing(str(name), folder, read, _CONVENTION, [name] if name.is_file() else [], members)


def _boxes(root: ElementTree.Element, path: Path, problems: Problems) -> list[Box]:
    boxes = []
    for number, own in enumerate(root.findall("object"), 1):  # The parts of a person lie deeper, and are no objects.
        place = f"{path}, object {number}"
        try:
            label = filled(as_label(own.findtext("name")), "name")
            numbers = numbers_in([own.findtext(f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")])
        except ValueError as error:
            problems.add(BAD_BOX, place, f"{error}. An object needs a name and a bndbox")
            continue
        if are_shares(numbers):
            problems.add(OTHER_CONVENTION, place, f"{numbers} goes from 0 to 1. {_CONVENTION}")
        else:
            flag = "difficult" if as_flag(own.findtext("difficult")) else None
            boxes.append(Box(place, label, [numbers[0] - 1, numbers[1] - 1, *numbers[2:]], flag))
    return boxes
