"""Prediction files: one JSON object a sample."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from torch import Tensor

from framework.files import replacing, to_json
from framework.metrics import plain


def per_sample_outputs(output: Mapping[str, Any], samples: int) -> dict[str, Any]:
    """The entries of a model's output that have one row a sample."""

    def has_rows(value: Any) -> bool:
        return (isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0)) and len(value) == samples

    return {name: value for name, value in output.items() if has_rows(value)}


class PredictionWriter:
    def __init__(self, path: Path, classes: list[str] | None) -> None:
        self._path, self._classes = path, classes
        self._file: TextIO | None = None
        self.rows = 0

    @contextmanager
    def open(self, writes: bool) -> Iterator[None]:
        if not writes:
            yield
            return
        with replacing(self._path) as partial, partial.open("w", encoding="utf-8") as self._file:
            yield

    def add(self, ids: list[Any], outputs: Mapping[str, Any]) -> None:
        assert self._file
        columns = {"id": plain(ids), **self._choices(outputs.get("scores"))}
        columns |= {name: plain(values) for name, values in outputs.items() if name != "id"}
        for row in zip(*columns.values(), strict=True):
            self._file.write(to_json(dict(zip(columns, row, strict=True))) + "\n")
        self.rows += len(ids)

    def _choices(self, scores: Any) -> dict[str, list[Any]]:
        """The best class by number and, where the dataset names its classes, by name."""
        if not isinstance(scores, Tensor) or scores.dim() != 2 or scores.shape[1] < 2:
            return {}
        best = scores.argmax(1).tolist()
        if self._classes and len(self._classes) == scores.shape[1]:
            return {"prediction": best, "label": [self._classes[number] for number in best]}
        return {"prediction": best}
