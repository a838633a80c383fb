"""What the reader of each format gives, and the checks that every box then passes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from framework.data.checks.problems import Kind, Problems
from framework.data.formats.layout import Layout
from framework.data.processors.orientation import Frame

BAD_BOX = Kind("Objects that cannot be read", "Correct them, or remove them.")
OUTSIDE = Kind("Boxes outside their image", "Correct them. If there are many, the file may be in another convention.")
NO_AREA = Kind("Boxes of no area", "Remove them, or leave them out with dataset.skip_empty_boxes=true.")
OTHER_CONVENTION = Kind("Boxes in another convention than their format's", "Convert them.")

# Labelling tools round, and disagree on whether pixels count from 0 or from 1.
_SLACK_PIXELS, _SLACK_SHARE = 2, 0.01


class Box(NamedTuple):
    place: str  # Where its file has it.
    label: str
    edges: Sequence[float]  # Left, top, right and bottom.
    flag: str | None = None  # It is `crowd` or `difficult` for an object that scores ignore.


class Annotated(NamedTuple):
    place: str
    id: int | str
    file: str  # The image, from the listing's folder.
    size: tuple[int, int] | None  # As the annotations state it.
    boxes: list[Box] | None  # None in a split that has no annotations.


@dataclass(frozen=True)
class Listing:
    """Where one split lies. Its reader notes the classes in the layout, and their ids under `category_ids`."""

    name: str
    folder: Path  # The images' paths start here.
    read: Callable[[Layout, Problems], list[Annotated]]
    convention: str  # A sentence on what the format's numbers mean.
    files: list[Path] = field(default_factory=list)  # These describe the whole split.
    members: list[str] = field(default_factory=list)  # These belong to one image each, and start from `folder`.
    in_shares: bool = False  # Whether edges are shares of the image's sides, and not pixels.


def numbers_in(values: Any) -> list[float]:
    """This raises ValueError unless all values are finite numbers."""
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"{values!r:.80} are not all numbers")
    return numbers


def checked_objects(
    boxes: list[Box], frame: Frame, listing: Listing, skips_empty: bool, problems: Problems
) -> list[dict[str, Any]]:
    """Return the objects as a sample holds them: in pixels of the upright image, and cut off at its edges."""
    objects, sides = [], frame.size * 2
    for box in boxes:
        edges = [edge * side if listing.in_shares else edge for edge, side in zip(box.edges, sides, strict=True)]
        inside = [round(min(max(edge, 0.0), float(side)), 2) for edge, side in zip(edges, sides, strict=True)]
        slack = [max(_SLACK_PIXELS, _SLACK_SHARE * side) for side in sides]
        found = "it reaches from ({:g}, {:g}) to ({:g}, {:g})".format(*edges)
        if edges[2] < edges[0] or edges[3] < edges[1]:
            problems.add(OTHER_CONVENTION, box.place, f"{found}, which is backwards. {listing.convention}")
        elif any(abs(edge - own) > most for edge, own, most in zip(edges, inside, slack, strict=True)):
            problems.add(OUTSIDE, box.place, f"{found}, in an image of {sides[0]} x {sides[1]}. {listing.convention}")
        elif inside[2] > inside[0] and inside[3] > inside[1]:
            turned = [round(edge, 2) for edge in frame.turn_box(inside)]
            objects.append({"box": turned, "label": box.label} | ({box.flag: True} if box.flag else {}))
        elif not skips_empty:
            problems.add(NO_AREA, box.place, found)
    return objects


def are_shares(numbers: Sequence[float]) -> bool:
    """Whether numbers that should be pixels go from 0 to 1."""
    return max(numbers) <= 1 and any(number % 1 for number in numbers)
