"""easy-VQA, by Victor Zhou: questions about generated pictures of one coloured shape."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from framework.data.annotations.builder import TableBuilder
from framework.data.annotations.rows import AnnotatedRow, Source
from framework.data.checks.problems import Origin, Problems
from framework.data.formats.layout import Layout
from framework.utils.imports import optional


@dataclass(kw_only=True, eq=False)
class EasyVQA(TableBuilder):
    """The data of the package `easy-vqa`. Its test split is kept, and `val_fraction` of the images are held out."""

    def sources(self) -> dict[str, Source]:
        data = Path(optional("easy_vqa").__file__).with_name("data")
        return {split: _source(data / split) for split in ("train", "test")}


def _source(folder: Path) -> Source:
    path = folder / "questions.json"

    def read(layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
        layout.origin, layout.label_role = Origin(str(path), "question"), "label"
        for index, (question, answer, image) in enumerate(json.loads(path.read_bytes())):
            yield AnnotatedRow(index + 1, index, f"images/{image}.png", question, [answer])

    return Source(str(path), read, [path], folder, folder)
