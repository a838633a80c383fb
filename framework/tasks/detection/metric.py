"""COCO's mean average precision, without keeping any box."""

from array import array
from collections import Counter
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from framework.tasks.detection.matching import IGNORED, MOST_DETECTIONS, TRUE, Detections, Truth, detections_of, match

_RECALLS = np.linspace(0, 1, 101)


class MeanAveragePrecision:
    """Computes the average precision of boxes as pycocotools does, from 0 to 1, averaged over the classes that occur.

    Each image is matched at once, so that only a score, a class and the outcomes remain of a detection.

    Args:
        iou: The IoU from which a box counts as found. By default, the result is the mean over 0.5, 0.55, ..., 0.95.
    """

    output_key = ("boxes", "box_scores", "box_classes")
    higher_is_better = True

    def __init__(self, iou: Annotated[float, Field(gt=0, lt=1)] | None = None) -> None:
        self._thresholds = np.linspace(0.5, 0.95, 10) if iou is None else np.array([iou])
        self.reset()

    def reset(self) -> None:
        self._scores, self._classes, self._outcomes = array("f"), array("i"), array("B")
        self._objects: Counter[int] = Counter()

    def update(self, output: Any, targets: Any) -> None:
        for edges, scores, labels, own in zip(*output, targets, strict=True):
            found = _most_of_each_class(detections_of(edges, scores, labels, own["size"]))
            boxes, classes = own["boxes"].double().numpy().round(2), own["classes"].numpy()
            truth = Truth(boxes, classes, own["crowd"].numpy(), (own["crowd"] | own["difficult"]).numpy())
            self._scores.extend(found.scores.tolist())
            self._classes.extend(found.classes.tolist())
            self._outcomes.frombytes(match(found, truth, self._thresholds).tobytes())
            self._objects.update(classes[~truth.ignored].tolist())

    def state(self) -> Any:
        return self._scores, self._classes, self._outcomes, self._objects

    def merge(self, state: Any) -> None:
        for ours, theirs in zip(self.state()[:3], state, strict=False):
            ours.extend(theirs)
        self._objects.update(state[3])

    def compute(self) -> float:
        scores, classes = np.asarray(self._scores), np.asarray(self._classes)
        outcomes = np.asarray(self._outcomes).reshape(-1, len(self._thresholds))
        precisions = []
        for number, objects in sorted(self._objects.items()):
            own = np.flatnonzero(classes == number)
            ranked = outcomes[own[np.argsort(-scores[own], kind="stable")]]
            precisions += [_average_precision(column[column != IGNORED] == TRUE, objects) for column in ranked.T]
        return float(np.mean(precisions)) if precisions else 0.0


def _most_of_each_class(found: Detections) -> Detections:
    ranks = np.tril(found.classes[:, None] == found.classes).sum(1)
    return Detections(*(own[ranks <= MOST_DETECTIONS] for own in found))


def _average_precision(hits: NDArray[np.bool_], objects: int) -> float:
    found = hits.cumsum()
    best_from_here = np.maximum.accumulate((found / np.arange(1, len(hits) + 1))[::-1])[::-1]
    return float(np.append(best_from_here, 0)[np.searchsorted(found / objects, _RECALLS)].mean())
