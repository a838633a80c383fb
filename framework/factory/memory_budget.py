"""How many bytes one pass may take, once a run's other needs are set aside."""

import os
import socket
from typing import NamedTuple

import psutil
import torch

from framework.config.instantiate import Component
from framework.config.schema import Training
from framework.distributed.backends.base import Backend, World
from framework.factory.components import Components
from framework.step.train_module import TrainModule
from framework.utils import cgroups, memory
from framework.utils.imports import import_training_libraries
from framework.utils.sharded import local_part

# Allocators waste some memory, and a kernel may take more than its result. A GPU's allocator wastes less.
_USED_SHARE = {"cpu": 0.75, "mps": 0.75, "cuda": 0.85}
_COPIES_FOR_ORDERED_SUMS = 4


class Budget(NamedTuple):
    planned: float  # With headroom. A new size stays within it.
    most: float  # A pass that needs more cannot run.
    depends_on_layout: bool  # Another number of workers would have another budget.


def can_measure(world: World) -> bool:
    return world.device.type in _USED_SHARE


def memory_budget(
    components: Components, train_module: TrainModule, backend: Backend, settings: Training, trains: bool
) -> Budget:
    """All ranks call this, and get the smallest of their budgets."""
    world = backend.world
    if trains:
        import_training_libraries()  # They take some hundred megabytes, which must not count as free.
    room, fair_room, is_shared = _room(world)
    certain, likely = _state_bytes(components, train_module, backend, settings) if trains else (0.0, 0.0)
    own = [_USED_SHARE[world.device.type] * fair_room - certain - likely, room - certain, is_shared]
    planned, most, shared = zip(*world.coordinator.gather("memory budgets", own), strict=True)
    return Budget(min(planned), min(most), any(shared) or (world.size > 1 and backend.shards_optimizer))


def _room(world: World) -> tuple[float, float, bool]:
    """This rank's bytes; those if it leaves other runs their share; and whether other ranks decide them."""
    device = world.device
    is_gpu = device.type == "cuda"
    place = str(torch.cuda.get_device_properties(device).uuid) if is_gpu else socket.gethostname()
    ranks = world.coordinator.deal("memory", place, lambda places: [places.count(own) for own in places])
    if is_gpu:
        free, total = torch.cuda.mem_get_info(device)
        used = torch.cuda.memory_allocated(device)
        free += torch.cuda.memory_reserved(device) - used
        allowed = torch.cuda.get_per_process_memory_fraction(device) * total - used
    else:
        free, total, allowed = memory.available_memory(), memory.total_memory(), memory.room_in_process()
        resident = psutil.Process().memory_info()
        used = resident.rss - getattr(resident, "shared", 0)
    room = min(free / ranks, allowed)
    # A share of the total does not depend on which of a sweep's trials have started already.
    runs = int(os.environ.get(cgroups.RUNS_SIDE_BY_SIDE, "1"))
    fair_room = min(room, max(total / ranks / runs - used, room / runs))
    return room, fair_room, ranks > 1 and free / ranks < allowed


def _state_bytes(
    components: Components, train_module: TrainModule, backend: Backend, settings: Training
) -> tuple[float, float]:
    """What training will certainly allocate beside a pass, and what it is likely to allocate beyond that."""
    trained = sum(local_part(own).nbytes for own in train_module.parameters() if own.requires_grad)
    optimizers = [part for part in (components.get("optimizer"), *components.group("optimizers").values()) if part]
    copies = [_state_copies(part) for part in optimizers] or [None]  # The model may build its own.
    known = [own or 0 for own in copies]
    certain, most = min(known, default=0), max((2 if own is None else own for own in copies), default=0)
    likely = 2 + most - certain  # The gradients of earlier micro-batches, and what a step needs for a moment.
    if settings.orders_sums:
        likely += _COPIES_FOR_ORDERED_SUMS
    elif backend.world.size > 1 and not backend.shards_optimizer:
        likely += 1  # The buffer in which gradients are summed.
    likely += 2 * sum(hasattr(part.target, "evaluation_weights") for part in components.group("callbacks").values())
    # FSDP's parameters are shards already.
    ranks = backend.world.size if backend.shards_optimizer and not backend.shards_state else 1
    return certain * trained / ranks, likely * trained


def _state_copies(optimizer: Component) -> int | None:
    """How many tensors it keeps for each parameter, if that is known."""
    if optimizer.target is torch.optim.SGD:
        return 1 if optimizer.argument("momentum") else 0
    if optimizer.target in (torch.optim.Adam, torch.optim.AdamW):
        return 3 if optimizer.argument("amsgrad") else 2
    return None
