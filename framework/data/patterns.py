"""The files that a path, a folder or a pattern names, for the datasets whose splits have several."""

import glob
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

from framework.errors import SettingError
from framework.utils.files import is_visible, visible_files


def matching_files(place: str | Path, order: Callable[[list[Path]], list[Path]] = list) -> list[Path]:
    """Hidden files and those of systems are left out, unless `place` spells their names. `order` sorts a folder's."""
    named = Path(place).parts
    matches = map(Path, [place] if os.path.exists(place) else sorted(glob.glob(str(place), recursive=True)))
    visible = [path for path in matches if all(part in named or is_visible(part) for part in path.parts)]
    return [file for path in visible for file in (order(visible_files(path)) if path.is_dir() else [path])]


def taken_in(train: Sequence[Hashable], held_out: Mapping[str, Sequence[Hashable]]) -> set[Hashable]:
    """The files of `train` that a held-out split names, and that are therefore not to be trained on.

    A split that names just the files of `train` is there to show what was learnt, and takes none away.
    """
    own, taken = set(train), set[Hashable]()
    for split, files in held_out.items():
        if set(files) != own:
            taken |= own.intersection(files)
        if taken == own:
            raise SettingError(
                f"dataset.{split}", "also names the files of dataset.train, and leaves none to train on. Narrow it."
            )
    return taken
