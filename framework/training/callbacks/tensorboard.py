"""The default logger."""

import io
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from framework.utils.files import RunFolder, append


class TensorBoard:
    """Writes each number and picture as `name/split`, under the run's `tensorboard/`.

    It does not use `SummaryWriter`, whose thread a full disk ends with a traceback and half a record.

    Args:
        save_dir: The run folder. Lockstep fills it in.
        first_update: The first update of this start. Lockstep fills it in.
    """

    def __init__(self, save_dir: Path, first_update: int) -> None:
        from torch.utils.tensorboard import summary  # Only rank 0 pays for the import.

        self._summary: Any = summary
        (folder := RunFolder(save_dir).tensorboard).mkdir(parents=True, exist_ok=True)
        seconds, rest = divmod(time.time_ns(), 10**9)  # TensorBoard reads the files in the order of their names.
        self._path = folder / f"events.out.tfevents.{seconds:010}.{rest:09}.{socket.gethostname()}.{os.getpid()}"
        # A start hides what an interrupted one logged after its last checkpoint.
        self._add(first_update, [{"file_version": "brain.Event:2"}, {"session_log": {"status": "START"}}])

    def log(self, update: int, split: str, values: Mapping[str, Any]) -> None:
        numbers = {name: own for name, own in values.items() if isinstance(own, int | float) and name != "num_samples"}
        self._add(update, [{"summary": self._summary.scalar(f"{name}/{split}", own)} for name, own in numbers.items()])

    def log_speed(self, update: int, figures: Mapping[str, float]) -> None:
        self.log(update, "speed", figures)

    def log_pictures(self, update: int, split: str, pictures: Mapping[str, Image]) -> None:
        for name, picture in pictures.items():
            image = self._summary.image(f"{name}/{split}", np.asarray(picture), dataformats="HWC")
            self._add(update, [{"summary": image}])

    def log_texts(self, update: int, split: str, texts: Sequence[Mapping[str, Any]]) -> None:
        for number, own in enumerate(texts, 1):
            parts = {"Prompt": own["prompt"], "Text": own["text"], "Reference": "".join(own["references"][:1])}
            page = "\n\n".join(f"**{name}**\n\n{_verbatim(text)}" for name, text in parts.items())
            self._add(update, [{"summary": self._summary.text(f"texts/{split}/{number}", page)}])

    def close(self) -> None:
        """Everything has been written."""

    def _add(self, update: int, events: Sequence[Mapping[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        writer = RecordWriter(records := io.BytesIO())
        for fields in events:
            writer.write(Event(wall_time=time.time(), step=update, **fields).SerializeToString())
        append(self._path, records.getvalue())


def _verbatim(text: str) -> str:
    """TensorBoard reads Markdown, in which an indented block stays text."""
    return "\n".join(f"    {line}" for line in text.splitlines())
