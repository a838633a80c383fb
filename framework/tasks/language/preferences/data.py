"""A user's files of prompts with a chosen and a rejected reply. They are read, checked and split as chats are."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveInt

from framework.contracts import Batch
from framework.data.annotations.columns import FIRST_ROWS
from framework.data.annotations.prepared import PreparedTable, subject_id
from framework.data.annotations.rows import Source
from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.formats.layout import Layout
from framework.data.formats.records import read_records
from framework.data.processors.base import Item
from framework.tasks.language.data.chat import Chat
from framework.tasks.language.data.prepared import ChatCache
from framework.tasks.language.data.samples import Conversations, Prompts
from framework.tasks.language.preferences.columns import REPLIES, PairColumns, PairRole
from framework.tasks.language.processing.chat_template import Message
from framework.tasks.language.processing.processor import ChatProcessor
from framework.tasks.language.processing.token_batches import UNSCORED
from framework.utils.process_state import restoring_randomness

EQUAL = Kind("Pairs whose replies are equal", "Remove them: they state no preference.")
CUT_ALIKE = Kind(
    "Pairs whose replies are cut so that they no longer differ",
    "Raise dataset.max_length or dataset.max_reply_length, or remove them.",
)

_ANSWERS_MARK = re.compile(r"^[^\w\n]*(assistant|answer|response):", re.IGNORECASE | re.MULTILINE)
_MOST_BRANCHES = 20  # Pairs that one conversation may have, however small the file is.


@dataclass(kw_only=True, eq=False)
class Preferences(Chat):
    """Reads prompts with a `chosen` and a `rejected` reply, as texts or as turns, with or without images.

    A batch of N pairs is one of 2N sequences, in which each chosen reply is followed by its rejected one.

    Args:
        columns: The column that plays each role, such as `{chosen: better}`. `null` ignores a role.
        plain_text: Whether a reply continues its prompt as it is, with no chat template. By default that holds for
            texts with no prompt column, or with a space or a line break where the prompt and both replies meet.
        max_reply_length: The most tokens of a reply that are scored. By default only `max_length` limits them.
    """

    columns: dict[PairRole, str | None] = field(default_factory=dict)  # type: ignore[assignment]
    plain_text: bool | None = None
    max_reply_length: PositiveInt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plain_text and (self.template or self.system):
            raise ValueError("plain_text applies no chat template, so it goes with neither template nor system.")

    def load(self, split: str) -> Conversations | Prompts | None:
        if not isinstance(rows := super().load(split), Conversations):
            return rows
        return Pairs(rows.split, rows.folder, rows.processor, rows.training, self.max_reply_length)

    def collate(self, items: Sequence[Item]) -> Item:
        if "replies" not in items[0]:
            return super().collate(items)
        ids, replies = [item["id"] for item in items], [reply for item in items for reply in item["replies"]]
        # The micro-batch size is tried with copies of the longest pair, which must take the memory of different ones.
        batch = self.processor.collate(replies, self.packing, shares_prefixes=len(set(ids)) == len(ids))
        return batch | {"id": ids, "reply_keys": list(map(_key_of, replies))}

    def info(self) -> dict[str, Any]:
        return super().info() | {"plain_text": self._is_plain}

    def reading_notes(self) -> list[str]:
        notes = super().reading_notes()
        if self._is_plain:
            notes[-1] = "Each reply continues its prompt as it is, with no chat template (dataset.plain_text)."
        return notes

    def sample_as_text(self, batch: Batch) -> list[tuple[str, str]]:
        if "reply_keys" not in batch:
            return super().sample_as_text(batch)
        lines = []
        for row, role in enumerate(REPLIES):
            length, end = batch["text_lengths"][row], int((batch["targets"][row] != UNSCORED).nonzero()[-1]) + 1
            own = {"input_ids": batch["input_ids"][row:, :length], "targets": batch["targets"][row:, :end]}
            own["per_token"] = {name: rows[row:, :length] for name, rows in batch.get("per_token", {}).items()}
            about, *rest = super().sample_as_text({**batch, **own})
            lines += [(f"{role} {name}", text) for name, text in rest if name not in batch.get("vision", ())]
        return [about, *lines]

    @cached_property
    def _is_plain(self) -> bool:
        if self.plain_text is not None or self.template or self.system:
            return bool(self.plain_text)
        name = next(filter(None, (getattr(self, split) or self.train for split in self.needed_splits)), None)
        if not name or self._needs.keys() & {"own_images", "image_tokens"}:
            return False
        columns = PairColumns(self.columns, reads_images=False, needs_replies=True)
        # What is wrong with the file is reported when it is read whole.
        records: Any = read_records(self._path(name), columns.score, self.quotes, Layout(Origin(name)), Problems(name))
        with closing(records):
            votes = [columns.is_plain_text(record) for _, record in islice(records, FIRST_ROWS)]
        return 2 * sum(votes) > len(votes)

    @cached_property
    def _template(self) -> str | None:
        return "" if self._is_plain else super()._template

    def _source(self, path: Path, options: dict[str, Any]) -> Source:
        end = (self._checker.format.tokenizer.eos_token or "") if self._is_plain else None
        columns = PairColumns(self.columns, self._checker.reads_images, self.run_type != "predict", end)

        def read(layout: Layout, problems: Problems) -> Iterator[Any]:
            records = read_records(path, columns.score, self.quotes, layout, problems)
            return columns.conversations(records, layout, problems)

        return replace(super()._source(path, options | {"max_reply_length": self.max_reply_length}), read=read)

    @cached_property
    def _cache(self) -> ChatCache:
        max_value = (self._images and self._images.max_value) or None
        return PairCache(self.data_dir, self._checker, self.run_type == "predict", max_value, self.max_reply_length)

    @property
    def _limit(self) -> tuple[int, str, bool]:
        return (self.max_reply_length, "dataset.max_reply_length", True) if self.max_reply_length else super()._limit

    def _check_answers(self, source_split: str, problems: Problems) -> None:
        """A row that lacks a reply is reported as it is read."""

    def _groups(self, table: PreparedTable) -> Any:
        """A conversation's branches stay together. An opening that many rows share is a greeting or an example."""
        _, openings, counts = np.unique(table.image_ids, return_inverse=True, return_counts=True)
        is_common = counts > min(len(table) / 2, max(len(table) / 10, _MOST_BRANCHES))
        if self._checker.reads_images or not is_common.any():
            return None
        return np.where(is_common[openings], table.columns["prompt_id"].to_numpy(), table.image_ids)


