"""A model as a graph, for ONNX Runtime or `torch.export.load`, checked against the model itself."""

import io
import logging
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from framework.contracts import Batch
from framework.errors import ConfigError, abridge
from framework.inference.export.examples import example_samples
from framework.inference.export.scripts import write_example
from framework.inference.model import TrainedModel
from framework.inference.tensor_inputs import batch_key, input_name
from framework.step.forward import call_model
from framework.targets.outputs import per_sample_outputs
from framework.targets.scaling import SCALED
from framework.utils.files import write_json
from framework.utils.imports import optional, require

FILES = {"onnx": "model.onnx", "torch": "model.pt2"}
TOLERANCE = 1e-4
_TRACED, _CHECKED = (3, 5), [(1, 2), (7, 40), (2, 9)]  # Samples, and the longest one's length.
Inputs = dict[str, Tensor]
Axes = Mapping[str, Mapping[int, str]]  # By input: the name of each free axis beside the batch's.
Exported = Callable[[Inputs], Mapping[str, Tensor]]


class SavedGraph(NamedTuple):
    file: str
    outputs: list[str]
    description: dict[str, Any]  # What preprocessing.json says of its inputs and outputs.
    note: str  # How well it matches the model.


class _Graph(nn.Module):
    def __init__(self, model: nn.Module, task: str | None, outputs: list[str]) -> None:
        super().__init__()
        self.model, self._task, self.outputs = model, task, outputs

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        batch = {batch_key(name): value for name, value in inputs.items()}
        output = call_model(self.model, batch | ({"task": self._task} if self._task else {}))
        return {name: output[name] for name in self.outputs}


@torch.no_grad()
def save_graph(
    model: TrainedModel, format: str, folder: Path, lengths: Mapping[str, str] | None = None, only: str | None = None
) -> SavedGraph:
    """Write the graph, its description and an example.

    `lengths` names the second axis of the inputs in which that is free. If the model has the output `only`, the graph
    has no other.
    """
    for library in ("onnx", "onnxscript", "onnxruntime") if format == "onnx" else ():
        require(library)
    lengths, file, batch = lengths or {}, FILES[format], _example_batch(model, _TRACED)
    outputs = _output_names(call_model(model.module, batch), _TRACED[0], only)
    graph = _Graph(model.module, model.part, outputs).eval()
    inputs = _needed_inputs(model.module, batch, outputs, lengths)
    others = [_example_batch(model, size) for size in _CHECKED]
    axes = {name: {1: lengths[name]} if name in lengths else _varying_axes(name, [batch, *others]) for name in inputs}
    with refusing(format):
        exported = (_to_onnx if format == "onnx" else _to_torch)(graph, inputs, axes, folder / file)
    gap = max(_gap(model, other, list(inputs), outputs, exported) for other in others)
    description = {
        "inputs": {name: _described(value, axes[name]) for name, value in inputs.items()},
        "outputs": outputs,
    }
    write_json(folder / "preprocessing.json", description)
    first = model.batch(example_samples(model.task, 1, _TRACED[1]))
    np.savez(folder / "example_inputs.npz", **{name: first[batch_key(name)].numpy() for name in inputs})
    write_example("inference/export/example.py.template", {"file": file}, folder)
    note = f"At batch sizes 1, 2 and 7, its outputs differ from the model's by {gap:.1e} of their size."
    return SavedGraph(file, outputs, description, note)


def _example_batch(model: TrainedModel, size: tuple[int, int]) -> Batch:
    return model.batch(example_samples(model.task, *size))


def _varying_axes(name: str, batches: list[Batch]) -> dict[int, str]:
    shapes = [batch[batch_key(name)].shape for batch in batches]
    return {axis: f"{name}_{axis}" for axis in range(1, len(shapes[0])) if len({own[axis] for own in shapes}) > 1}


def _described(example: Tensor, axes: Mapping[int, str]) -> dict[str, Any]:
    shape = ["batch", *(axes.get(axis, example.shape[axis]) for axis in range(1, example.dim()))]
    return {"dtype": str(example.dtype).removeprefix("torch."), "shape": shape}


def _output_names(output: Mapping[str, Any], samples: int, only: str | None) -> list[str]:
    names = [name for name, value in per_sample_outputs(output, samples).items() if isinstance(value, Tensor)]
    if not names:
        raise ConfigError(f"The model gives no tensor with a row for each sample, only {abridge(output)}.")
    return [only] if only in names else names


