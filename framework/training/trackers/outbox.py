"""Pictures and texts that wait on disk until a tracker has them, also across restarts."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from PIL import Image

from framework.utils.files import RunFolder, read_json, write_json


class Media(NamedTuple):
    update: int
    split: str
    pictures: Mapping[str, Image.Image]
    texts: Sequence[Mapping[str, Any]]

    @property
    def kind(self) -> str:
        return f"{'pictures' if self.pictures else 'texts'}-{self.split}"


class Outbox:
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
        """Each is removed when the next is asked for."""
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
