"""A split's conversations as items: each row for the loss, and each distinct prompt for generation."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from framework.data.annotations.prepared import Split
from framework.tasks.language.processing.processor import ChatProcessor


@dataclass
class ChatRows(Dataset[dict[str, Any]]):
    split: Split
    folder: Path
    processor: ChatProcessor

    def _json(self, column: str, row: int) -> Any:
        return json.loads(self.split.table.cell(column, row) or "null")

    def _images(self, row: int) -> list[Path | bytes]:
        return [own["bytes"] or self.folder / own["path"] for own in self.split.table.cell("images", row)]


@dataclass
class Conversations(ChatRows):
    training: bool

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = int(self.split.rows[index])
        messages = [*self._json("messages", row), self._json("answer", row)]
        return {"id": self.split.table.id_of(row), **self.processor.example(messages, self._images(row), self.training)}

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """Give each conversation's length in tokens, for `training.sort_by_length`."""
        return np.asarray(self.split.column("length"))

    @cached_property
    def prompts(self) -> "Prompts":
        return Prompts(self.split, self.folder, self.processor)


class Prompts(ChatRows):
    """Rows with one prompt are one sample, under the first one's id. A row with no answer stays a sample of its own."""

    def __len__(self) -> int:
        return len(self._groups[1]) - 1

    def __getitem__(self, index: int) -> dict[str, Any]:
        order, bounds = self._groups
        rows = order[bounds[index] : bounds[index + 1]].tolist()
        messages = self._json("messages", rows[0])
        references = [self.processor.reference(answer) for row in rows if (answer := self._json("answer", row))]
        about = {"id": self.split.table.id_of(rows[0]), "prompt": messages[-1]["content"], "references": references}
        return about | self.processor.prompt(messages, self._images(rows[0]))

    @property
    def prompts(self) -> "Prompts":
        return self

    @cached_property
    def _groups(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The rows, with those of one prompt together, and where each prompt's begin."""
        has_answer, own = np.asarray(self.split.column("answer").is_valid()), np.arange(len(self.split))
        keys = np.where(has_answer, np.asarray(self.split.column("prompt_id")), -1 - own)
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        order = np.argsort(leaders := firsts[groups], kind="stable")
        return self.split.rows[order], np.flatnonzero(np.diff(leaders[order], prepend=-1, append=-1))
