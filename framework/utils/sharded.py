"""Tensors of which each rank holds a part, as under FSDP. Importing their class would take long, so it is not named."""

from typing import Any

from torch import Tensor


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "placements")


def local_part(tensor: Any) -> Tensor:
    own: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return own


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    """Take this rank's part of a whole tensor, if `like` is sharded."""
    if not is_sharded(like):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None).clone()


def whole(value: Any) -> Any:
    """Join a sharded tensor's parts, which every rank must then do. Any other value is returned as it is."""
    return value.detach().full_tensor() if is_sharded(value) else value
