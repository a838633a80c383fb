"""What a tracker is told of a run folder, and what each tracker's client must do."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from PIL import Image

from framework.run_folder.public_settings import public_text
from framework.utils.files import SWEEP_FILE, RunFolder, read_json, write_json


class Media(NamedTuple):
    update: int
    split: str
    pictures: Mapping[str, Image.Image]
    texts: Sequence[Mapping[str, Any]]

    @property
    def kind(self) -> str:
        return f"{'pictures' if self.pictures else 'texts'}-{self.split}"


class Outbox:
    """Pictures and texts wait here on disk until a tracker has them, also across restarts."""

    def __init__(self, folder: RunFolder, tracker: str) -> None:
        self._root = folder.trackers / tracker / "outbox"

    def add(
        self, update: int, split: str, pictures: Mapping[str, Image.Image], texts: Sequence[Mapping[str, Any]]
    ) -> None:
        if pictures or texts:
            media = Media(update, split, pictures, texts)
            content = media._asdict() | {"pictures": {name: _encoded(own) for name, own in pictures.items()}}
            write_json(self._root / f"{update:012}-{media.kind}.json", content)

    def drain(self) -> Iterator[Media]:
        """Yield what waits here. Each item is removed when the next is asked for."""
        for path in sorted(self._root.glob("[0-9]*.json")):
            content = read_json(path)
            pictures = {
                name: Image.open(io.BytesIO(base64.b64decode(own))) for name, own in content["pictures"].items()
            }
            yield Media(content["update"], content["split"], pictures, content["texts"])
            path.unlink()


def _encoded(picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


class LoggedRow(NamedTuple):
    update: int
    split: str
    values: dict[str, float]  # By `name/split`, as in TensorBoard.


class Ending(NamedTuple):
    state: str  # finished, pruned, interrupted, failed or lost.
    error: str | None
    results: dict[str, float]


class Client(Protocol):
    """Each call may raise, and is then made again. What the tracker has already is left out."""

    def add_rows(self, rows: Sequence[LoggedRow]) -> None: ...
    def add_media(self, media: Media) -> None: ...
    def end(self, ending: Ending) -> None: ...


@dataclass(frozen=True)
class TrackedRun:
    folder: RunFolder
    tracker: str

    @property
    def home(self) -> Path:
        return self.folder.trackers / self.tracker

    @property
    def record(self) -> Path:
        """Name the file that holds the id under which the tracker knows this run."""
        return self.home / "run.json"

    @property
    def complete(self) -> Path:
        """Name the file that exists once the tracker has all of a finished run."""
        return self.home / "complete"

    @property
    def sweep(self) -> Path | None:
        trials = self.folder.root.parent
        return trials.parent if trials.name == "trials" and (trials.parent / SWEEP_FILE).exists() else None

    @property
    def name(self) -> str:
        return f"{self.sweep.name}-{self.folder.root.name}" if self.sweep else self.folder.root.name

    def ending(self) -> Ending:
        status = read_json(self.folder.status)
        state = "lost" if status.get("state", "running") == "running" else status["state"]
        splits = read_json(self.folder.result) if state == "finished" else {}
        results = {f"result/{key}": value for split in splits for key, value in numbers(split, splits[split]).items()}
        return Ending(state, status.get("error") and public_text(self.folder, status["error"]), results)


def numbers(split: str, values: Mapping[str, Any]) -> dict[str, float]:
    return {
        f"{name}/{split}": float("nan") if value is None else value
        for name, value in values.items()
        if isinstance(value, int | float | None) and name not in ("update", "num_samples")
    }
