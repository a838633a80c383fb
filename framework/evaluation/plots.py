"""Drawing diagnostics: a confusion matrix, predictions against targets, and a sheet of samples.

A run draws these after every evaluation, so Pillow does it. matplotlib would add half a second to each run for its
import, and take fourteen times as long for each confusion matrix.
"""

import textwrap
from collections import Counter
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from framework.evaluation.diagnostics import POINTS, TARGETS_PLOTTED, Diagnostics, Example, TaskDiagnostics
from framework.targets.kinds import kind_of

_MOST_CLASSES = 30
_CELL, _TILE, _LINE, _GAP, _COLUMNS = 38, 200, 15, 8, 4
_PLOT, _MARGIN = 400, 70
_RIGHT, _WRONG, _BLUE = "#1a7f37", "#cf222e", (9, 105, 218)


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 11)
    except OSError:
        return ImageFont.load_default(12)  # It has ASCII only.


def draw(diagnostics: Diagnostics) -> dict[str, Image.Image]:
    pictures, font = {}, _font()
    for task, own in diagnostics.tasks.items():
        ending = "" if task is None else f"/{task}"
        if own.confusion:
            pictures[f"confusion{ending}"] = _confusion(own, font)
        if own.examples:
            pictures[f"samples{ending}"] = _samples(own, font)
        if own.points:
            points = np.stack([own.points[key] for key in sorted(own.points)[:POINTS]])
            for number, name in enumerate((own.info.get("target_names") or ["target"])[:TARGETS_PLOTTED]):
                part = f"/{name}" if points.shape[2] > 1 else ""
                pictures[f"predictions{ending}{part}"] = _scatter(points[:, :, number], name, font)
    return pictures


def _scatter(points: Any, name: str, font: Any) -> Image.Image:
    """Both axes have one scale, so a right prediction lies on the diagonal."""
    points = points[np.isfinite(points).all(1)]
    low, high = (float(points.min()), float(points.max())) if len(points) else (0.0, 1.0)
    picture = Image.new("RGB", (_MARGIN + _PLOT + 4 * _GAP, _PLOT + _MARGIN), "white")
    pen, bottom = ImageDraw.Draw(picture, "RGBA"), 3 * _GAP + _PLOT
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y, value = _MARGIN + share * _PLOT, bottom - share * _PLOT, _tick(low + share * (high - low))
        pen.line((x, bottom, x, bottom - _PLOT), "#d0d7de")
        pen.line((_MARGIN, y, _MARGIN + _PLOT, y), "#d0d7de")
        pen.text((x, bottom + _GAP), value, "black", font, "mt")
        pen.text((_MARGIN - _GAP, y), value, "black", font, "rm")
    pen.line((_MARGIN, bottom, _MARGIN + _PLOT, bottom - _PLOT), "grey")
    for x, y in (points - low) / (high - low or 1) * (_PLOT, -_PLOT) + (_MARGIN, bottom):
        pen.ellipse((x - 2, y - 2, x + 2, y + 2), (*_BLUE, 90))
    pen.text((_GAP, 2), f"predicted {_shortened(name, 40)}", "black", font)
    pen.text((_MARGIN + _PLOT / 2, bottom + 3 * _GAP), f"true {_shortened(name, 40)}", "black", font, "mt")
    return picture


