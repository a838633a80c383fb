"""Calling users' models and losses, and naming the remedy where one cannot take what it gets."""

import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from framework.contracts import Batch, Output, implements
from framework.data.items import positional_inputs
from framework.errors import SettingError, abridge
from framework.losses.tensor_loss import TensorLoss
from framework.step.transfer import map_leaves
from framework.utils.devices import is_out_of_memory

T = TypeVar("T")

_MISFITS = (TypeError, AttributeError, IndexError, ValueError, RuntimeError)
_GOT_A_DICT = re.compile(r"not dict|'dict'|\(dict\b")
_GOT_OTHER_TENSORS = re.compile(r"shape|size|dimension|dtype|type|channels|indices|input", re.IGNORECASE)
_LIBRARIES = tuple(str(Path(file).parents[depth]) for file, depth in ((torch.__file__, 0), (__file__, 1)))


def call_model(model: nn.Module, batch: Batch) -> Output:
    """Run a model as Lockstep does, and return its outputs as a dict. A tensor that it returns becomes `scores`.

    Args:
        model: The module to call.
        batch: Its input. The inputs of a tuple are passed in order, and a dict is passed whole.
    """
    arguments = positional_inputs(batch) or [batch]
    try:
        output = model(*arguments)
    except _MISFITS as error:
        if problem := _model_problem(model, arguments, arguments[0] is batch, error):
            raise SettingError("model", problem) from error
        raise
    return as_output(output, "model")


def without_gradients(call: Callable[[], T]) -> T:
    """Evaluate without gradients. A model that differentiates in its forward pass is run again with them."""
    try:
        with torch.no_grad():
            return call()
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    with torch.enable_grad():
        result: T = map_leaves(call(), lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf)
        return result


def as_output(output: Any, key: str) -> Output:
    if isinstance(output, Tensor):
        return {"scores": output}
    if not isinstance(output, Mapping):
        message = f"returned a {type(output).__name__}. Return a tensor, or a dict such as {{'scores': logits}}."
        raise SettingError(key, message)
    return output


def call_loss(name: str, loss: nn.Module, output: Output, batch: Batch) -> Any:
    try:
        return loss(output, batch)
    except _MISFITS as error:
        if problem := _loss_problem(loss, output, batch, error):
            raise SettingError(f"losses.{name}", problem) from error
        raise


def _model_problem(model: nn.Module, arguments: list[Any], got_dict: bool, error: Exception) -> str | None:
    """Explain the error, or return None if it looks like a bug in the model, whose traceback helps more."""
    if not implements(model, "forward"):
        return f"{type(model).__name__} has no forward(). Add one, or an update_rule with forward() and evaluate()."
    if "more than 1 value per channel" in str(error):
        return f"a BatchNorm got one sample alone: {_cause(error)}\nSet training.drop_last=true, or another batch size."
    signature = inspect.signature(model.forward)
    forward = f"{type(model).__name__}.forward({', '.join(signature.parameters)})"
    given = f"one dict, of {abridge(arguments[0])}" if got_dict else abridge(map(_described, arguments))
    remedy = (
        "Take one dict in forward, or make each item a tuple of forward's arguments and then the target."
        if got_dict
        else "All but an item's last element go to forward, in order. For one dict instead, set dataset.keys."
    )
    try:
        signature.bind(*arguments)
    except TypeError:
        return f"{forward} cannot take the items, which give it {given}.\n{remedy}"
    if got_dict and ("batch" in signature.parameters or not _GOT_A_DICT.search(str(error))):
        return None
    if is_out_of_memory(error) or not (got_dict or _GOT_OTHER_TENSORS.search(str(error))):
        return None
    if not got_dict and not isinstance(error, TypeError | IndexError):
        remedy = "Fit the model's sizes to the items, or the items' shape and type to the model."
    return f"{forward} cannot take the items, which give it {given}: {_cause(error)}\n{remedy}"


def _loss_problem(loss: nn.Module, output: Output, batch: Batch, error: Exception) -> str | None:
    if isinstance(loss, TensorLoss) and not is_out_of_memory(error):
        found = {"scores": output.get(loss.output_key), "targets": batch.get(loss.target_key)}
        given = " and ".join(f"{name} {_described(value)}" for name, value in found.items() if value is not None)
        return f"{getattr(loss.loss, '__name__', type(loss.loss).__name__)} cannot take {given}: {_cause(error)}"
    if _GOT_A_DICT.search(str(error)) and "batch" not in inspect.signature(loss.forward).parameters:
        return (
            f"{type(loss).__name__} gets the output and the batch, two dicts: {_cause(error)}\nFor a loss of tensors, "
            "write {_target_: framework.losses.TensorLoss, loss: {_target_: ...}, reduction: mean}."
        )
    return None


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a {type(value).__name__}"


def _cause(error: Exception) -> str:
    """Describe the error with the last line of the user's own code, since no traceback is shown."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{str(error).strip().partition(chr(10))[0].rstrip('.')}{place}."
