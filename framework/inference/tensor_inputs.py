"""The inputs of a model whose dataset has no processors: tensors, as a sample of its training split had them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from pydantic import BaseModel, NonNegativeInt
from torch import Tensor

from framework.contracts import Batch
from framework.errors import ConfigError, DataError, abridge

_NO_INPUTS = ("targets", "id", "image_id")
_DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")


class TensorInput(BaseModel):
    shape: list[NonNegativeInt]  # This is the shape of one sample.
    dtype: Literal[_DTYPES]  # type: ignore[valid-type]


def describe_inputs(sample: Batch) -> dict[str, Any]:
    """Describe the model's inputs for `model/`, from a batch of one sample."""
    return {
        input_name(key): {"shape": list(value.shape[1:]), "dtype": dtype}
        for key, value in sample.items()
        if key not in _NO_INPUTS and isinstance(value, Tensor) and not value.is_nested and value.shape[:1] == (1,)
        if (dtype := str(value.dtype).removeprefix("torch.")) in _DTYPES
    }


def input_name(key: Any) -> str:
    """The elements of a tuple are numbered in a batch."""
    return f"input_{key}" if type(key) is int else str(key)


def batch_key(name: str) -> Any:
    return int(match[1]) if (match := re.fullmatch(r"input_([0-9]{1,3})", name)) else name


def tensor_batch(samples: Sequence[Mapping[str, Any]], inputs: Mapping[str, Mapping[str, Any]]) -> dict[Any, Tensor]:
    if not samples[0] or samples[0].keys() - inputs.keys():
        raise ConfigError(
            f"The model takes {abridge(inputs)}, each as an array, and not {abridge(samples[0]) or 'nothing'}."
        )
    columns = {name: [_tensor(name, sample[name], **inputs[name]) for sample in samples] for name in samples[0]}
    for name, tensors in columns.items():
        if len({tensor.shape for tensor in tensors}) > 1:
            raise DataError(f"{name} has several shapes among these samples. Predict them one at a time.")
    return {batch_key(name): torch.stack(tensors) for name, tensors in columns.items()}


def _tensor(name: str, value: Any, shape: list[int], dtype: str) -> Tensor:
    wanted = getattr(torch, dtype)
    try:
        given = torch.as_tensor(value, dtype=wanted if wanted.is_floating_point and isinstance(value, list) else None)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        given = None
    if given is None or given.dim() != len(shape) or not (wanted.is_floating_point or given.to(wanted).eq(given).all()):
        raise DataError(f"{name} must be an array of {dtype}, with a shape such as {shape}.")
    return given.to(wanted)
