"""From a path that the user gives to the format and the splits that lie there."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from framework.data.builder import SPLIT_NAMES
from framework.data.formats.coco_instances import instances_file
from framework.data.processors.media import images_in
from framework.errors import DataError
from framework.tasks.detection.data.annotated import Listing
from framework.tasks.detection.data.coco import coco_listing
from framework.tasks.detection.data.voc import voc_listing
from framework.tasks.detection.data.yolo import read_settings, read_text, settings_file, yolo_listing
from framework.utils.files import data_files_in

Splits = dict[str, Callable[[], Listing]]  # Listing a split walks its folders, so it waits until it is needed.
_FORMS = "Name a COCO file, a YOLO data.yaml, a list in Pascal VOC's ImageSets, or a folder that holds one of these."


@dataclass
class Finder:
    images: Path | None  # The user's own folder of images.
    class_names: Sequence[str] | None

    def splits_at(self, path: Path, split: str) -> Splits:
        """A path that holds no splits of its own is `split` as a whole."""
        if path.suffix in (".yaml", ".yml") and path.is_file():
            return self._of_settings(path)
        return (self._of_folder(path) if path.is_dir() else {}) or {split: partial(self._listing, path)}

    def _of_folder(self, folder: Path) -> Splits:
        if (settings := settings_file(folder)) and "train" in read_settings(settings):
            return self._of_settings(settings)
        lists = {own.stem.lower(): own for own in folder.glob("ImageSets/Main/*.txt")}
        of_voc = {SPLIT_NAMES[name]: own for name, own in sorted(lists.items()) if name in SPLIT_NAMES}
        if "trainval" in lists and not of_voc.keys() & {"train", "val"}:
            of_voc["train"] = lists["trainval"]
        if "train" in of_voc:
            return {split: partial(self._listing, own) for split, own in of_voc.items()}
        files = [*folder.glob("*.json"), *folder.glob("annotations/*.json")]
        for candidates in (
            [own for own in files if own.name.startswith("instances_")],
            files,
            [own for own in folder.glob("*/") if own.name.lower() in SPLIT_NAMES],
            [own for own in folder.glob("images/*/") if own.name.lower().rstrip("0123456789") in SPLIT_NAMES],
            list(folder.glob("obj_*_data/")),  # CVAT writes these.
        ):
            named: dict[str, Path] = {}
            for own in sorted(candidates):
                words = re.findall("[a-z]+", own.name.lower())
                split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
                if split and named.setdefault(split, own) != own:
                    raise DataError(f"{named[split]} and {own} may both be the {split} split. Name one of them.")
            if "train" in named:
                return {split: partial(self._listing, own) for split, own in named.items()}
        return {}

    def _of_settings(self, path: Path) -> Splits:
        settings, found = read_settings(path), {}
        for key, given in settings.items():
            if key not in SPLIT_NAMES or given in ("", "null", "~", "None"):
                continue
            entries = given if isinstance(given, list) else [given]
            places = [_place_of(str(entry), path, str(settings.get("path", ""))) for entry in entries]
            # Roboflow names all three splits, even where it has exported fewer.
            if "roboflow" not in settings or all(own.exists() for own in places):
                found[SPLIT_NAMES[key]] = partial(self._yolo, places, path)
        return dict(found)

    def _listing(self, path: Path) -> Listing:
        if file := instances_file(path) or instances_file(path / "annotations"):
            return coco_listing(file, self.images)
        if path.suffix == ".txt" and path.absolute().parent.parent.name == "ImageSets":
            stems = [line.strip() for line in read_text(path).splitlines() if line.strip()]
            return voc_listing(path, path.absolute().parents[2] / "Annotations", stems, self.images)
        if not path.is_dir() and path.suffix != ".txt":
            raise DataError(f"{path} {'is in no known format' if path.exists() else 'does not exist'}. {_FORMS}")
        for folder in (path / "Annotations", path / "annotations", path / "labels", path):
            if files := sorted(data_files_in(folder, {".xml"})):
                return voc_listing(path, folder, [own[: -len(".xml")] for own in files], self.images)
        return self._yolo([path / "images" if (path / "images").is_dir() else path], None)

    def _yolo(self, places: list[Path], settings: Path | None) -> Listing:
        """Each place is a folder of images, or a file that lists some."""
        images: list[str] = []
        for place in places:
            if place.is_dir():
                images += [os.path.abspath(place / own) for own in sorted(images_in(place))]
            elif place.is_file():
                lines = filter(None, map(str.strip, read_text(place).splitlines()))
                images += [os.path.abspath(_place_of(line, place, "")) for line in lines]
            else:
                raise DataError(f"{place} does not exist. Correct it in {settings or 'dataset'}.")
        if not images:
            raise DataError(f"{places[0]} holds no images and no annotations. {_FORMS}")
        folder = Path(os.path.commonpath([os.path.dirname(own) for own in images]))
        names = [os.path.relpath(own, folder) for own in images]
        return yolo_listing(places[0], folder, names, settings, self.class_names)


def _place_of(entry: str, file: Path, root: str) -> Path:
    """A file's `path` is often that of another machine, and Roboflow's entries begin with a `../` too many."""
    entry, folder = entry.replace("\\", "/"), file.absolute().parent
    places = [folder / root / entry.removeprefix("../"), folder / root / entry, folder / entry, folder.parent / entry]
    places.append(folder / entry.removeprefix("data/"))  # CVAT's lists begin with a folder that its export lacks.
    return next((own for own in places if own.exists()), folder / root / entry)