class PairCache(ChatCache):
    def __init__(
        self, data_dir: str, processor: ChatProcessor, predicts: bool, max_value: float | None, most: int | None
    ) -> None:
        super().__init__(data_dir, processor, predicts, max_value)
        self._most = most  # Tokens of a reply.

    def _row(self, one: Any, *arguments: Any) -> dict[str, Any] | None:
        row = super()._row(one, *arguments)
        if row and not row["images"]:  # A later prompt of a conversation holds the replies of the earlier ones.
            opening = next((turn["content"] for turn in one.messages if turn["role"] == "user"), "")
            if not self._processor.encoder.template:  # One text may be a whole dialogue, as in Anthropic's hh-rlhf.
                opening = _ANSWERS_MARK.split(opening, maxsplit=1)[0]
            row["image_id"] = subject_id(opening.encode())
        return row

    def _divided(self, messages: list[Message]) -> tuple[list[Message], Message | None]:
        return (messages[:-1], messages[-1]) if "replies" in messages[-1] else (messages, None)

    def _measured(
        self, prompt: list[Message], answer: Message | None, images: int, place: str, problems: Problems
    ) -> dict[str, Any]:
        if answer is None or self._predicts:
            return super()._measured(prompt, None, images, place, problems)
        processor, before, facts, kept = self._processor, len(problems), [], []
        for reply in answer["replies"]:
            facts.append(super()._measured([*prompt, *reply[:-1]], reply[-1], images, place, problems))
            if len(problems) > before:
                return facts[0]
            encoded = processor.encoder.encode(processor.framed([*prompt, *reply], images), to_the_end=True)
            scored = [position for span in encoded.scored for position in span]
            kept.append(encoded.ids[: scored[: self._most][-1] + 1])
            facts[-1]["is_cut"] |= len(kept[-1]) < len(encoded.ids)
        chosen, rejected = facts
        joined = {name: max(value, rejected[name]) for name, value in chosen.items()}
        if kept[0] == kept[1]:
            if joined["is_cut"] and answer["replies"][0] != answer["replies"][1]:
                problems.add(CUT_ALIKE, place, f"the first {len(kept[0]):,} tokens of both, with the prompt, are alike")
            else:
                problems.add(EQUAL, place, "its chosen and rejected replies have the same tokens")
        return joined | {"length": sum(map(len, kept)), "marks": chosen["marks"]}


@dataclass
class Pairs(Conversations):
    max_reply_length: int | None

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = int(self.split.rows[index])
        prompt, images, replies = self._json("messages", row), self._images(row), []
        for reply in self._json("answer", row)["replies"]:
            with restoring_randomness():  # Both replies are about the same crop of an image.
                replies.append(self._cut(self.processor.example([*prompt, *reply], images, self.training, True)))
        return {"id": self.split.table.id_of(row), "replies": replies}

    def _cut(self, item: dict[str, Any]) -> dict[str, Any]:
        end = int((item["targets"] != UNSCORED).nonzero()[: self.max_reply_length][-1]) + 1
        if self.processor.encoder.seq2seq:
            return item | {"targets": item["targets"][:end]}
        per_token = {name: row[:end] for name, row in item["per_token"].items()}
        return item | {"input_ids": item["input_ids"][:end], "targets": item["targets"][:end], "per_token": per_token}


def _key_of(reply: Item) -> int:
    """Hash all that a reply's log-probability depends on."""
    digest = hashlib.blake2b(digest_size=8)
    for tensor in (reply["input_ids"], reply["targets"], *reply.get("vision", {}).values()):
        digest.update(tensor.numpy().tobytes())
    return int.from_bytes(digest.digest(), signed=True)
