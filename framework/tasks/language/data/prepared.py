"""Conversations in an Arrow file, checked against the model's template and length on their way into it."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from framework.data.annotations.cache import Cache
from framework.data.annotations.prepared import PreparedTable, in_chunks, subject_id, write_batches
from framework.data.annotations.rows import Source
from framework.data.checks.images import BAD_IMAGE, image_problems
from framework.data.checks.paths import FileFinder
from framework.data.checks.problems import Kind, Problems
from framework.data.formats.layout import Layout
from framework.data.processors.image_io import SUFFIXES
from framework.data.remote.copies import refresh_named
from framework.tasks.language.data.columns import Conversation
from framework.tasks.language.processing.chat_template import Message, TemplateError, reasoning_of
from framework.tasks.language.processing.processor import ChatProcessor, has_reasoning

NO_ANSWER = Kind(
    "Rows with no assistant turn",
    "Give each an answer, or remove it. Name a column of answers as in dataset.columns.completion=summary.",
)
IMAGE_COUNT = Kind("Rows whose images differ from their text's", "Write <image> once for each, or not at all.")
CUT_OFF = Kind("Rows whose scored tokens would all be cut off", "Raise dataset.max_length, or shorten or remove them.")
CUT_IMAGES = Kind("Rows whose images would be cut off", "Raise dataset.max_length, or shorten or remove them.")
NO_TEMPLATE = Kind(
    "Rows that the chat template cannot take",
    "Correct them, or set dataset.template to a .jinja file or to 'transcript', which suits any model.",
)
LEFT_OUT = Kind(
    "Rows with something that the chat template leaves out",
    "Remove that, or name a template that writes it in dataset.template. dataset.columns.tools=null ignores tools.",
)
LONG_PROMPT = Kind("Prompts that leave the model no room to answer", "Shorten or remove them.")
EARLY_STOP = Kind("Answers that hold a special token at which the model stops", "Remove it: the template adds it.")

_SCHEMA = pa.schema(
    {
        "place": pa.int64(),
        "id": pa.string(),
        "id_is_number": pa.bool_(),
        "image_id": pa.int64(),  # The same for all rows that must stay in one split.
        "prompt_id": pa.int64(),
        "messages": pa.large_string(),
        "answer": pa.large_string(),  # The last one, which `messages` lacks.
        "images": pa.list_(pa.struct({"path": pa.string(), "bytes": pa.large_binary()})),
        "length": pa.int32(),
        "is_cut": pa.bool_(),
        "has_reasoning": pa.bool_(),
        "loses_reasoning": pa.bool_(),  # Whether the template leaves out some, as most do that of earlier turns.
        "answer_length": pa.int32(),  # The scored tokens of the last answer.
        "marks": pa.list_(pa.int32()),  # The added tokens among the scored ones.
        "is_unknown": pa.bool_(),  # Whether the tokenizer lacks a character of its answers.
        "split": pa.string(),
        "row": pa.large_string(),
    }
)


class ChatCache(Cache):
    def __init__(self, data_dir: str, processor: ChatProcessor, predicts: bool, max_value: float | None) -> None:
        super().__init__(data_dir, (), max_value)
        self._processor, self._predicts = processor, predicts

    def _fill(self, path: Path, source: Source, layout: Layout, problems: Problems) -> PreparedTable:
        find = FileFinder(source.images, SUFFIXES)
        conversations: Any = source.read(layout, problems)
        rows = (self._row(one, find, layout.origin.at(one.place), problems) for one in conversations)
        chunks = in_chunks(filter(None, rows), _size_of, most_rows=4096)
        write_batches(path, (pa.RecordBatch.from_pylist(chunk, _SCHEMA) for chunk in chunks), layout, _SCHEMA)
        self._refresh_files(table := PreparedTable(path), source)
        self._check_images(table, source.images, problems)
        return table

    def _refresh_files(self, table: PreparedTable, source: Source) -> bool:
        paths = pc.struct_field(pc.list_flatten(table.columns["images"]), "path")
        return refresh_named(source.images, (name.as_py() for name in paths.unique().drop_null()))

    def _row(self, one: Conversation, find: FileFinder, place: str, problems: Problems) -> dict[str, Any] | None:
        prompt, answer = self._divided(one.messages)
        try:
            images = [{"bytes": image} if isinstance(image, bytes) else _named(image, find) for image in one.images]
        except ValueError as error:
            problems.add(BAD_IMAGE, place, str(error))
            return None
        try:
            facts = self._measured(prompt, answer, len(images), place, problems)
        except ValueError as error:
            problems.add(NO_TEMPLATE if type(error) is TemplateError else IMAGE_COUNT, place, str(error))
            return None
        names = [subject_id(image.get("path") or image["bytes"]) for image in images]
        messages = json.dumps(prompt, ensure_ascii=False)
        return facts | {
            "place": one.place,
            "id": str(one.id),
            "id_is_number": type(one.id) is int,
            "image_id": names[0]
            if names
            else _hashed(repr([own["content"] for own in prompt if own["role"] == "user"])),
            "prompt_id": _hashed(f"{names}{messages}"),
            "messages": messages,
            "answer": answer and json.dumps(answer, ensure_ascii=False),
            "images": images,
            "split": one.split,
            "row": one.row,
        }

    def _divided(self, messages: list[Message]) -> tuple[list[Message], Message | None]:
        """Split off the last answer. A question after it is dropped, unless it is to be answered."""
        answers = [n for n, own in enumerate(messages) if own["role"] == "assistant" and own.get("weight", 1)]
        answers = [number for number in answers if number and _says_something(messages[number])]
        if not answers or (self._predicts and answers[-1] < len(messages) - 1):
            return messages[: len(messages) - (messages[-1]["role"] == "assistant")] or messages, None
        return messages[: answers[-1]], messages[answers[-1]]

    def _measured(
        self, prompt: list[Message], answer: Message | None, images: int, place: str, problems: Problems
    ) -> dict[str, Any]:
        processor, encoder = self._processor, self._processor.encoder
        if answer is None or self._predicts:
            text, ids = encoder.prompt(processor.framed(prompt, images))
            return {"length": len(ids), "is_cut": encoder.cuts(text, ids)}
        encoded = encoder.encode(messages := processor.framed([*prompt, answer], images))
        if not encoded.scored:
            problems.add(CUT_OFF, place, f"its first answer starts after {encoder.max_length:,} tokens")
        elif encoded.loses_images:
            problems.add(CUT_IMAGES, place, f"no answer follows its last image within {encoder.max_length:,} tokens")
        elif token := encoder.early_stop(messages, encoded):
            problems.add(EARLY_STOP, place, f"an answer holds {token}")
        rendered = messages[:-1] if encoder.seq2seq else messages
        if encoder.template and not encoded.is_cut and (lost := encoder.template.left_out(rendered, encoded.text)):
            problems.add(LEFT_OUT, place, f"it leaves out {lost}")
        scored = {number for span in encoded.scored for number in encoded.ids[span.start : span.stop]}
        unknown = processor.format.tokenizer.unk_token_id
        length = len(encoded.ids) + len(encoded.source or ())
        return {
            "length": length,
            "is_cut": encoded.is_cut,
            "has_reasoning": has_reasoning(messages),
            "loses_reasoning": not encoded.is_cut and _loses_reasoning(rendered, encoded.text),
            "answer_length": len(encoded.scored[-1]) if encoded.scored else 0,
            "marks": sorted(number for number in scored if number in encoder.marks),
            "is_unknown": unknown in scored and unknown not in processor.stop_ids,
        }

    def _check_images(self, table: PreparedTable, folder: Path, problems: Problems) -> None:
        """Check each file once, however many rows name it."""
        lists = table.columns["images"]
        owners, images = pc.list_parent_indices(lists).to_numpy(), pc.list_flatten(lists)
        paths = pc.struct_field(images, "path").to_pylist() if len(images) else []
        distinct = list({path or number: number for number, path in reversed(list(enumerate(paths)))}.values())[::-1]

        def source(number: int) -> Path | bytes:
            path = paths[distinct[number]]
            return folder / path if path else images[distinct[number]]["bytes"].as_py()

        for number, kind, reason in image_problems(len(distinct), source, self._max_value):
            path = paths[distinct[number]]
            problems.add(
                kind, table.place_of(owners[distinct[number]]), f"{folder / path}: {reason}" if path else reason
            )


def _named(name: str, find: FileFinder) -> dict[str, Any]:
    try:
        find(name)
    except ValueError as error:
        raise ValueError(f"{name:.120}: {error}") from None
    return {"path": find.renamed.get(name, name)}


def _says_something(answer: Message) -> bool:
    return bool(answer["content"].strip()) or "tool_calls" in answer


def _loses_reasoning(messages: Sequence[Message], rendered: str) -> bool:
    thoughts = (reasoning_of(message)[0].strip() for message in messages if message["role"] == "assistant")
    return bool(rendered) and any(thought not in rendered for thought in thoughts)


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def _size_of(row: dict[str, Any]) -> int:
    return len(row["messages"]) + sum(len(image.get("bytes", "")) for image in row["images"])
