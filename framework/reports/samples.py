"""What a sample looked like to a person: its picture, text, sound or cells."""

import base64
import io
import wave
from bisect import bisect_right
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from framework.config.resolved import Config
from framework.data.annotations.samples import Samples
from framework.data.loading.batches import SampleReader, as_list
from framework.data.loading.streams import is_stream
from framework.data.loading.tasks import Tasks
from framework.data.processors.audio_io import read_audio
from framework.data.processors.image_io import read_image
from framework.distributed.control.coordinator import Coordinator
from framework.distributed.control.state import Limits
from framework.distributed.topology import Topology
from framework.factory.components import Components, experiment_scope
from framework.run.job import Job
from framework.targets.kinds import info_of
from framework.tasks.tabular.column import Column
from framework.utils.console import screen_output
from framework.utils.files import read_json

_PIXELS, _RATE, _SECONDS = 256, 16_000, 10


@dataclass
class Shown:
    id: Any
    picture: str | None = None  # A data URL, as is the sound.
    sound: str | None = None
    text: str | None = None
    cells: dict[str, Any] = field(default_factory=dict)


def load_samples(config: Config, indices: Collection[int]) -> dict[int, Shown]:
    """Of the split that `config` predicts. A stream has no indices, and gives none."""
    split, info = config.settings.prediction.split, read_json(config.folder.record).get("info")
    with (
        experiment_scope(config),
        screen_output(is_main_process=False),
        closing(Coordinator(Topology(), Limits(1, 1, 1), None, {})) as coordinator,
        ExitStack() as teardown,
    ):
        job = Job(config, Components(config), coordinator, teardown)
        data = job.load_data([split] if info is not None else ["train", split], job.enter_world(), info)
        if is_stream((reader := data.readers[split]).dataset):
            return {}
        return {index: _shown(reader, index, data.info) for index in indices}


def _shown(reader: SampleReader, index: int, info: Any) -> Shown:
    batch, dataset, own, task = reader.read_batch([index], 0, [index]), reader.dataset, index, None
    if isinstance(dataset, Tasks):
        task = list(dataset.starts)[bisect_right(list(dataset.starts.values()), index) - 1]
        dataset, own = dataset.part(task), index - dataset.starts[task]
    shown = Shown(as_list(batch.get("id", [index]))[0])
    if isinstance(text := batch.get("text"), list) and isinstance(text[0], str):
        shown.text = text[0]
    if "image" in batch and hasattr(dataset, "image_source"):
        shown.picture = _picture(read_image(dataset.image_source(own)[0], shown.id, shortest=_PIXELS))
    elif _is_picture(pixels := batch.get("image", batch.get(0))):
        shown.picture = _picture(_from_tensor(pixels[0]))
    if isinstance(dataset, Samples):
        shown.sound = _sound(dataset.sound(own)) if "audio" in batch else None
        shown.cells = _cells(dataset, own, info_of(info, task).get("table_columns") or [])
    return shown


def _is_picture(pixels: Any) -> bool:
    return isinstance(pixels, Tensor) and pixels.dim() == 4 and pixels.shape[1] in (1, 3)


def _from_tensor(pixels: Tensor) -> Image.Image:
    """How it was normalised is not known, so it is stretched from black to white."""
    pixels = pixels.float().nan_to_num() - pixels.float().nan_to_num().min()
    scaled = (255 * pixels / pixels.max().clamp(min=1e-12)).to(torch.uint8).expand(3, -1, -1)
    return Image.fromarray(scaled.permute(1, 2, 0).numpy())


def _picture(image: Image.Image) -> str:
    if (factor := _PIXELS // max(image.size)) > 1:
        image = image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)
    image.thumbnail((_PIXELS, _PIXELS))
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


def _cells(dataset: Samples, index: int, columns: list[dict[str, Any]]) -> dict[str, Any]:
    """A date is kept as several numbers, and is left out."""
    table, row, cells = dataset.split.table, int(dataset.split.rows[index]), {}
    numbers, categories = (iter(table.cell(name, row) or ()) for name in ("numbers", "categories"))
    for column in (Column(**own) for own in columns):
        own = [next(numbers) for _ in range(column.width)]
        if column.kind in ("number", "category"):
            cells[column.name] = own[0] if own else next(categories)
    return cells
