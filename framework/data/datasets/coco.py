"""COCO's captions and VQA v2, in the layouts of their official downloads."""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.data.annotations.builder import TableBuilder
from framework.data.annotations.rows import AnnotatedRow, Source
from framework.data.builder import SPLITS
from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.formats.cells import as_text
from framework.data.formats.layout import Layout, Records
from framework.data.formats.records import READ_ERRORS, open_text, reason_of
from framework.data.remote import copies

_NOT_OFFICIAL = Kind("Files that are missing or not in the official layout", "Unpack the downloads in dataset.root.")


@dataclass(kw_only=True, eq=False)
class _Official(TableBuilder):
    """The base of datasets that lie in the folders of their official download.

    Args:
        root: The folder of the download.
        images: The folder that holds the subsets' folders of images, if it is not `root`.
        features: The folder of precomputed region features.
    """

    root: str
    images: str | None = None
    features: str | None = None

    def prepare_data(self) -> None:
        copies.fetch(self.data_dir, self.root)
        super().prepare_data()

    def sources(self) -> dict[str, Source]:
        return {split: self._subset(name) for split in SPLITS if (name := getattr(self, split))}

    def _subset(self, name: str) -> Source:
        raise NotImplementedError

    def _file(self, name: str) -> Path:
        """Unpacking a download may or may not make a folder."""
        root = self._folder(None)
        places = [root / folder / (name + ending) for folder in ("", "annotations", "vqa") for ending in ("", ".gz")]
        return next((path for path in places if path.is_file()), places[0])

    def _source(self, files: list[Path], unit: str, rows: Callable[[Layout], Iterator[AnnotatedRow]]) -> Source:
        def read(layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
            layout.origin = Origin(str(files[0]), unit)
            return _checked(rows(layout), files[0], problems)

        return Source(str(files[0]), read, files, self._folder(self.images), self._folder(self.features))

    def _folder(self, name: str | None) -> Path:
        return copies.local_path(self.data_dir, self.root, name or "")


@dataclass(kw_only=True, eq=False)
class COCOCaptions(_Official):
    """Reads a sample for each caption in `root/annotations/captions_SUBSET.json`, with the images in `root/SUBSET`.

    Args:
        train: The subset to train on.
        val: The subset to validate on. By default, a part of the training subset is held out.
        test: The subset to test on.
    """

    train: str = "train2017"
    val: str | None = None
    test: str | None = "val2017"

    def _subset(self, name: str) -> Source:
        path = self._file(f"captions_{name}.json")

        def rows(layout: Layout) -> Iterator[AnnotatedRow]:
            for place, own in _captions(path, name):
                yield AnnotatedRow(place, own["id"], own["image"], own["caption"])

        return self._source([path], "caption", rows)


@dataclass(kw_only=True, eq=False)
class VQA2(_Official):
    """Reads the questions and answers of VQA v2, with the images in `root/SUBSET`.

    Args:
        train: The subset to train on.
        val: The subset to validate on.
        test: The subset to predict. The official test subsets have no answers.
    """

    train: str = "train2014"
    val: str | None = "val2014"
    test: str | None = "test2015"

    def _subset(self, name: str) -> Source:
        files = [self._file(f"v2_OpenEnded_mscoco_{name}_questions.json")]
        files += [] if name.startswith("test") else [self._file(f"v2_mscoco_{name}_annotations.json")]
        image_of = functools.cache(functools.partial(self._image, name.replace("-dev", "")))

        def rows(layout: Layout) -> Iterator[AnnotatedRow]:
            questions, answers = _read_json(files[0])["questions"], {}
            if files[1:]:
                layout.label_role = "answers"
                answers = {item["question_id"]: item["answers"] for item in _read_json(files[1])["annotations"]}
            for place, question in enumerate(questions, 1):
                number, image = question["question_id"], image_of(question["image_id"])
                yield AnnotatedRow(place, number, image, as_text(question["question"]), answers.get(number))

        return self._source(files, "question", rows)

    def _image(self, subset: str, number: int) -> str:
        """COCO 2017 holds the images of 2014 under other names, so either download serves."""
        official = f"{subset}/COCO_{subset}_{number:012}.jpg"
        names = [official, *(f"{folder}2017/{number:012}.jpg" for folder in SPLITS)]
        if not self.reads_all and "image" not in self.required_inputs:
            return official
        return next((name for name in names if (self._folder(self.images) / name).exists()), official)


def caption_records(path: Path, subset: str, layout: Layout, problems: Problems) -> Records:
    layout.origin = Origin(str(path), "caption")
    return _checked(_captions(path, subset), path, problems)


def _captions(path: Path, subset: str) -> Records:
    content = _read_json(path)
    files = {image["id"]: f"{subset}/{image['file_name']}" for image in content["images"]}
    for place, own in enumerate(content["annotations"], 1):
        yield place, {"id": own["id"], "image": files[own["image_id"]], "caption": as_text(own["caption"]).strip()}


def _checked(rows: Iterator[Any], path: Path, problems: Problems) -> Iterator[Any]:
    try:
        yield from rows
    except (*READ_ERRORS, ValueError, LookupError, TypeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else reason_of(error)
        problems.add(_NOT_OFFICIAL, str(getattr(error, "filename", None) or path), reason)


def _read_json(path: Path) -> Any:
    def shrink(value: dict[str, Any]) -> Any:
        """Four million answers, each a dict, would take gigabytes."""
        return sys.intern(value["answer"]) if "answer_id" in value else value

    with open_text(path) as file:
        return json.load(file, object_hook=shrink)
