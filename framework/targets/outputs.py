"""A model's output as rows, one a sample: the same in prediction files and inference."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image
from torch import Tensor

from framework.utils.files import plain


def per_sample_outputs(output: Mapping[str, Any], samples: int) -> dict[str, Any]:
    """The entries of a model's output that have one row a sample."""

    def has_rows(value: Any) -> bool:
        return (isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0)) and len(value) == samples

    if samples == 1 and isinstance(scores := output.get("scores"), Tensor) and not has_rows(scores):
        output = {**output, "scores": scores[None]}  # squeeze() has taken the batch's dimension too.
    return {name: value for name, value in output.items() if has_rows(value)}


def rows_of(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*map(plain, columns.values()), strict=True)]


def with_inline_pictures(row: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each picture in a prediction, such as a mask, by a data URL of it as PNG."""

    def inline(picture: Image) -> str:
        picture.save(file := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    return {name: inline(value) if isinstance(value, Image) else value for name, value in row.items()}
