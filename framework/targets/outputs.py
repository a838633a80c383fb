"""A model's output as rows, one a sample: the same in prediction files and inference."""

from collections.abc import Mapping
from typing import Any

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
