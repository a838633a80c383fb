"""Which detections find which objects, by the rules of COCO's evaluation."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_DETECTIONS = 100  # This many count for each class in an image.
FALSE, TRUE, IGNORED = 0, 1, 2


class Detections(NamedTuple):
    """Those of one image, by falling score. Boxes are edges in pixels."""

    boxes: NDArray[np.float64]
    scores: NDArray[Any]
    classes: NDArray[Any]


class Truth(NamedTuple):
    boxes: NDArray[np.float64]
    classes: NDArray[Any]
    crowd: NDArray[np.bool_]
    ignored: NDArray[np.bool_]  # Crowds and difficult objects. Finding one is neither right nor wrong.


def detections_of(boxes: Any, scores: Any, classes: Any, size: Any) -> Detections:
    """Turn one image's rows of a detector's output into detections in the pixels of an image of `size`."""
    boxes, scores, classes = boxes.double().numpy(), scores.float().numpy(), classes.numpy()
    order = np.argsort(-scores, kind="stable")
    order = order[classes[order] >= 0]
    pixels = np.nan_to_num(boxes[order]).clip(0, 1) * np.tile(np.asarray(size), 2)
    return Detections(pixels.round(2), scores[order], classes[order])


def match(found: Detections, truth: Truth, thresholds: NDArray[np.float64]) -> NDArray[np.uint8]:
    """Return each detection's outcome at each threshold of IoU."""
    outcomes = np.full((len(found.boxes), len(thresholds)), FALSE, np.uint8)
    overlaps = np.where(found.classes[:, None] == truth.classes, _overlaps(found.boxes, truth), -1)
    taken = np.zeros((len(thresholds), len(truth.boxes)), bool)
    for number in np.flatnonzero((overlaps >= thresholds.min()).any(1)):
        within_reach = overlaps[number] >= thresholds[:, None]
        free = within_reach & ~taken & ~truth.ignored
        hits = free.any(1)
        # Among equal overlaps, pycocotools takes the last.
        best = len(truth.boxes) - 1 - np.where(free, overlaps[number], -1)[:, ::-1].argmax(1)
        taken[hits, best[hits]] = True
        outcomes[number] = np.where(hits, TRUE, np.where((within_reach & truth.ignored).any(1), IGNORED, FALSE))
    return outcomes


def _overlaps(boxes: NDArray[np.float64], truth: Truth) -> NDArray[np.float64]:
    """Return the IoU of each pair or, with a crowd, the share of the detection that lies in it."""
    ours, theirs = boxes[:, None], truth.boxes[None]
    sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2])
    common = sides.clip(min=0).prod(-1)
    our_area, their_area = ((own[..., 2:] - own[..., :2]).prod(-1) for own in (ours, theirs))
    overlaps: NDArray[np.float64] = common / np.where(truth.crowd, our_area, our_area + their_area - common).clip(1e-12)
    return overlaps
