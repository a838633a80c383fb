"""A detector as an ONNX graph, with a script that goes from an image file to its objects."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.errors import ConfigError
from framework.inference.export.examples import example_image
from framework.inference.export.graph import refusing
from framework.inference.export.scripts import write_example
from framework.inference.model import TrainedModel
from framework.tasks.common.script_check import printed_by_script
from framework.tasks.detection.models.detector import Detector
from framework.tasks.detection.models.of_torchvision import TorchvisionDetector
from framework.utils.files import write_json
from framework.utils.imports import require
from framework.utils.process_state import restoring_randomness
from framework.utils.seeding import key, seed_all

_OUTPUTS = ["boxes", "scores", "labels"]
_TRACED, _CHECKED = (500, 375), (333, 480)
_COMPARED = 10  # Further down, scores lie so close together that rounding decides which boxes remain.
_PIXELS, _SCORE = 1, 0.01  # These are the tolerances.
_REMEDY = "Ship the run's model/ instead, and use load_model or lockstep serve."


class _Graph(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        output = self.model.detect(image.permute(2, 0, 1)[None])
        return tuple(output[name][0] for name in _OUTPUTS)


@torch.no_grad()
def export_detector(model: TrainedModel, description: Mapping[str, Any], format: str, folder: Path) -> str:
    if format != "onnx" or not isinstance(model.module, Detector):
        raise ConfigError(
            f"A detector is exported only as onnx, and only if it is framework.models.Detector. {_REMEDY}"
        )
    for library in ("onnx", "onnxscript", "onnxruntime"):
        require(library)
    with restoring_randomness():
        seed_all(key("example"))
        traced, checked = (example_image().resize(size) for size in (_TRACED, _CHECKED))
    pixels = model.batch([{"image": traced}])["images"][0].permute(1, 2, 0).contiguous()
    with refusing(format):
        _write_graph(model.module, pixels, "width" in (description["resize"] or {}), folder / "model.onnx")
    write_json(folder / "preprocessing.json", description)
    write_example("tasks/detection/example.py.template", {}, folder)
    with tempfile.TemporaryDirectory() as scratch:
        checked.save(path := Path(scratch, "image.png"))
        found = printed_by_script(folder, [str(path), "--threshold=0"])["objects"]
    model.task.own.threshold = 0
    expected = model.predict(image=checked)["objects"][:_COMPARED]
    if missing := [own for own in expected if not _is_among(own, found)]:
        raise ConfigError(f"On a generated image, the export lacks the box {missing[0]} of `predict`.\n{_REMEDY}")
    return f"On a generated image, example.py gives the {len(expected)} best boxes of `predict`, within a pixel."


def _write_graph(model: Detector, pixels: Tensor, has_one_size: bool, path: Path) -> None:
    graph, names = _Graph(model).eval(), dict[str, Any](input_names=["image"], output_names=_OUTPUTS)
    if isinstance(model.detector, TorchvisionDetector):  # Its code is written for the exporter that traces.
        axes = {"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in _OUTPUTS}
        torch.onnx.export(graph, (pixels,), path, dynamo=False, dynamic_axes=axes, opset_version=17, **names)
        return
    shapes = None if has_one_size else (dict.fromkeys((0, 1), torch.export.Dim.AUTO),)
    program = torch.onnx.export(graph, (pixels,), dynamic_shapes=shapes, dynamo=True, verbose=False, **names)
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    program.save(path)


def _is_among(wanted: Mapping[str, Any], found: Sequence[Mapping[str, Any]]) -> bool:
    return any(
        own["label"] == wanted["label"]
        and abs(own["score"] - wanted["score"]) <= _SCORE
        and np.abs(np.subtract(own["box"], wanted["box"])).max() <= _PIXELS
        for own in found
    )
