"""Which images, sounds or videos of a folder belong to which split and class."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from framework.data.builder import SPLIT_NAMES
from framework.data.processors.media import SOUNDS, Media
from framework.errors import DataError, SettingError, abridge
from framework.utils.files import walk

Parts = tuple[str, ...]

_ROOT = "dataset.root"
_OPENED = 1000  # This many files with other endings are opened, to see whether they are samples all the same.
_MASKS = re.compile(r"mask|(?<!un)label|annotation|segmentation|ground.?truth", re.IGNORECASE)
_UNLABELLED = ("unknown", "unlabeled", "unlabelled", "images")  # torchvision's reader insists on a folder.


class File(NamedTuple):
    name: str  # As if the archive had been unpacked with no extra folder. Under split_by=id, its hash decides.
    path: str  # Below the root.
    label: str | None


@dataclass
class Selection:
    """This decides which files of a folder are samples. Under `check`, what may be a mistake is refused."""

    media: Media
    exclude: Sequence[str] = ()  # Patterns for the names of files and folders.
    check: bool = True
    notes: list[str] = field(default_factory=list)

    def files_in(self, folder: Path, key: str, other_splits: Collection[Path] = ()) -> list[Parts]:
        """The folders of `other_splits` that lie inside it are left out."""
        if not folder.is_dir():
            remedy = "Unpack it." if folder.is_file() else "Name one with a subfolder for each class."
            raise DataError(f"{key}: {folder.resolve()} is not a folder. {remedy}")
        paths, others = list[Parts](), list[Parts]()
        for path in sorted(self._paths(folder, other_splits)):
            (paths if _suffix(path) in self.media.suffixes else others).append(path)
        if not paths:
            has = f"only {self._kinds(others)}" if others else f"of {abridge(sorted(self.media.suffixes))}."
            raise DataError(f"{key}: {folder.resolve()} holds no {self.media.name}, {has}")
        if self.check:
            # A camera writes a raw file beside each JPEG, and converting leaves the originals too.
            stems = set(map(_stem, paths))
            self._refuse_lost(folder, key, [path for path in others if _stem(path) not in stems])
        if others:
            kinds = self._kinds(others)
            self.notes.append(f"{folder}: left out files that are not {self.media.name} of a known kind: {kinds}")
        return paths

    def _refuse_lost(self, folder: Path, key: str, others: list[Parts]) -> None:
        if lost := [path for path in others if _suffix(path) in (*self.media.to_convert, ".icloud")]:
            raise SettingError(
                key,
                f"{folder.joinpath(*lost[0])} is among {self.media.name} that cannot be read: {self._kinds(lost)}\n"
                f"To train without them, set 'dataset.exclude=[*{_suffix(lost[0])}]'.",
            )
        for file in (folder.joinpath(*path) for path in others[:: len(others) // _OPENED + 1]):
            if file.is_symlink() and not file.exists():
                raise DataError(
                    f"{key}: {file} is a link to {file.readlink()}, which is missing. Restore that, or name the link "
                    "in dataset.exclude."
                )
            if self.media.is_start(_start_of(file)):
                raise SettingError(
                    key,
                    f"{file} is one of the {self.media.name}, but lacks the ending of one. Rename such files, or name "
                    "them in dataset.exclude.",
                )

    def _paths(self, root: Path, other_splits: Collection[Path]) -> Iterator[Parts]:
        patterns, top = [pattern.lower().strip("/") for pattern in self.exclude], root.resolve()
        inner = [own.relative_to(top).parts for own in map(Path.resolve, other_splits) if top in own.parents]
        try:
            for folder, names in walk(root):
                parts = folder.relative_to(root).parts
                if any(parts[: len(own)] == own for own in inner):
                    continue
                for path in ((*parts, name) for name in names):
                    if not any(fnmatchcase(part.lower(), pattern) for pattern in patterns for part in path):
                        yield path
        except OSError as error:
            raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from None

    def _kinds(self, paths: list[Parts]) -> str:
        counts = Counter(_suffix(path) or path[-1] for path in paths)
        sentences = [abridge(f"{count} {suffix}" for suffix, count in counts.most_common()) + "."]
        if counts.keys() & self.media.to_convert:
            sentences.append(self.media.remedy)
        if ".icloud" in counts:
            sentences.append("Those in iCloud must be downloaded first.")
        return " ".join(sentences)


def find_splits(
    root: Path, named: Mapping[str, str], classes: Collection[str], selection: Selection, key: str = _ROOT
) -> tuple[dict[str, list[File]], bool]:
    """Return each split's files, and whether splits have folders.

    `named` has the folders that the config gives, and `key` is the setting that names `root`.
    """
    if named:
        folders = {split: Path(name).expanduser().parts for split, name in named.items()}
        places = {split: root.joinpath(*folder) for split, folder in folders.items()}
        found = {split: selection.files_in(own, f"dataset.{split}", places.values()) for split, own in places.items()}
        has_folders = folders != {"train": ()}
    else:
        wrapper, paths = _unwrapped(selection.files_in(root, key), classes, SPLIT_NAMES)
        if has_folders := bool(tops := _split_folders(root.joinpath(*wrapper), paths, key)):
            folders = {split: (*wrapper, top) for top, split in tops.items()}
            found = {split: [path[1:] for path in paths if path[0] == top] for top, split in tops.items()}
        else:
            _refuse_unknown_splits(root.joinpath(*wrapper), paths, classes, key)
            folders, found = {"train": wrapper}, {"train": paths}
    splits = {}
    for split, paths in found.items():
        inner, paths = _unwrapped(paths, classes)
        _check_subfolders(root.joinpath(*folders[split], *inner), paths, classes, selection.check)
        shown = folders[split][-1:] if has_folders else ()
        splits[split] = _labelled(root, split, (*folders[split], *inner), shown, paths, classes)
    return splits, has_folders


def _suffix(path: Parts) -> str:
    return os.path.splitext(path[-1])[1].lower()


def _stem(path: Parts) -> str:
    return os.path.splitext(os.path.join(*path))[0]


def _start_of(file: Path) -> bytes:
    if not file.is_file() or not os.access(file, os.R_OK):
        return b""
    with file.open("rb") as opened:
        return opened.read(12)


def _unwrapped(paths: list[Parts], classes: Collection[str], kept: Collection[str] = ()) -> tuple[Parts, list[Parts]]:
    """Unpacking an archive often leaves a folder that holds only another."""
    wrapper: Parts = ()
    while len({path[0] for path in paths}) == 1 and min(map(len, paths)) > 2:
        if (top := paths[0][0]) in classes or top.lower() in kept:
            break
        wrapper, paths = (*wrapper, top), [path[1:] for path in paths]
    return wrapper, paths


def _split_of(name: str) -> str | None:
    """Recognise a split by one word of a folder's name, as in seg_train, 'Test Set' or test1."""
    found = {SPLIT_NAMES[word] for word in re.findall(r"[a-z]+", name.lower()) if word in SPLIT_NAMES}
    return found.pop() if len(found) == 1 else None


