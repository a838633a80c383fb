"""Asking a task: the defaults of what it leaves out, and the checks of what it returns."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from framework.contracts import (
    AdvancedTask,
    Batch,
    Column,
    ColumnKind,
    Columns,
    Draft,
    Listener,
    MarkedText,
    Output,
    Review,
    Sample,
    Task,
    implements,
    methods_of,
)
from framework.data.column_values import read_value
from framework.errors import ConfigError, DataError, abridge, suggest
from framework.utils.seeding import key as seed_key


class TaskAdapter:
    """All of Lockstep asks a task through this, so a mistake in one is always reported with the name of its method."""

    def __init__(self, task: Any) -> None:
        self.own = task
        self._methods = {name for name in (*methods_of(Task), *methods_of(AdvancedTask)) if implements(task, name)}
        self.generates, self.open_ended = (bool(getattr(task, name, False)) for name in ("generates", "open_ended"))
        self.result_files: Mapping[str, str] = getattr(task, "result_files", {})
        for name in ("decode",) if self.has("make_batch") else ("encode", "decode"):
            self.require(name)
        for name in self._methods:
            self._check_signature(name)
        self._check_columns()

    @property
    def columns(self) -> Mapping[str, Column]:
        columns: Mapping[str, Column] = self.own.columns
        return columns

    @property
    def inputs(self) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if not column.target}

    def has(self, method: str) -> bool:
        return method in self._methods

    def require(self, method: str, purpose: str = "") -> None:
        if not self.has(method):
            raise ConfigError(f"The task {type(self.own).__name__} has no method {_signature_of(method)}{purpose}.")

    def error(self, method: str, problem: str) -> ConfigError:
        return ConfigError(f"The task's method {type(self.own).__name__}.{method}() {problem}")

    def info(self, rows: Iterable[Sample]) -> Mapping[str, Any]:
        return self._mapping("info", rows) if self.has("info") else {}

    def augment(self, sample: Sample) -> Sample:
        return dict(self._mapping("augment", sample)) if self.has("augment") else sample

    def encode(self, sample: Sample) -> Mapping[str, Any]:
        try:
            return self._mapping("encode", sample)
        except KeyError as error:
            if not any(name in self.columns and name not in sample for name in error.args[:1]):
                raise
            problem = f"reads {error}, which a sample lacks at inference. Encode a target only if the sample has it."
            raise self.error("encode", problem) from error

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Batch:
        if self.has("collate"):
            batch = self._mapping("collate", items)
        else:
            batch = {key: self._stacked(key, items) for key in items[0] if key != "id"}
        return {**batch, "id": [item["id"] for item in items]}

    def make_batch(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        """From what a caller gives, in which a file may be a path or its content."""
        if self.has("make_batch"):
            return self._mapping("make_batch", samples)
        return self.collate([{**self.encode(self._read(own)), "id": number} for number, own in enumerate(samples)])

    def decode(self, output: Output, batch: Batch, ids: Sequence[Any]) -> Columns:
        return self._columns("decode", len(ids), output, {**batch, "id": ids})

    def truth(self, batch: Batch, ids: Sequence[Any]) -> Columns:
        return self._columns("truth", len(ids), {**batch, "id": ids}) if self.has("truth") else {}

    def predict(self, model: Any, samples: Sequence[Mapping[str, Any]]) -> Columns:
        if self.has("predict"):
            return self._columns("predict", len(samples), model, samples)
        batch = model.batch(samples)
        return self.without_results(self.decode(model.run(batch), batch, list(range(len(samples)))))

    def without_results(self, predictions: Columns) -> Columns:
        return {name: values for name, values in predictions.items() if name not in self.result_files}

    def stream(self, model: Any, samples: Sequence[Mapping[str, Any]], listeners: Sequence[Listener]) -> None:
        if self.has("stream"):
            self.own.stream(model, samples, listeners)
            return
        for sample, listener in zip(samples, listeners, strict=True):
            changes = {"seed": seed_key(model.generation["seed"], listener.variant)} if listener.variant else {}
            (text,) = self.predict(model.with_generation(changes), [sample])["text"]
            listener.hear(Draft(text, finish_reason="stop"))

    def present(self, predictions: Columns, medium: str) -> Columns:
        return self._mapping("present", predictions, medium) if self.has("present") else predictions

    def review(self, row: Mapping[str, Any], is_labelled: bool) -> Review:
        if not self.has("review") or not is_labelled:
            return Review(row.get("loss"), {name: value for name, value in row.items() if name not in ("id", "task")})
        review: Review = self._call("review", Review, "a framework.Review", row)
        return review

    def draw(self, sample: Sample, prediction: Mapping[str, Any] | None) -> Image.Image:
        picture: Image.Image = self._call("draw", Image.Image, "an image of Pillow", sample, prediction)
        return picture

    def mark(self, sample: Sample, prediction: Mapping[str, Any] | None) -> Mapping[str, MarkedText]:
        texts = self._mapping("mark", sample, prediction)
        for caption, own in texts.items():
            if not isinstance(own, MarkedText):
                raise self.error("mark", f"gave a {type(own).__name__} as '{caption}'. Give a framework.MarkedText.")
            if wrong := [span for span in own.spans if len(span) != 3 or not 0 <= span[0] <= span[1] <= len(own.text)]:
                wanted = f"a start, an end and a label, within the text's {len(own.text):,} characters"
                raise self.error("mark", f"gave the span {wrong[0]!r:.80} in '{caption}'. Give {wanted}.")
        return texts

    def example(self, size: int) -> Mapping[str, Any]:
        return self._mapping("example", size)

    def _read(self, given: Mapping[str, Any]) -> Sample:
        inputs = self.inputs
        if unknown := sorted(given.keys() - inputs.keys()):
            raise ConfigError(f"The model takes no {unknown[0]}. {suggest(unknown[0], inputs)}")
        if missing := [name for name in inputs if name not in given]:
            raise ConfigError(f"Give the model its input: {' and '.join(missing)}.")
        try:
            return {name: read_value(name, column, given[name]) for name, column in inputs.items()}
        except ValueError as error:
            raise DataError(f"The sample cannot be used: {error}.") from None

    def _stacked(self, key: str, items: Sequence[Mapping[str, Any]]) -> Any:
        if not all(key in item for item in items):
            raise self.error("encode", f"gave '{key}' for some samples only. Give it for all, or define collate().")
        values = [item[key] for item in items]
        if not isinstance(values[0], Tensor | np.ndarray | np.number | int | float):
            return values
        if len(shapes := {tuple(getattr(value, "shape", ())) for value in values}) > 1:
            found = abridge(map(list, sorted(shapes)), 3)
            raise self.error("encode", f"gave '{key}' in several shapes: {found}. Define collate(items), to pad them.")
        return default_collate(values)

    def _columns(self, method: str, samples: int, *arguments: Any) -> Columns:
        columns = self._mapping(method, *arguments)
        for name, values in columns.items():
            has_length = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
            if not has_length or len(values) != samples:
                found = f"{len(values):,} entries" if has_length else f"a single {type(values).__name__}"
                raise self.error(
                    method, f"gave {found} as '{name}', for {samples:,} samples. Give one for each sample."
                )
        return columns

    def _mapping(self, method: str, *arguments: Any) -> Mapping[Any, Any]:
        mapping: Mapping[Any, Any] = self._call(method, Mapping, "a dict", *arguments)
        return mapping

    def _call(self, method: str, kind: type, wanted: str, *arguments: Any) -> Any:
        if not isinstance(value := getattr(self.own, method)(*arguments), kind):
            raise self.error(method, f"returned a {type(value).__name__}, and must return {wanted}.")
        return value

    def _check_signature(self, method: str) -> None:
        try:
            inspect.signature(getattr(self.own, method)).bind(*_parameters_of(method))
        except TypeError:
            raise self.error(method, f"must take the arguments of {_signature_of(method)}.") from None

    def _check_columns(self) -> None:
        name, columns = type(self.own).__name__, getattr(self.own, "columns", None)
        if not isinstance(columns, Mapping) or not all(isinstance(own, Column) for own in columns.values()):
            raise ConfigError(
                f"The task {name} needs `columns`, a dict such as {{'image': framework.Column('image')}}."
            )
        for key, column in columns.items():
            if column.kind not in get_args(ColumnKind):
                advice = suggest(str(column.kind), get_args(ColumnKind))
                raise ConfigError(f"The column '{key}' of the task {name} has the unknown kind {column.kind}. {advice}")


def _parameters_of(method: str) -> list[str]:
    contract: Callable[..., Any] = getattr(AdvancedTask, method)
    return list(inspect.signature(contract).parameters)[1:]


def _signature_of(method: str) -> str:
    return f"{method}({', '.join(_parameters_of(method))})"


class TaskAdapters(dict[str | None, TaskAdapter]):
    """The adapters go by the name of a mixture's part. `None` stands for a dataset that is no mixture."""

    def __missing__(self, name: str | None) -> TaskAdapter:
        """A dataset of the user's may put any `task` into its batches."""
        if name is None:
            raise KeyError(name)
        return self[None]
