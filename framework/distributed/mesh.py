"""How the ranks are laid out: replicas, each sharded over some ranks, each of which splits its layers over more."""

import itertools
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from framework.errors import SettingError, abridge

_NAMES = ("replica", "shard", "tensor")
_MESHES = itertools.count()


@dataclass(frozen=True)
class Meshes:
    whole: DeviceMesh
    data: DeviceMesh  # For FSDP.
    tensor: DeviceMesh | None
    data_group: Any  # All the ranks that hold this rank's part of each layer. None is the whole job.


def divisors(number: int) -> list[int]:
    return [factor for factor in range(1, number + 1) if number % factor == 0]


def check_layout(world_size: int, replicas: int, tensor_parallel: int) -> None:
    if world_size % tensor_parallel:
        message = f"is {tensor_parallel}, and does not divide {world_size} workers."
        raise SettingError("backend.tensor_parallel", f"{message} These would: {abridge(divisors(world_size))}.")
    if (groups := world_size // tensor_parallel) % replicas:
        what = f"{world_size} workers"
        if tensor_parallel > 1:
            what += f" in groups of {tensor_parallel}"
        message = f"is {replicas}, and does not divide {what}. These would: {abridge(divisors(groups))}."
        raise SettingError("backend.replicas", message)


def build_meshes(device_type: str, replicas: int, tensor_parallel: int, timeout: timedelta) -> Meshes:
    """Neighbouring ranks split a layer, since they talk most, and are likeliest to share a node."""
    assert dist.group.WORLD
    if replicas == tensor_parallel == 1:
        whole = DeviceMesh.from_group(dist.group.WORLD, device_type)
        return Meshes(whole, whole, None, None)

    def group_of(rows: torch.Tensor) -> Any:
        """Made here, since a mesh's own groups would have torch's timeout."""
        return dist.new_subgroups_by_enumeration(rows.tolist(), timeout)[0]

    ranks = torch.arange(dist.get_world_size()).view(replicas, -1, tensor_parallel)
    data_group = group_of(ranks.view(-1, tensor_parallel).T) if tensor_parallel > 1 else None
    names = tuple(name for name, size in zip(_NAMES, ranks.shape, strict=True) if size > 1 or name == "shard")
    ranks = ranks.view([size for name, size in zip(_NAMES, ranks.shape, strict=True) if name in names])
    groups = [group_of(ranks.movedim(axis, -1).reshape(-1, size)) for axis, size in enumerate(ranks.shape)]
    # DTensor's caches would give an earlier run's mesh for an equal one, and with it groups that no longer exist.
    number = next(_MESHES)
    names = tuple(f"{name}{number}" for name in names)
    whole = DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=names)
    if tensor_parallel == 1:
        return Meshes(whole, whole, None, None)
    return Meshes(whole, whole[names[:-1]], whole[names[-1]], data_group)
