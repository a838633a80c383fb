"""A classifier's pictures for the loggers: a confusion matrix, and a sheet of samples."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from framework.contracts import Batch, Output
from framework.data.loading.batches import as_list
from framework.tasks.classification.scores import ClassScores
from framework.tasks.common.drawing import BLUE, GAP, load_font, shortened
from framework.utils.seeding import sample_keys

_EXAMPLES, _MOST_CLASSES = 12, 30
_MOST_PAIRS, _CLASSES_FOLLOWED = 100_000, 100
_CELL, _TILE, _LINE, _COLUMNS = 38, 200, 15, 4
_RIGHT, _WRONG = "#1a7f37", "#cf222e"


class Example(NamedTuple):
    id: Any
    image: Tensor
    text: str | None
    scores: Tensor
    targets: Any


class ConfusionTally:
    def __init__(self, scores: ClassScores) -> None:
        self.scores = scores
        self.confusion: Counter[tuple[int, int]] = Counter()  # By (target, prediction).
        self.totals: Counter[int] = Counter()  # By target.
        self.followed: set[int] | None = None  # With very many pairs, only those among the commonest classes are kept.
        self.examples: dict[int, Example] = {}  # By a hash of the index, so they are the same ones each time.

    def state(self, output: Output, batch: Batch, indices: Sequence[int]) -> list[tuple[int, int]]:
        """Return (target, prediction) for each sample that has one class."""
        scores, targets = output.get("scores"), batch.get("targets")
        if not isinstance(scores, Tensor) or scores.dim() != 2 or len(scores) != len(indices) or scores.shape[1] < 2:
            return []
        self._keep_examples(scores, batch, indices)
        if not isinstance(targets, Tensor) or targets.is_floating_point() or targets.shape != scores.shape[:1]:
            return []
        pairs = zip(targets.long().tolist(), scores.argmax(1).tolist(), strict=True)
        return [pair for pair in pairs if 0 <= pair[0] < scores.shape[1]]

    def merge(self, state: list[tuple[int, int]]) -> None:
        self.totals.update(target for target, _ in state)
        self.confusion.update(pair for pair in state if self.followed is None or self.followed.issuperset(pair))
        if len(self.confusion) > _MOST_PAIRS:
            kept = self.followed = {number for number, _ in self.totals.most_common(_CLASSES_FOLLOWED)}
            self.confusion = Counter({pair: count for pair, count in self.confusion.items() if kept.issuperset(pair)})

    def pictures(self) -> dict[str, Image.Image]:
        pictures = {"confusion": _confusion(self, load_font())} if self.confusion else {}
        return pictures | ({"samples": _samples(self, load_font())} if self.examples else {})

    def _keep_examples(self, scores: Tensor, batch: Batch, indices: Sequence[int]) -> None:
        """They are no part of the state, so no image has to travel, and the sheet shows those of rank 0."""
        images, kept = batch.get("image", batch.get(0)), self.examples
        if "targets" not in batch or not isinstance(images, Tensor) or images.dim() != 4:
            return
        for key, row in sorted((key, row) for row, key in enumerate(sample_keys(0, indices).tolist())):
            if len(kept) == _EXAMPLES:
                if key > max(kept):
                    break
                del kept[max(kept)]
            text = batch["text"][row] if isinstance(batch.get("text"), list) else None
            image, own = (values[row].detach().to("cpu", copy=True) for values in (images, scores))
            kept[key] = Example(as_list(batch.get("id", indices))[row], image, text, own, batch["targets"][row])


def _confusion(tally: ConfusionTally, font: Any) -> Image.Image:
    """A cell's colour is its share of its row."""
    seen = tally.followed or sorted({number for pair in tally.confusion for number in pair})
    totals = Counter({number: tally.totals[number] for number in seen})
    shown, classes = sorted(number for number, _ in totals.most_common(_MOST_CLASSES)), tally.scores.classes
    names = [shortened(str(classes[number] if number < len(classes) else number), 20) for number in shown]
    title = "rows: target, columns: prediction"
    if len(shown) < len(totals):
        title += f" ({len(shown)} commonest classes)"
    margin, side = int(max(map(font.getlength, names))) + 2 * GAP, _CELL * len(shown)
    picture = Image.new(
        "RGB", (max(margin + side, int(font.getlength(title))) + 2 * GAP, margin + side + 2 * _LINE), "white"
    )
    pen = ImageDraw.Draw(picture)
    for row, target in enumerate(shown):
        top = margin + row * _CELL
        pen.text((margin - GAP, top + _CELL // 2), names[row], "black", font, "rm")
        for column, prediction in enumerate(shown):
            count, left = tally.confusion[target, prediction], margin + column * _CELL
            share = count / max(1, totals[target])
            colour = tuple(round(255 + (part - 255) * share) for part in BLUE)
            pen.rectangle((left, top, left + _CELL, top + _CELL), colour, "#d0d7de")
            text = f"{count // 1000}k" if count >= 10_000 else str(count or "")
            pen.text((left + _CELL // 2, top + _CELL // 2), text, "white" if share > 0.6 else "black", font, "mm")
    headings = Image.new("RGB", (margin, side), "white")
    for row, name in enumerate(names):
        ImageDraw.Draw(headings).text((GAP, row * _CELL + _CELL // 2), name, "black", font, "lm")
    picture.paste(headings.transpose(Image.Transpose.ROTATE_90), (margin, 0))
    pen.text((GAP, margin + side + GAP), title, "black", font)
    return picture


def _samples(tally: ConfusionTally, font: Any) -> Image.Image:
    examples = [tally.examples[key] for key in sorted(tally.examples)]
    captions = [_caption(example, tally) for example in examples]
    width, height = _TILE + GAP, _TILE + _LINE * max(map(len, captions)) + 2 * GAP
    picture = Image.new("RGB", (width * _COLUMNS + GAP, height * -(-len(examples) // _COLUMNS) + GAP), "white")
    for number, (example, caption) in enumerate(zip(examples, captions, strict=True)):
        left, top = GAP + width * (number % _COLUMNS), GAP + height * (number // _COLUMNS)
        picture.paste(_visible(example.image), (left, top))
        for line, (text, colour) in enumerate(caption):
            ImageDraw.Draw(picture).text((left, top + _TILE + 2 + line * _LINE), shortened(text, 33), colour, font)
    return picture


def _caption(example: Example, tally: ConfusionTally) -> list[tuple[str, str]]:
    kind = tally.scores
    chosen, names = kind.decode(example.scores[None]), list(kind.probabilities(example.scores[None]))
    targets, predicted = (
        torch.as_tensor(example.targets).cpu(),
        torch.tensor(chosen["prediction"][0]).flatten().tolist(),
    )
    if targets.shape == example.scores.shape:  # Several labels, or soft targets.
        right = ((targets > 0) & (targets == targets.max())).nonzero().flatten().tolist()
    else:
        right = [number for number in targets.flatten().long().tolist() if 0 <= number < len(names)]
    is_right = predicted == right or (not kind.is_multi_label and predicted[0] in right)
    confidence = "" if kind.is_multi_label else f" ({chosen['confidence'][0]:.0%})"
    said, wanted = (", ".join(str(names[number]) for number in numbers) or "none" for numbers in (predicted, right))
    lines = [(f"id {example.id}", "grey"), *((line, "black") for line in textwrap.wrap(example.text or "", 33)[:3])]
    return [*lines, (f"predicted: {said}{confidence}", _RIGHT if is_right else _WRONG), (f"target: {wanted}", "black")]


def _visible(image: Tensor) -> Image.Image:
    """Stretched from its darkest value to its brightest, which undoes a normalisation well enough to look at."""
    values = (image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)).float().nan_to_num()
    values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-9)
    picture = Image.fromarray((values * 255).byte().permute(1, 2, 0).contiguous().numpy())
    return ImageOps.contain(picture, (_TILE, _TILE), Image.Resampling.BOX)
