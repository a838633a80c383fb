"""`metrics.jsonl`: one line for each (update, split)."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.utils.files import append, to_json, write_text


def read_history(path: Path) -> list[dict[str, Any]]:
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # A kill can cut the last line short.
            rows.append(json.loads(line))
    return rows


class History:
    def __init__(self, path: Path, resumed_at: int) -> None:
        """Drop what was logged after the checkpoint: those updates are about to be made again."""
        self._path = path
        kept = [row for row in read_history(path) if resumed_at and row["update"] <= resumed_at]
        self._seen = {(row["update"], row["split"]) for row in kept}
        write_text(path, "".join(to_json(row) + "\n" for row in kept))

    def add(self, update: int, split: str, values: Mapping[str, Any]) -> bool:
        """Append a line, unless this update and split have one. Return whether it was new."""
        if (update, split) in self._seen:
            return False
        append(self._path, (to_json({"update": update, "split": split, **values}) + "\n").encode())
        self._seen.add((update, split))
        return True
