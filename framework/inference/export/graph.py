"""A model as a graph, for ONNX Runtime or `torch.export.load`, checked against the model itself."""

import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import ConfigError, abridge
from framework.inference.model import TrainedModel
from framework.inference.tensor_inputs import batch_key, input_name
from framework.step.forward import call_model
from framework.targets.kinds import info_of
from framework.targets.outputs import per_sample_outputs
from framework.targets.scaling import SCALED
from framework.tasks.common.companions import write_companions
from framework.tasks.common.examples import example_batch
from framework.tasks.common.script_check import check_script
from framework.utils.imports import optional, require

FILES = {"onnx": "model.onnx", "torch": "model.pt2"}
TOLERANCE = 1e-4
_TRACED, _CHECKED = (3, 5), [(1, 2), (7, 40), (2, 9)]  # Samples, and the longest one's length.
_WITH_LENGTH = {
    **dict.fromkeys(("input_ids", "text_mask", "token_type_ids"), "tokens"),
    **dict.fromkeys(("features", "boxes", "region_mask"), "regions"),
    **dict.fromkeys(("audio", "audio_mask"), "frames"),
}
Inputs = dict[str, Tensor]
Exported = Callable[[Inputs], Mapping[str, Tensor]]


class _Graph(nn.Module):
    def __init__(self, model: nn.Module, task: str | None, outputs: list[str]) -> None:
        super().__init__()
        self.model, self._task, self._outputs = model, task, outputs

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        batch = {batch_key(name): value for name, value in inputs.items()}
        output = call_model(self.model, batch | ({"task": self._task} if self._task else {}))
        return {name: output[name] for name in self._outputs}


@torch.no_grad()
def save_graph(model: TrainedModel, format: str, task: str | None, folder: Path) -> tuple[float, bool]:
    """Return how far its outputs are from the model's, as a share of their size, and whether raw input was tried."""
    if model._generation:
        raise ConfigError("A model that writes needs a loop around its graph. Use --format transformers.")
    for library in ("onnx", "onnxscript", "onnxruntime") if format == "onnx" else ():
        require(library)
    if format == "torch" and "text" in model._processors_of(task) and _is_recurrent(model.module):
        raise ConfigError("torch.export fixes the length of the text that an LSTM reads. Use --format onnx.")
    batch = example_batch(model, task, *_TRACED)
    outputs = _output_names(call_model(model.module, batch), _TRACED[0])
    graph = _Graph(model.module, task, outputs).eval()
    inputs = _needed_inputs(model.module, batch, outputs)
    lengths = {name: _WITH_LENGTH[name] for name in inputs if name in _WITH_LENGTH and not model._tensor_inputs}
    with _refusing(format):
        exported = (_to_onnx if format == "onnx" else _to_torch)(graph, inputs, lengths, folder / FILES[format])
    gap = max(_gap(model, task, size, list(inputs), outputs, exported) for size in _CHECKED)
    if made := write_companions(model, task, FILES[format], inputs, lengths, outputs, folder):
        check_script(model, task, made, outputs, folder)
    return gap, bool(made)


def _is_recurrent(module: nn.Module) -> bool:
    return any(isinstance(part, nn.RNNBase) for part in module.modules())


def _output_names(output: Mapping[str, Any], samples: int) -> list[str]:
    names = [name for name, value in per_sample_outputs(output, samples).items() if isinstance(value, Tensor)]
    if not names:
        raise ConfigError(f"The model gives no tensor with a row for each sample, only {abridge(output)}.")
    return ["scores"] if "scores" in names else names


def _needed_inputs(module: nn.Module, batch: dict[Any, Any], outputs: list[str]) -> Inputs:
    """Those without which the model gives something else, or nothing."""
    expected, needed = call_model(module, batch), {}

    def is_unread(key: Any) -> bool:
        try:
            found = call_model(module, {other: own for other, own in batch.items() if other != key})
            return all(torch.equal(found[name], expected[name]) for name in outputs)
        except Exception:
            return False

    for key, value in batch.items():
        if key not in _WITH_LENGTH and is_unread(key):
            continue
        if isinstance(value, Tensor):
            needed[input_name(key)] = value
        elif key != "task":
            raise ConfigError(f"The model reads '{key}', a {type(value).__name__}, and a graph takes only tensors.")
    return needed


def _free_axes(inputs: Inputs, lengths: Mapping[str, str]) -> tuple[Any]:
    """A length stays fixed where the model has only one, as Whisper does."""
    free, likely = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
    return ({name: {0: free} | ({1: likely} if name in lengths else {}) for name in inputs},)


def _to_torch(graph: nn.Module, inputs: Inputs, lengths: Mapping[str, str], path: Path) -> Exported:
    torch.export.save(torch.export.export(graph, (inputs,), dynamic_shapes=_free_axes(inputs, lengths)), path)
    return torch.export.load(path).module()


def _to_onnx(graph: _Graph, inputs: Inputs, lengths: Mapping[str, str], path: Path) -> Exported:
    program = torch.onnx.export(
        graph,
        (inputs, {}),  # A dict in the last place is taken for keyword arguments.
        dynamic_shapes=_free_axes(inputs, lengths),
        input_names=list(inputs),
        output_names=graph._outputs,
        dynamo=True,
        verbose=False,
    )
    assert program
    axes: dict[Any, str] = {}
    for value in program.model.graph.inputs:
        for axis, name in zip(value.shape or (), ("batch", lengths.get(str(value.name))), strict=False):
            axes |= {axis: name} if name and not isinstance(axis, int) else {}
    program.rename_axes(axes)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    program.save(path)
    runtime = optional("onnxruntime")
    (options := runtime.SessionOptions()).log_severity_level = 4
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(given: Inputs) -> dict[str, Tensor]:
        values = session.run(None, {name: tensor.numpy() for name, tensor in given.items()})
        return dict(zip(graph._outputs, map(torch.from_numpy, values), strict=True))

    return run


def _gap(
    model: TrainedModel,
    task: str | None,
    size: tuple[int, int],
    names: list[str],
    outputs: list[str],
    exported: Exported,
) -> float:
    batch, info = example_batch(model, task, *size), info_of(model.info, task)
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
def _refusing(format: str) -> Iterator[None]:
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
    """Of the first cause, with the line of the model that led to it."""
    while error.__cause__:
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "forward"]
    own = [frame for frame in frames if not frame.filename.startswith((str(Path(torch.__file__).parent), __file__))]
    place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{' '.join(str(error).strip().splitlines()[:2]):.300}{place}"
