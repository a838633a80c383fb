"""Tensors of which each rank holds a part, as under FSDP. Importing their class would take long, so it is not named."""

from typing import Any

from torch import Tensor


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "placements")


def local_part(tensor: Any) -> Tensor:
    own: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return own


def whole(value: Any) -> Any:
    """Join a sharded tensor's parts, which every rank must then do. Any other value is returned as it is."""
    return value.detach().full_tensor() if is_sharded(value) else value
