"""A regression's picture for the loggers: predictions against targets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from framework.contracts import Batch, Output
from framework.tasks.common.drawing import BLUE, GAP, load_font, shortened
from framework.utils.seeding import sample_keys

TARGETS_PLOTTED, _POINTS = 8, 2000
_PLOT, _MARGIN = 400, 70


class ScatterTally:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names or ["target"]
        self._points: dict[int, Any] = {}  # Targets over predictions, by a hash of the index.

    def state(self, output: Output, batch: Batch, indices: Sequence[int]) -> dict[int, Any]:
        targets, scores = batch.get("targets"), output.get("scores")
        if not isinstance(targets, Tensor) or not isinstance(scores, Tensor):
            return {}
        if not targets.numel() == scores.numel() == len(indices) * len(self._names):
            return {}
        pair = [part.double().reshape(len(indices), -1)[:, :TARGETS_PLOTTED].numpy() for part in (targets, scores)]
        return dict(zip(sample_keys(0, indices).tolist(), np.stack(pair, 1), strict=True))

    def merge(self, state: Mapping[int, Any]) -> None:
        self._points |= state
        if len(self._points) > 2 * _POINTS:
            self._points = {key: self._points[key] for key in sorted(self._points)[:_POINTS]}

    def pictures(self) -> dict[str, Image.Image]:
        if not self._points:
            return {}
        points, font = np.stack([self._points[key] for key in sorted(self._points)[:_POINTS]]), load_font()
        drawn = {name: _scatter(points[:, :, n], name, font) for n, name in enumerate(self._names[:TARGETS_PLOTTED])}
        return {f"predictions/{name}" if len(drawn) > 1 else "predictions": own for name, own in drawn.items()}


def _scatter(points: Any, name: str, font: Any) -> Image.Image:
    """Both axes have one scale, so a right prediction lies on the diagonal."""
    points = points[np.isfinite(points).all(1)]
    low, high = (float(points.min()), float(points.max())) if len(points) else (0.0, 1.0)
    picture = Image.new("RGB", (_MARGIN + _PLOT + 4 * GAP, _PLOT + _MARGIN), "white")
    pen, bottom = ImageDraw.Draw(picture, "RGBA"), 3 * GAP + _PLOT
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y, value = _MARGIN + share * _PLOT, bottom - share * _PLOT, _tick(low + share * (high - low))
        pen.line((x, bottom, x, bottom - _PLOT), "#d0d7de")
        pen.line((_MARGIN, y, _MARGIN + _PLOT, y), "#d0d7de")
        pen.text((x, bottom + GAP), value, "black", font, "mt")
        pen.text((_MARGIN - GAP, y), value, "black", font, "rm")
    pen.line((_MARGIN, bottom, _MARGIN + _PLOT, bottom - _PLOT), "grey")
    for x, y in (points - low) / (high - low or 1) * (_PLOT, -_PLOT) + (_MARGIN, bottom):
        pen.ellipse((x - 2, y - 2, x + 2, y + 2), (*BLUE, 90))
    pen.text((GAP, 2), f"predicted {shortened(name, 40)}", "black", font)
    pen.text((_MARGIN + _PLOT / 2, bottom + 3 * GAP), f"true {shortened(name, 40)}", "black", font, "mt")
    return picture


def _tick(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"