def _needed_inputs(module: nn.Module, batch: Batch, outputs: list[str], kept: Collection[str]) -> Inputs:
    """Return the inputs without which the model gives something else, or nothing."""
    expected, needed = call_model(module, batch), {}

    def is_unread(key: Any) -> bool:
        try:
            found = call_model(module, {other: own for other, own in batch.items() if other != key})
            return all(torch.equal(found[name], expected[name]) for name in outputs)
        except Exception:
            return False

    for key, value in batch.items():
        if key not in kept and is_unread(key):
            continue
        if isinstance(value, Tensor):
            needed[input_name(key)] = value
        elif key != "task":
            raise ConfigError(f"The model reads '{key}', a {type(value).__name__}, and a graph takes only tensors.")
    return needed


def _free_axes(inputs: Inputs, axes: Axes) -> tuple[Any]:
    """A length stays fixed where the model has only one, as Whisper does."""
    free, likely = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
    return ({name: {0: free} | dict.fromkeys(axes[name], likely) for name in inputs},)


def _to_torch(graph: nn.Module, inputs: Inputs, axes: Axes, path: Path) -> Exported:
    torch.export.save(torch.export.export(graph, (inputs,), dynamic_shapes=_free_axes(inputs, axes)), path)
    return torch.export.load(path).module()


def _to_onnx(graph: _Graph, inputs: Inputs, axes: Axes, path: Path) -> Exported:
    program = torch.onnx.export(
        graph,
        (inputs, {}),  # A dict in the last place is taken for keyword arguments.
        dynamic_shapes=_free_axes(inputs, axes),
        input_names=list(inputs),
        output_names=graph.outputs,
        dynamo=True,
        verbose=False,
    )
    assert program
    renamed: dict[Any, str] = {}
    for value in program.model.graph.inputs:
        names = {0: "batch", **axes.get(str(value.name), {})}
        renamed |= {
            size: names[n] for n, size in enumerate(value.shape or ()) if n in names and not isinstance(size, int)
        }
    program.rename_axes(renamed)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        for inner in node.outputs:  # torch names a value after its operation, and an output may be `embedding` too.
            if inner.name in graph.outputs and not inner.is_graph_output():
                inner.name = f"{inner.name}_inner"
    program.save(path)
    runtime = optional("onnxruntime")
    (options := runtime.SessionOptions()).log_severity_level = 4
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(given: Inputs) -> dict[str, Tensor]:
        values = session.run(None, {name: tensor.numpy() for name, tensor in given.items()})
        return dict(zip(graph.outputs, map(torch.from_numpy, values), strict=True))

    return run


def _gap(model: TrainedModel, batch: Batch, names: list[str], outputs: list[str], exported: Exported) -> float:
    info = model.info
    inputs = {name: batch[batch_key(name)] for name in names}
    shapes = abridge(f"{name} {list(value.shape)}" for name, value in inputs.items())
    try:
        found = exported(inputs)
    except Exception as error:
        raise ConfigError(f"The export fails on {shapes}: {_first_line(error)}\n{_REMEDY}") from error
    expected, gaps = call_model(model.module, batch), []
    for name in outputs:
        ours, theirs = expected[name].double(), found[name].double()
        # Each target of a regression has a unit of its own.
        units = torch.tensor(info["target_std"]) + ours.abs() if info.get(SCALED) else ours.abs().max().clamp(min=1)
        is_alike = ours.numel() == theirs.numel()
        gaps.append(float(((ours - theirs.reshape(ours.shape)).abs() / units).max()) if is_alike else float("inf"))
        if not gaps[-1] <= TOLERANCE:
            raise ConfigError(
                f"The export's {name} differ from the model's by {gaps[-1]:.2g} of their size, on {shapes}.\n{_REMEDY}"
            )
    return max(gaps)


_REMEDY = (
    "A graph cannot follow Python code that depends on a tensor's values or sizes, or on chance. "
    "Change that part, or ship the run's model/ and use lockstep serve."
)


@contextmanager
def refusing(format: str) -> Iterator[None]:
    """torch prints pages about a model that it cannot trace, and some about one that it can."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    except OSError:
        raise
    except Exception as error:
        if "specialized it to be a constant" in str(error):
            raise ConfigError(
                f"The model cannot be exported to {format}: its code fixes the batch size.\n"
                "In forward, write x.shape[0] in place of len(x), and do not loop over the samples."
            ) from error
        raise ConfigError(f"The model cannot be exported to {format}: {_first_line(error)}\n{_REMEDY}") from error
    finally:
        logging.disable(logging.NOTSET)


def _first_line(error: BaseException) -> str:
    """Describe the first cause, with the line of the model that led to it."""
    while error.__cause__:
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "forward"]
    own = [frame for frame in frames if not frame.filename.startswith((str(Path(torch.__file__).parent), __file__))]
    place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{' '.join(str(error).strip().splitlines()[:2]):.300}{place}"
