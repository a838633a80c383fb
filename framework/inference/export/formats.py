"""Handing an export to the model's task."""

from pathlib import Path
from typing import Any

from framework.errors import ConfigError, abridge
from framework.inference.export.graph import FILES, save_graph
from framework.inference.model import TrainedModel

_OF_TARGETS = ("classes", "target_names", "multi_label", "soft_targets", "real_targets", "scaled_targets")


def export(model: TrainedModel, format: str, part: str | None, folder: Path) -> str:
    """Return a sentence on how the export was checked. `model` may be of no use afterwards."""
    if part is None and None not in model.tasks and format not in FILES:  # A graph is always of one part.
        parts = [model.for_task(name) for name in model.tasks]
        if any(_handling(own) != _handling(parts[0]) for own in parts):
            raise ConfigError(
                f"The model's tasks differ in their inputs or classes. Name one of {abridge(model.tasks)} with --task."
            )
        part = parts[0].part
    model = model.for_task(part)
    if model.task.has("export"):
        return str(model.task.own.export(model, format, folder))
    if model.task.generates:
        model.task.require("export", ", and a model that generates needs a loop around its graph")
    if format not in FILES:
        model.task.require("export", f", so its formats are {' and '.join(FILES)}, and not {format}")
    return save_graph(model, format, folder).note


def _handling(model: TrainedModel) -> list[Any]:
    """An export has one template and one list of classes, so it serves all parts of a mixture only if they agree."""
    arguments: dict[str, Any] = {
        name: getattr(own, "export_arguments", dict)() for name, own in model.processors.items()
    }
    return [arguments, *map(model.info.get, _OF_TARGETS)]