def _split_folders(root: Path, paths: list[Parts], key: str) -> dict[str, str]:
    """Folder -> split. A class may be called `train` or `bullet_train` too, and then holds its images itself."""
    tops = {path[0] for path in paths if len(path) > 1}
    deep = {path[0] for path in paths if len(path) > 2}
    splits = {top: split for top in sorted(tops) if (split := _split_of(top))}
    exact = [top for top in splits if top.lower() in SPLIT_NAMES]
    has_classes = any(top in deep for top, split in splits.items() if split == "train")
    if not splits or (not has_classes and len(exact) < min(2, len(tops))):
        return {}
    odd = sorted(tops - splits.keys()) + [path[0] for path in paths if len(path) == 1]
    if not odd and len(set(splits.values())) == len(splits):
        return splits
    if len(set(splits.values())) == 1 and len(tops) > 2:  # Vehicles, each in several subfolders.
        return {}
    cause = f"holds split folders, and also {abridge(odd)}" if odd else f"has several for a split: {abridge(splits)}"
    raise DataError(f"{key}: {root} {cause}. Name those to read in dataset.train, dataset.val and dataset.test.")


def _subfolders(paths: list[Parts]) -> dict[str, set[str]]:
    """Return the subfolders of each folder. An empty name stands for its own images."""
    below: dict[str, set[str]] = {}
    for path in paths:
        below.setdefault(path[0], set()).add(path[1] if len(path) > 2 else "")
    return below


def _check_subfolders(root: Path, paths: list[Parts], classes: Collection[str], check: bool) -> None:
    below = _subfolders(paths)
    for top, names in below.items():
        if len(names) > 1 and names == below.keys() - {top} and top not in classes:
            raise DataError(
                f"{root / top} holds the other classes once more, as some archives do. Remove it, or name it in "
                "dataset.root."
            )
    shared = set.intersection(*below.values()) if len(below) > 1 else set()
    if check and (masks := sorted(filter(_MASKS.search, shared))):
        raise SettingError(
            "dataset.exclude",
            f"each class in {root} has a folder '{masks[0]}', which may hold labels and not samples.\nTo leave it out, "
            f"set 'dataset.exclude=[{masks[0]}]'. If it holds samples, set dataset.check_files=false.",
        )


def _refuse_unknown_splits(root: Path, paths: list[Parts], classes: Collection[str], key: str) -> None:
    """Folders that all hold the same subfolders may be splits of those classes, or classes in several parts."""
    below = _subfolders(paths)
    shared = set.intersection(*below.values())
    if len(shared) > 1 and below.keys().isdisjoint(classes) and not any("" in names for names in below.values()):
        raise DataError(
            f"{key}: each of {abridge(below, 4)} in {root} holds {abridge(sorted(shared), 4)}, so either could "
            f"be the classes.\nFor the inner ones, name the splits' folders, as in dataset.train={min(below)}. For the "
            "outer ones, set dataset.train=. instead." + ("" if key == _ROOT else f" Set {_ROOT}={root} with either.")
        )


def _labelled(
    root: Path, split: str, folder: Parts, shown: Parts, paths: list[Parts], classes: Collection[str]
) -> list[File]:
    tops = {path[0] if len(path) > 1 else None for path in paths}
    lone = next(iter(tops)) if len(tops) == 1 and split == "test" else None
    has_labels = not lone or lone in classes or not (lone.lower() in _UNLABELLED or _split_of(lone) == "test")
    if split == "val" and tops == {"images"} and "images" not in classes:
        raise DataError(
            f"{root.joinpath(*folder)} has no class folders. For labels in a table, use dataset=annotations."
        )
    if None in tops and (split != "test" or len(tops) > 1):
        stray = root.joinpath(*folder, *next(path for path in paths if len(path) == 1))
        remedy = "Move it into one, or out." if len(tops) > 1 else "For labels in a table, use dataset=annotations."
        if stray.suffix.lower() in SOUNDS.suffixes:
            remedy += " For labels in the files' names, set dataset.pattern."
        raise DataError(f"{stray} is in no class folder. {remedy}")

    def label(path: Parts) -> str | None:
        # macOS spells accents in file names with other code points than Linux does.
        return unicodedata.normalize("NFC", path[0]) if has_labels and len(path) > 1 else None

    return [File("/".join((*shown, *path)), os.path.join(*folder, *path), label(path)) for path in paths]
