"""What a processor is, and how the items that processors made are joined."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from torch.utils.data import default_collate

Item = Mapping[str, Any]


class Processor(Protocol):
    """It may also have `collate(items)`, which joins its own entries, and `export_arguments()`."""

    def __call__(self, value: Any, /) -> Item: ...


def collate(items: Sequence[Item], processors: Iterable[Processor]) -> dict[str, Any]:
    """Ids stay a list, since a tensor could not keep them as they were written."""
    batch: dict[str, Any] = {"id": [item["id"] for item in items]} if "id" in items[0] else {}
    for processor in processors:
        batch |= processor.collate(items) if hasattr(processor, "collate") else {}
    return batch | {key: default_collate([item[key] for item in items]) for key in items[0] if key not in batch}
