"""The default logger."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from framework.utils.files import RunFolder


class TensorBoard:
    """Writes each number and picture as `name/split`, under the run's `tensorboard/`."""

    def __init__(self, save_dir: Path, first_update: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Only rank 0 pays for the import.

        # purge_step hides what an interrupted start logged after its last checkpoint.
        self._writer = SummaryWriter(str(RunFolder(save_dir).tensorboard), purge_step=first_update, flush_secs=20)

    def log(self, update: int, split: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, int | float) and name != "num_samples":
                self._writer.add_scalar(f"{name}/{split}", value, update)

    def log_pictures(self, update: int, split: str, pictures: Mapping[str, Image]) -> None:
        for name, picture in pictures.items():
            self._writer.add_image(f"{name}/{split}", np.asarray(picture), update, dataformats="HWC")

    def log_texts(self, update: int, split: str, texts: Sequence[Mapping[str, Any]]) -> None:
        for number, own in enumerate(texts, 1):
            parts = {"Prompt": own["prompt"], "Text": own["text"], "Reference": "".join(own["references"][:1])}
            page = "\n\n".join(f"**{name}**\n\n{_verbatim(text)}" for name, text in parts.items())
            self._writer.add_text(f"texts/{split}/{number}", page, update)

    def close(self) -> None:
        self._writer.close()


def _verbatim(text: str) -> str:
    """TensorBoard reads Markdown, in which an indented block stays text."""
    return "\n".join(f"    {line}" for line in text.splitlines())
