"""A user's files of prompts, whose other columns go to the rewards."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import tee
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.contracts import Batch, Sample
from framework.data.annotations.prepared import Split
from framework.data.annotations.rows import Source
from framework.data.checks.problems import Problems
from framework.data.formats.cells import folded
from framework.data.formats.layout import Layout, Records
from framework.data.processors.base import Item
from framework.tasks.language.data.chat import Chat
from framework.tasks.language.data.columns import ChatColumns, Conversation, Record
from framework.tasks.language.data.prepared import LONG_PROMPT
from framework.tasks.language.data.samples import ChatRows
from framework.tasks.language.processing.chat_template import Message
from framework.tasks.language.processing.messages import Images

_VALUE_SHOWN = 200  # Characters.


@dataclass(kw_only=True, eq=False)
class ChatPrompts(Chat):
    """Reads prompts, as texts or as turns, with or without images. Each row's columns are kept for the rewards.

    A row needs no answer. If it has one, that is the reference for text metrics and the report, and the model never
    sees it. Prompts are never cut: one that is longer than `max_length`, if that is set, is refused.
    """

    def load(self, split: str) -> "PromptRows | None":  # type: ignore[override]
        if not (rows := self._split(split)):
            return None
        positions = None if self._needs.get("seq2seq") else self._needs.get("positions")
        return PromptRows(rows, self._sources[self._source_split(split)].images, self.processor, positions)

    def collate(self, items: Sequence[Item]) -> Item:
        """An update makes its own batches, from copies of the `items`."""
        listed = {name: [item[name] for item in items] for name in ("row", "place")}
        return {**super().collate(items), **listed, "items": list(items)}

    def sources(self) -> dict[str, Source]:
        """A table that `Chat` has prepared from the same file lacks the columns."""
        return {name: replace(own, options={**own.options, "rows": True}) for name, own in super().sources().items()}

    def reading_notes(self) -> list[str]:
        """The columns that have no role are not left out here."""
        found = {column for table in self._tables.values() for column in table.layout.unread}
        named = {
            f"{role} from '{own[0]}'" for table in self._tables.values() for role, own in table.layout.columns.items()
        }
        more = f" Only the rewards read {', '.join(sorted(found))}." if found else ""
        return [f"Columns: {', '.join(sorted(named)).replace('completion from', 'reference from')}.{more}"]

    def sample_as_text(self, batch: Batch) -> list[tuple[str, str]]:
        row = {name: value for name, value in batch["row"][0].items() if name != "prompt_messages"}
        return [
            *super().sample_as_text(batch),
            *((f"row[{name!r}]", repr(own)[:_VALUE_SHOWN]) for name, own in row.items()),
        ]

    @property
    def _reads_prompts_alone(self) -> bool:
        return True

    def _columns(self) -> ChatColumns:
        return _PromptColumns({"label": None, **self.columns}, self._checker.reads_images)

    def _check_prompts(self, rows: Split, problems: Problems) -> None:
        super()._check_prompts(rows, problems)
        for row in rows.rows[np.asarray(rows.column("length")) > self.max_length].tolist() if self.max_length else ():
            problems.add(LONG_PROMPT, rows.table.place_of(row), f"it has over {self.max_length:,} tokens (max_length)")


@dataclass
class PromptRows(ChatRows):
    """Rows with one prompt stay apart, since their other columns may differ."""

    positions: int | None  # The model's, for a prompt and its completion together.

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> dict[str, Any]:
        table, row = self.split.table, int(self.split.rows[index])
        messages, answer = self._json("messages", row), self._json("answer", row)
        item = self.processor.prompt(messages, self._images(row))
        return item | {
            "id": table.id_of(row),
            "prompt": messages[-1]["content"],
            "references": [self.processor.reference(answer)] if answer else [],
            "row": self._columns_of(row),
            "place": table.place_of(row),
            "room": self.positions and self.positions - len(item["input_ids"]),
        }

    def rows(self) -> Iterator[tuple[str, Sample]]:
        """Yield each row's file and line, and what the rewards get of it."""
        return ((self.split.table.place_of(row), self._columns_of(row)) for row in self.split.rows.tolist())

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        return np.asarray(self.split.column("length"))

    def _columns_of(self, row: int) -> Sample:
        turns = [
            {name: own[name] for name in own if name not in ("options", "weight")}
            for own in self._json("messages", row)
        ]
        return {**self._json("row", row), "prompt_messages": turns}


class _PromptColumns(ChatColumns):
    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Beside a whole `prompt`, a column such as `input` is a reward's, and may give the answer away."""
        found = super().find(names)
        if folded(found.get("prompt", "")) == "prompt" and not self._named.get("input"):
            found.pop("input", None)
        return found

    def conversations(self, records: Records, layout: Layout, problems: Problems) -> Iterator[Conversation]:
        to_read, to_keep = tee(records)
        for one in super().conversations(to_read, layout, problems):
            record = next(own for place, own in to_keep if place == one.place)
            columns = {name: value for name, value in record.items() if name not in layout.columns.get("image", ())}
            yield one._replace(row=json.dumps(columns, default=str))

    def _read(self, cells: Record) -> tuple[list[list[Message]], Images, int]:
        """Any value may stand under a name such as `answer`, and only a text or a number serves as a reference."""
        variants, images, parts = super()._read({role: own for role, own in cells.items() if role != "completion"})
        messages, answer = variants[0], cells.get("completion")
        if messages[-1]["role"] == "assistant" and "messages" not in cells:
            raise ValueError("its prompt ends with the assistant's turn, and a completion cannot continue one")
        if messages[-1]["role"] != "assistant" and isinstance(answer, str | int | float) and str(answer).strip():
            messages = [*messages, {"role": "assistant", "content": str(answer)}]
        return [messages], images, parts
