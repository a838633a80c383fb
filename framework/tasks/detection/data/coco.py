"""The boxes of a COCO file."""

import math
from pathlib import Path
from typing import Any

from framework.data.checks.problems import Problems
from framework.data.formats.coco_instances import read_instances
from framework.data.formats.layout import Layout
from framework.tasks.detection.data.annotated import (
    BAD_BOX,
    OTHER_CONVENTION,
    Annotated,
    Box,
    Listing,
    are_shares,
    numbers_in,
)

_CONVENTION = "COCO's bbox is the left edge, the top edge, the width and the height, in pixels"


def coco_listing(path: Path, images: Path | None) -> Listing:
    folder = images or path.parent

    def read(layout: Layout, problems: Problems) -> list[Annotated]:
        instances = read_instances(path, folder, layout, problems, masks=False)
        layout.classes = list(instances.categories.values())
        layout.columns["category_ids"] = list(instances.categories)
        found, total, of_corners = [], 0, 0
        for image in instances.images:
            place, boxes = f"{layout.origin.at(image.place)} ({Path(image.file).name})", []
            for own in image.annotations:
                where = f"{place}, annotation id {own['id']}" if "id" in own else place
                try:
                    left, top, width, height = numbers = _bbox(own)
                except ValueError as error:
                    problems.add(BAD_BOX, where, str(error))
                    continue
                if are_shares(numbers):
                    problems.add(OTHER_CONVENTION, where, f"{numbers} goes from 0 to 1. {_CONVENTION}")
                    continue
                total, of_corners = total + 1, of_corners + _has_area_of_corners(own, numbers)
                edges = [left, top, left + width, top + height]
                boxes.append(Box(where, own["label"], edges, "crowd" if own["iscrowd"] else None))
            found.append(Annotated(place, image.id, image.file, image.size, boxes if instances.is_labelled else None))
        if of_corners > total / 2:  # Such boxes may well lie inside their images.
            problems.add(OTHER_CONVENTION, str(path), f"its areas show that each bbox holds two corners. {_CONVENTION}")
        return found

    return Listing(str(path), folder, read, _CONVENTION, [path])


def _bbox(annotation: dict[str, Any]) -> list[float]:
    if not isinstance(bbox := annotation.get("bbox"), list) or len(bbox) != 4:
        raise ValueError(f"its bbox is {bbox!r:.80}, and must be a list of four numbers")
    return numbers_in(bbox)


def _has_area_of_corners(annotation: dict[str, Any], bbox: list[float]) -> bool:
    if not isinstance(area := annotation.get("area"), int | float) or not area:
        return False
    as_corners, as_stated = (bbox[2] - bbox[0]) * (bbox[3] - bbox[1]), bbox[2] * bbox[3]
    return math.isclose(area, as_corners, rel_tol=1e-3) and not math.isclose(area, as_stated, rel_tol=1e-2)
