"""Moving bytes between ranks with nothing but a sum: each rank fills its own place, and leaves zeros elsewhere."""

import pickle
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from framework.distributed.across_ranks import AllReduce


class RankAndDevice(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def device(self) -> torch.device: ...


def broadcast(data: Tensor, is_source: bool, all_reduce: AllReduce) -> None:
    words = _room_for(len(data), data.device)
    if is_source:
        words.view(torch.uint8)[: len(data)] = data
    all_reduce(words)
    data.copy_(words.view(torch.uint8)[: len(data)])


def collect(value: Any, sources: Sequence[int], wanted: bool, world: RankAndDevice, all_reduce: AllReduce) -> list[Any]:
    """The values of the ranks in `sources`, if they are `wanted` here."""
    own = pickle.dumps(value) if world.rank in sources else b""
    own_sizes = [len(own) if rank == world.rank else 0 for rank in sources]
    sizes = torch.tensor(own_sizes, dtype=torch.int32, device=world.device)
    all_reduce(sizes)
    lengths = sizes.tolist()
    words = _room_for(sum(lengths), world.device)
    places = words.view(torch.uint8)[: sum(lengths)].split(lengths)
    if own:
        places[sources.index(world.rank)].copy_(torch.frombuffer(bytearray(own), dtype=torch.uint8))
    all_reduce(words)
    return [pickle.loads(place.cpu().numpy().tobytes()) for place in places if wanted]


def _room_for(count: int, device: torch.device) -> Tensor:
    return torch.zeros(count // 4 + 1, dtype=torch.int32, device=device)
