"""Keeping the decoded images of small splits in memory, once a node."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from framework.config.schema import Training
from framework.data.loading.batches import SampleReader
from framework.data.loading.tasks import Tasks
from framework.data.processors.image_reader import ImageReader
from framework.distributed.backends.base import World
from framework.utils import shared_arrays
from framework.utils.memory import available_memory
from framework.utils.shared_arrays import SharedArrays

_SHARE, _MOST_BYTES = 1 / 16, 2**31  # The share is of the memory that is free.
_PROBES = 4


def keep_decoded_images(readers: Mapping[str, SampleReader], settings: Training, world: World, undo: ExitStack) -> None:
    """Every rank calls this. It changes no result."""
    splits = [readers[split].dataset for split in ("train", "val") if split in readers]
    parts = [part for own in splits for part in (map(own.part, own.starts) if isinstance(own, Tasks) else [own])]
    parts = [
        part for part in parts if isinstance(own := getattr(part, "image_reader", None), ImageReader) and own.can_keep
    ]
    if not parts or settings.max_epochs == 1:
        return
    room = min(_SHARE * available_memory(), _MOST_BYTES)
    for part in parts:
        kept = None
        if world.placement.leads_node and shared_arrays.IS_AVAILABLE:
            with world.coordinator.no_timeout():
                size = _slot_bytes(part)
            if size * part.distinct_images <= room:
                with suppress(OSError):  # A limit of the job's, on the size of files or of the address space.
                    kept, room = SharedArrays.create(part.distinct_images, size), room - size * part.distinct_images
        own = [world.placement.node, kept and kept.address]
        if (address := world.coordinator.deal("decoded images", own, _address_on_each_node)) and not kept:
            kept = SharedArrays.open(*address)
        if kept:
            part.image_reader.kept = kept
            undo.callback(kept.close)
            undo.callback(setattr, part.image_reader, "kept", None)


def _address_on_each_node(ranks: list[Any]) -> list[Any]:
    made = {node: address for node, address in ranks if address}
    return [made.get(node) for node, _ in ranks]


def _slot_bytes(part: Any) -> int:
    """Images that are augmented differ in size, and the few largest are then decoded each time."""
    reader = part.image_reader
    indices = [0] if reader.is_fixed else range(0, len(part), -(-len(part) // _PROBES))
    largest = max(reader.decode(*part.image_source(index)).nbytes for index in indices)
    return int(largest if reader.is_fixed else 1.25 * largest)
