"""Which value in a mask stands for which class."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict

from framework.errors import abridge
from framework.tasks.common.drawing import class_colour
from framework.tasks.segmentation.data.mask_files import Contents, Values, distinct, name_of, read_values

IGNORED = -100  # The target of a pixel that is neither trained on nor scored.
BACKGROUND = "background"


class Legend(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    classes: list[str]
    numbers: dict[str, int]  # For each value, the number of its class, or IGNORED.
    by_colour: bool = False  # Whether a palette's colours count, in place of its indices.
    threshold: int | None = None  # Unlisted grey levels from this one up are class 1, and the lower ones class 0.
    instances: bool = False  # Whether every unlisted value is class 1.

    def numbers_of(self, contents: Contents) -> list[int]:
        """Return the class of each value that a mask was found to have."""
        values = contents["colours"] if self.by_colour and "colours" in contents else contents["values"]
        return self._looked_up(values, contents.get("is_drawn", False))

    def read(self, mask: Path | bytes, contents: Contents) -> Values:
        """Return the class of each pixel of the upright mask."""
        if contents.get("is_drawn"):
            return np.array(self.numbers_of(contents), np.int16)[read_values(mask, contents["turn"], False, False)]
        values = read_values(mask, contents["turn"], self.by_colour, self.threshold is not None)
        codes, _ = distinct(values)
        numbers = np.array(self._looked_up(list(map(name_of, codes.tolist())), False), np.int16)
        return numbers[np.searchsorted(codes.astype(values.dtype), values)]

    def picture_of(self, numbers: Values) -> Image.Image:
        """Turn each pixel's class into a mask that has the values or the colours of the dataset's own masks."""
        picture = Image.fromarray(self.written[np.where(numbers == IGNORED, -1, numbers)])
        if picture.mode == "L":
            picture.putpalette(self.palette)
        return picture

    def numbers_in(self, picture: Image.Image) -> Values:
        """Undo `picture_of`."""
        table = np.full(int(self.written.max()) + 1, IGNORED, np.int16)
        table[self.written[:-1]] = np.arange(len(self.classes))
        return table[np.asarray(picture)]

    @cached_property
    def written(self) -> Values:
        """The value that stands for each class in a predicted mask and, last, the one for ignored pixels."""
        first = self._first_values
        are_numbers = all(value.isdecimal() and int(value) < 2**16 for value in first)
        values = list(map(int, first)) if are_numbers else list(range(len(first)))
        kind = np.uint8 if max(values) < 256 and len(values) < 256 else np.uint16
        unused = next(value for value in range(np.iinfo(kind).max, -1, -1) if value not in values)
        return np.array([*values, unused], kind)

    @cached_property
    def palette(self) -> list[int]:
        first, palette = self._first_values, [128] * 768
        has_own_colours = first == ["0", "255"] or any(value.startswith("#") for value in first)
        for number, (value, index) in enumerate(zip(first, self.written.tolist(), strict=False)):
            colour: Sequence[int] = (0, 0, 0) if self.is_background(number) else class_colour(number)
            if has_own_colours and value.startswith("#"):
                colour = bytes.fromhex(value[1:])
            elif has_own_colours and value.isdecimal():
                colour = [min(int(value), 255)] * 3
            palette[3 * index : 3 * index + 3] = colour
        return palette[:768]

    def is_background(self, number: int) -> bool:
        return self.classes[number].casefold() in (BACKGROUND, "0")

    def with_changes(self, changes: Mapping[str, Any]) -> "Legend":
        return Legend(**self.model_dump() | dict(changes))

    @property
    def _first_values(self) -> list[str]:
        first = {number: value for value, number in reversed(self.numbers.items())}
        return [first.get(number, "") for number in range(len(self.classes))]

    def _looked_up(self, values: Sequence[str], are_names: bool) -> list[int]:
        known = {name: number for number, name in enumerate(self.classes)} | self.numbers if are_names else self.numbers
        if self.threshold is not None and not are_names:
            return [known.get(value, int(int(value) >= self.threshold)) for value in values]
        if not self.instances and (unknown := [value for value in values if value not in known]):
            raise ValueError(
                f"it holds {abridge(unknown, 4)}, which no class has. Name such values in dataset.classes or "
                f"dataset.ignore. The known ones are {abridge(self.numbers, 6)}"
            )
        return [known.get(value, 1) for value in values]
