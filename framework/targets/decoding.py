"""From scores to the classes that they choose: the same in prediction files, pictures and inference."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from framework.utils.files import plain


def info_of(info: Mapping[str, Any], task: str | None) -> Mapping[str, Any]:
    """A dataset's info or, in a mixture, one task's."""
    own: Mapping[str, Any] = info.get("tasks", {}).get(task, info)
    return own


def per_sample_outputs(output: Mapping[str, Any], samples: int) -> dict[str, Any]:
    """The entries of a model's output that have one row a sample."""

    def has_rows(value: Any) -> bool:
        return (isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0)) and len(value) == samples

    return {name: value for name, value in output.items() if has_rows(value)}


def probabilities(scores: Tensor, info: Mapping[str, Any]) -> Tensor:
    are_independent = info.get("multi_label") or info.get("soft_targets")
    return scores.float().sigmoid() if are_independent else scores.float().softmax(-1)


def class_names(info: Mapping[str, Any], count: int) -> list[Any] | None:
    classes = info.get("classes")
    return list(classes) if classes and len(classes) == count else None


def names_or_numbers(info: Mapping[str, Any], count: int) -> list[Any]:
    return class_names(info, count) or list(range(count))


def choices(scores: Any, info: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Columns: the chosen classes by number and, where the dataset names them, by name; and their probabilities."""
    if not isinstance(scores, Tensor) or scores.dim() != 2 or (scores.shape[1] < 2 and not info.get("multi_label")):
        return {}
    names, chances = class_names(info, scores.shape[1]), probabilities(scores, info)
    if info.get("multi_label"):
        chosen = [row.nonzero().flatten().tolist() for row in scores > 0]
        labels = {"labels": [[names[number] for number in row] for row in chosen]} if names else {}
        return {
            "prediction": chosen,
            **labels,
            "confidence": [row[own].tolist() for row, own in zip(chances, chosen, strict=True)],
        }
    best = scores.argmax(1)
    label = {"label": [names[number] for number in best.tolist()]} if names else {}
    return {"prediction": best.tolist(), **label, "confidence": chances.gather(1, best[:, None]).flatten().tolist()}


def rows_of(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*map(plain, columns.values()), strict=True)]
