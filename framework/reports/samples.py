"""What a sample looked like to a person: its picture, text, sound or cells."""

import base64
import io
import wave
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from framework.config.resolved import Config
from framework.contracts import MarkedText
from framework.data.annotations.samples import Samples
from framework.data.datasets.rows import RowSamples
from framework.data.loading.batches import SampleReader, as_list
from framework.data.loading.streams import is_stream
from framework.data.loading.tasks import locate, sample_to_draw
from framework.data.marked_text import Piece, pieces_of
from framework.data.processors.audio_io import read_audio
from framework.data.processors.image_io import read_image
from framework.distributed.control.coordinator import Coordinator
from framework.distributed.control.state import Limits
from framework.distributed.topology import Topology
from framework.evaluation.predictions import with_saved_pictures
from framework.evaluation.sheets import fitted
from framework.factory.components import Components, experiment_scope
from framework.factory.datasets import Data
from framework.run.job import Job
from framework.utils.console import screen_output
from framework.utils.files import read_json

_PIXELS, _GAP, _RATE, _SECONDS = 256, 8, 16_000, 10
_CHARACTERS = 2000  # Of a marked text.


@dataclass
class Shown:
    id: Any
    picture: str | None = None  # A data URL, as is the sound.
    sound: str | None = None
    drawn_width: int = 0  # In pixels, where the task drew the picture.
    text: str | None = None
    cells: dict[str, Any] = field(default_factory=dict)
    marked: dict[str, list[Piece]] = field(default_factory=dict)  # By caption, where the task marks its texts.


@contextmanager
def loaded_data(config: Config) -> Iterator[Data]:
    """Load the split that `config` predicts, with its task."""
    split, info = config.settings.prediction.split, read_json(config.folder.record).get("info")
    with (
        experiment_scope(config),
        screen_output(is_main_process=False),
        closing(Coordinator(Topology(), Limits(1, 1, 1), None, {})) as coordinator,
        ExitStack() as teardown,
    ):
        job = Job(config, Components(config), coordinator, teardown)
        yield job.load_data([split] if info is not None else ["train", split], job.enter_world(), info)


def show_samples(data: Data, split: str, rows: Mapping[int, Mapping[str, Any]], folder: Path) -> dict[int, Shown]:
    """`rows` are predictions from a file in `folder`, by position. A stream has no positions, and gives no samples."""
    reader = data.readers[split]
    if is_stream(reader.dataset):
        return {}
    shown = {}
    for index, row in rows.items():
        task = data.tasks[row.get("task")]
        # Where rows with one prompt are predicted once, a prediction's position is not its sample's.
        if index < len(reader.dataset) and not (
            task.generates and hasattr(locate(reader.dataset, index)[1], "prompts")
        ):
            shown[index] = _shown(reader, index)
            if task.has("draw"):
                drawn = task.draw(sample_to_draw(reader.dataset, index), with_saved_pictures(row, folder / split))
                shown[index].picture, shown[index].drawn_width = _jpeg(drawn := fitted(drawn)), drawn.width
            if task.has("mark"):
                _mark(shown[index], task.mark(sample_to_draw(reader.dataset, index), row))
    return {index: own for index, own in shown.items() if own.id == rows[index]["id"]}


def _shown(reader: SampleReader, index: int) -> Shown:
    batch, (_, dataset, own) = reader.read_batch([index], 0, [index]), locate(reader.dataset, index)
    shown = Shown(as_list(batch.get("id", [index]))[0])
    if isinstance(text := batch.get("text"), list) and isinstance(text[0], str):
        shown.text = text[0]
    if isinstance(second := batch.get("text_pair"), list):
        shown.cells = {"second text": second[0]}
    if isinstance(dataset, Samples) and "image_pair" in batch:
        pair = [read_image(dataset.file(role, own), shown.id, shortest=_PIXELS) for role in ("image", "image_pair")]
        shown.picture, shown.drawn_width = _jpeg(both := _side_by_side(pair)), both.width
    elif "image" in batch and hasattr(dataset, "image_source"):
        shown.picture = _picture(read_image(dataset.image_source(own)[0], shown.id, shortest=_PIXELS))
    elif _is_picture(pixels := batch.get("image", batch.get(0))):
        shown.picture = _picture(_from_tensor(pixels[0]))
    if isinstance(dataset, Samples | RowSamples) and "audio" in getattr(dataset, "media", batch):
        shown.sound = _sound(dataset.sound(own))
    if hasattr(dataset, "cells_to_show"):
        shown.cells = dataset.cells_to_show(own)
    return shown


def _mark(shown: Shown, texts: Mapping[str, MarkedText]) -> None:
    """The marked texts take the place of the plain ones."""
    shown.marked = {caption: pieces_of(own, _CHARACTERS) for caption, own in texts.items()}
    plain = [own.text for own in texts.values()]
    shown.text = None if shown.text in plain else shown.text
    letters = ["", *map(_letters_of, plain)]
    shown.cells = {
        name: own for name, own in shown.cells.items() if name not in texts and _letters_of(own) not in letters
    }


def _letters_of(cell: Any) -> str:
    """A text and the list of its words have the same."""
    parts = cell if isinstance(cell, list) else [] if cell is None else [cell]
    return "".join("".join(map(str, parts)).split())


def _is_picture(pixels: Any) -> bool:
    return isinstance(pixels, Tensor) and pixels.dim() == 4 and pixels.shape[1] in (1, 3)


def _from_tensor(pixels: Tensor) -> Image.Image:
    """How it was normalised is not known, so it is stretched from black to white."""
    pixels = pixels.float().nan_to_num() - pixels.float().nan_to_num().min()
    scaled = (255 * pixels / pixels.max().clamp(min=1e-12)).to(torch.uint8).expand(3, -1, -1)
    return Image.fromarray(scaled.permute(1, 2, 0).numpy())


def _side_by_side(images: list[Image.Image]) -> Image.Image:
    both = Image.new("RGB", (2 * _PIXELS + _GAP, _PIXELS), "white")
    for number, image in enumerate(images):
        both.paste(ImageOps.pad(image, (_PIXELS, _PIXELS), color="white"), (number * (_PIXELS + _GAP), 0))
    return both


def _picture(image: Image.Image) -> str:
    if (factor := _PIXELS // max(image.size)) > 1:
        image = image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)
    image.thumbnail((_PIXELS, _PIXELS))
    return _jpeg(image)


def _jpeg(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return _data_url("image/jpeg", file)


def _sound(source: Any) -> str:
    samples = read_audio(source, _RATE, _SECONDS, lambda _: 0, None)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, _RATE, 0, "NONE", ""))
        sound.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return _data_url("audio/wav", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
