"""Finding the images in a folder, and the mask of each."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from framework.data.builder import SPLIT_NAMES
from framework.data.checks.problems import Kind, Problems
from framework.data.processors.image_io import SUFFIXES
from framework.data.processors.media import images_in

_PATTERNS = "If the files are laid out in another way, name them in dataset.images and dataset.masks."
NO_PARTNER = Kind("Images and masks without a partner", f"Add the partners, or remove these. {_PATTERNS}")
SEVERAL_PARTNERS = Kind("Images with several masks, or masks with several images", f"Keep one of each. {_PATTERNS}")

_MASK_WORDS = {"mask", "label", "annotation", "ann", "annot", "gt", "groundtruth", "truth", "seg", "segmentation"}
_MASK_WORDS |= {"trimap", "target"}
_IMAGE_WORDS = {"image", "img", "jpegimage", "photo", "picture", "input", "rgb", "sat", "original", "frame"}
_VOC = ("JPEGImages", "SegmentationClass")


class Pair(NamedTuple):
    image: str  # It starts from the folder, as does the mask's path.
    mask: str | None
    split: str | None


class _File(NamedTuple):
    path: str
    folders: tuple[str, ...]
    stem: str

    @property
    def split(self) -> str | None:
        found = {SPLIT_NAMES[word] for name in self.folders for word in _words(name) if word in SPLIT_NAMES}
        return found.pop() if len(found) == 1 else None


def files_in(root: Path) -> list[str]:
    """List the images, and the text files that may name splits."""
    return images_in(root, {".txt"})


def find_pairs(root: Path, patterns: Sequence[str] | None, problems: Problems) -> list[Pair]:
    """`patterns` are those of the images and the masks. A split in which no image has a mask is unlabelled."""
    listed = files_in(root)
    paths = [path for path in listed if not path.lower().endswith(".txt")]
    if not patterns and (voc := [path for path in paths if f"/{_VOC[1]}/" in f"/{path}"]):
        patterns = [voc[0].partition(_VOC[1])[0] + name for name in _VOC]
    images, masks = (_matching(paths, own) for own in patterns) if patterns else _by_their_names(paths)
    if splits := _splits_of_voc(root, listed):  # Most of its images are for other tasks, and have no mask.
        wanted = splits.keys() | {file.stem for file in masks}
        images = [file for file in images if file.stem in wanted]
        for stem in sorted(splits.keys() - {file.stem for file in (*images, *masks)}):
            problems.add(NO_PARTNER, str(root / "ImageSets"), f"it lists {stem:.80}, which has no image")

    def split_of(file: _File) -> str | None:
        return splits.get(file.stem) or file.split

    labelled, pairs = set(map(split_of, masks)), []
    for own_images, own_masks in _grouped(images, masks):
        first = (own_images or own_masks)[0]
        if len(own_images) > 1 and not own_masks and split_of(first) not in labelled:
            pairs += [Pair(file.path, None, split_of(file)) for file in own_images]
        elif len(own_images) > 1 or len(own_masks) > 1:
            others = ", ".join(file.path for file in (*own_images, *own_masks)[1:4])
            problems.add(SEVERAL_PARTNERS, str(root / first.path), f"it goes with {others}")
        elif not own_images or (not own_masks and {None, split_of(first) or "train"} & labelled):
            problems.add(NO_PARTNER, str(root / first.path), f"it has no {'mask' if own_images else 'image'}")
        else:
            pairs.append(Pair(first.path, own_masks[0].path if own_masks else None, split_of(first)))
    return sorted(pairs, key=lambda pair: pair.image)


def _matching(paths: list[str], pattern: str) -> list[_File]:
    """What `*` stands for, which may span folders, is the name by which a file finds its partner."""
    start, star, end = pattern.removeprefix("./").partition("*")
    start = start if star else start.rstrip("/") + "/"
    found = []
    for path in paths:
        if path.lower().startswith(start.lower()) and path.lower().endswith(end.lower()):
            name = PurePosixPath(path[len(start) : len(path) - len(end)])
            found.append(_File(path, name.parts[:-1], name.name if end else name.stem))
    return found


def _by_their_names(paths: list[str]) -> tuple[list[_File], list[_File]]:
    """Masks are in a folder such as masks/ or, if there is none, have names such as 1_mask.png."""
    parts = [PurePosixPath(path).parts for path in paths]
    # The name of an archive's own folder says nothing.
    shared = len(Path(os.path.commonpath([os.path.dirname(path) for path in paths] or [""])).parts)
    files = [_File(path, own[shared:-1], Path(own[-1]).stem) for path, own in zip(paths, parts, strict=True)]

    def in_mask_folder(file: _File) -> bool:
        telling = [words for name in file.folders if (words := set(_words(name)) & (_MASK_WORDS | _IMAGE_WORDS))]
        return bool(telling and telling[-1] & _MASK_WORDS)

    def is_named_mask(file: _File) -> bool:
        return bool(_MASK_WORDS.intersection(_words(file.stem)))

    is_mask = in_mask_folder if any(map(in_mask_folder, files)) else is_named_mask
    images, masks = [file for file in files if not is_mask(file)], list(filter(is_mask, files))
    if is_mask is is_named_mask and not any(map(all, _grouped(images, masks))):
        return files, []  # They are photographs to predict, of which one happens to be called label.jpg.
    return images, masks


def _grouped(images: list[_File], masks: list[_File]) -> list[tuple[list[_File], list[_File]]]:
    """Group the files by the strictest of a few rules that makes the most pairs."""
    places: list[Callable[[_File], object]] = [
        lambda file: tuple(filter(None, map(_without_roles, file.folders))),
        lambda file: file.split,
        lambda file: None,
    ]
    stems: list[Callable[[list[_File]], Sequence[object]]] = [
        lambda files: [_folded(file.stem) for file in files],
        lambda files: [_without_roles(file.stem) for file in files],
        _without_shared_ending,
    ]
    best: list[tuple[list[_File], list[_File]]] = []
    most = -1
    for place, stems_of in product(places, stems):
        groups: dict[object, tuple[list[_File], list[_File]]] = defaultdict(lambda: ([], []))
        for side, files in enumerate((images, masks)):
            for file, stem in zip(files, stems_of(files), strict=True):
                groups[place(file), stem][side].append(file)
        # A looser rule must not take the mask of train/1.png for that of test/1.png.
        paired = sum(
            len(own) == len(other) == 1 and other[0].split in (None, own[0].split) for own, other in groups.values()
        )
        if paired > most:
            best, most = list(groups.values()), paired
        if most == len(masks):
            break
    return best


def _splits_of_voc(root: Path, listed: list[str]) -> dict[str, str]:
    splits: dict[str, str] = {}
    for path in listed:
        found = re.search(r"(?:^|/)imagesets/segmentation/(\w+)\.txt$", path.lower())
        if found and found[1] in SPLIT_NAMES:
            lines = (root / path).read_text("utf-8-sig", "replace").splitlines()
            splits |= dict.fromkeys(filter(None, map(str.strip, lines)), SPLIT_NAMES[found[1]])
    return splits


def _words(name: str) -> list[str]:
    """Split a name such as PedMasks or 12_mask into its words and numbers, in the singular."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=train)(?=annot)|(?<=val)(?=annot)|(?<=test)(?=annot)", " ", name)
    words = re.findall(r"[^\W\d_]+|\d+", _folded(spaced))
    return [word[:-1] if word.endswith("s") and word[:-1] in _MASK_WORDS | _IMAGE_WORDS else word for word in words]


def _without_roles(name: str) -> tuple[str, ...]:
    """Leave out what tells an image from its mask, and the first ending of a name such as 1.jpg.png."""
    left_out = _MASK_WORDS | _IMAGE_WORDS
    return tuple(word for word in _words(name) if word not in left_out and f".{word}" not in SUFFIXES)


def _without_shared_ending(files: list[_File]) -> list[tuple[str, ...]]:
    """Leave out the last words that all names have, such as the _L of CamVid's masks."""
    names = [_without_roles(file.stem) for file in files]
    while len(names) > 1 and all(len(name) > 1 and name[-1] == names[0][-1] for name in names):
        names = [name[:-1] for name in names]
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
