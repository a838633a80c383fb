"""What a dataset's `info()` says of the targets of one part of a mixture."""

from collections.abc import Mapping
from typing import Any


def info_of(info: Mapping[str, Any], task: str | None) -> Mapping[str, Any]:
    """A dataset's info or, in a mixture, one task's."""
    own: Mapping[str, Any] = info.get("tasks", {}).get(task, info)
    return own
