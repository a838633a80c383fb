"""A graph that scores tiles, and a script around it that goes from an image's file to its mask."""

import runpy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.task_adapter import TaskAdapter, TaskAdapters
from framework.errors import ConfigError
from framework.inference.export.examples import example_image
from framework.inference.export.graph import FILES, save_graph
from framework.inference.export.scripts import write_example
from framework.inference.model import TrainedModel
from framework.step.forward import call_model
from framework.utils.files import write_json
from framework.utils.process_state import restoring_randomness
from framework.utils.seeding import seed_all

_LEAST_AGREEMENT = 0.995  # Where two classes have nearly one score, rounding may choose the other.


class _AllTilesAtOnce(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"scores": call_model(self.model, {"image": batch["image"]})["scores"]}


def export_segmenter(model: TrainedModel, traced_task: Any, format: str, folder: Path) -> str:
    if format not in FILES:
        raise ConfigError(f"A model of masks is exported as {' or '.join(FILES)}, and not as {format}.")
    task, module = model.task.own, _AllTilesAtOnce(model.module).eval()
    graph = save_graph(
        replace(model, module=module, tasks=TaskAdapters({None: TaskAdapter(traced_task)})), format, folder
    )
    settings = task.tiling.model_dump(mode="json") | {
        "largest_tile": task.tiling.largest_tile,
        "max_value": task.columns["image"].max_value,
        "classes": task.legend.classes,
        "values": task.legend.written[:-1].tolist(),
        "palette": task.legend.palette if task.legend.written.dtype == np.uint8 else None,
    }
    write_json(folder / "preprocessing.json", graph.description | settings)
    (folder / "example_inputs.npz").unlink()
    write_example("tasks/segmentation/example.py.template", {"file": graph.file}, folder)
    with restoring_randomness():
        seed_all(0)
        image = example_image().resize((task.tiling.size[1] * 3 // 2 + 1, task.tiling.size[0] - 1 or 1))
    theirs = runpy.run_path(str(folder / "example.py"))["segment"](image)
    same = float(np.mean(np.asarray(theirs) == np.asarray(model.predict(image=image)["mask"])))
    if same < _LEAST_AGREEMENT:
        raise ConfigError(f"The export's example.py agrees with the model on only {same:.1%} of an image's pixels.")
    return f"{graph.note} Its example.py gives the model's class for {same:.2%} of a generated image's pixels."