def _tick(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"


def _confusion(diagnostics: TaskDiagnostics, font: Any) -> Image.Image:
    """A cell's colour is its share of its row."""
    seen = diagnostics.followed or sorted({number for pair in diagnostics.confusion for number in pair})
    totals = Counter({number: diagnostics.totals[number] for number in seen})
    shown, classes = (
        sorted(number for number, _ in totals.most_common(_MOST_CLASSES)),
        diagnostics.info.get("classes") or [],
    )
    names = [_shortened(str(classes[number] if number < len(classes) else number), 20) for number in shown]
    title = "rows: target, columns: prediction"
    if len(shown) < len(totals):
        title += f" ({len(shown)} commonest classes)"
    margin, side = int(max(map(font.getlength, names))) + 2 * _GAP, _CELL * len(shown)
    picture = Image.new(
        "RGB", (max(margin + side, int(font.getlength(title))) + 2 * _GAP, margin + side + 2 * _LINE), "white"
    )
    pen = ImageDraw.Draw(picture)
    for row, target in enumerate(shown):
        top = margin + row * _CELL
        pen.text((margin - _GAP, top + _CELL // 2), names[row], "black", font, "rm")
        for column, prediction in enumerate(shown):
            count, left = diagnostics.confusion[target, prediction], margin + column * _CELL
            share = count / max(1, totals[target])
            colour = tuple(round(255 + (part - 255) * share) for part in _BLUE)
            pen.rectangle((left, top, left + _CELL, top + _CELL), colour, "#d0d7de")
            text = f"{count // 1000}k" if count >= 10_000 else str(count or "")
            pen.text((left + _CELL // 2, top + _CELL // 2), text, "white" if share > 0.6 else "black", font, "mm")
    headings = Image.new("RGB", (margin, side), "white")
    for row, name in enumerate(names):
        ImageDraw.Draw(headings).text((_GAP, row * _CELL + _CELL // 2), name, "black", font, "lm")
    picture.paste(headings.transpose(Image.Transpose.ROTATE_90), (margin, 0))
    pen.text((_GAP, margin + side + _GAP), title, "black", font)
    return picture


def _samples(diagnostics: TaskDiagnostics, font: Any) -> Image.Image:
    examples = [diagnostics.examples[key] for key in sorted(diagnostics.examples)]
    captions = [_caption(example, diagnostics) for example in examples]
    width, height = _TILE + _GAP, _TILE + _LINE * max(map(len, captions)) + 2 * _GAP
    picture = Image.new("RGB", (width * _COLUMNS + _GAP, height * -(-len(examples) // _COLUMNS) + _GAP), "white")
    for number, (example, caption) in enumerate(zip(examples, captions, strict=True)):
        left, top = _GAP + width * (number % _COLUMNS), _GAP + height * (number // _COLUMNS)
        picture.paste(_visible(example.image), (left, top))
        for line, (text, colour) in enumerate(caption):
            ImageDraw.Draw(picture).text((left, top + _TILE + 2 + line * _LINE), _shortened(text, 33), colour, font)
    return picture


def _caption(example: Example, diagnostics: TaskDiagnostics) -> list[tuple[str, str]]:
    kind = kind_of(diagnostics.info)
    chosen, names = kind.decode(example.scores[None]), list(kind.probabilities(example.scores[None]))
    targets, predicted = (
        torch.as_tensor(example.targets).cpu(),
        torch.tensor(chosen["prediction"][0]).flatten().tolist(),
    )
    if targets.shape == example.scores.shape:  # Several labels, or soft targets.
        right = ((targets > 0) & (targets == targets.max())).nonzero().flatten().tolist()
    else:
        right = [number for number in targets.flatten().long().tolist() if 0 <= number < len(names)]
    is_right = predicted == right or (not diagnostics.info.get("multi_label") and predicted[0] in right)
    confidence = "" if diagnostics.info.get("multi_label") else f" ({chosen['confidence'][0]:.0%})"
    said, wanted = (", ".join(str(names[number]) for number in numbers) or "none" for numbers in (predicted, right))
    lines = [(f"id {example.id}", "grey"), *((line, "black") for line in textwrap.wrap(example.text or "", 33)[:3])]
    return [*lines, (f"predicted: {said}{confidence}", _RIGHT if is_right else _WRONG), (f"target: {wanted}", "black")]


def _visible(image: Tensor) -> Image.Image:
    """Stretched from its darkest value to its brightest, which undoes a normalisation well enough to look at."""
    values = (image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)).float().nan_to_num()
    values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-9)
    picture = Image.fromarray((values * 255).byte().permute(1, 2, 0).contiguous().numpy())
    return ImageOps.contain(picture, (_TILE, _TILE), Image.Resampling.BOX)


def _shortened(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else line[: most - 3] + "..."
