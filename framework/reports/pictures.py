"""The pictures that a run has logged, for its page."""

import base64
import io
from contextlib import suppress

from PIL import Image

from framework.run_folder.pictures import StoredPicture, stored_pictures
from framework.utils.files import RunFolder

_MOST_NAMES, _MOST_OF_A_NAME, _PIXELS = 24, 6, 512


def picture_rows(folder: RunFolder) -> dict[str, list[tuple[int, str]]]:
    """For each name and split, the update and the data URL of a few pictures, from the first to the last."""
    groups: dict[str, list[StoredPicture]] = {}
    for picture in stored_pictures(folder):
        if picture.path.resolve().is_relative_to(folder.root.resolve()):  # A stranger's run may link to any file.
            groups.setdefault(f"{picture.name} ({picture.split})", []).append(picture)
    rows: dict[str, list[tuple[int, str]]] = {}
    for title, own in list(groups.items())[:_MOST_NAMES]:
        for place in sorted({step * (len(own) - 1) // (_MOST_OF_A_NAME - 1) for step in range(_MOST_OF_A_NAME)}):
            with suppress(OSError, Image.DecompressionBombError), Image.open(own[place].path, formats=["PNG"]) as image:
                image.thumbnail((_PIXELS, _PIXELS))
                image.save(file := io.BytesIO(), "PNG")
                url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
                rows.setdefault(title, []).append((own[place].update, url))
    return rows
