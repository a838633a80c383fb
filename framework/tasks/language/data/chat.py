"""A user's files of conversations, instructions, or prompts with their completions."""

import copy
import datetime
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from framework.config.instantiate import Component
from framework.config.run_hash import full_digest
from framework.data.annotations.from_tables import FromTables
from framework.data.annotations.notes import column_note
from framework.data.annotations.prepared import Split
from framework.data.annotations.rows import Source
from framework.data.builder import SPLITS
from framework.data.checks.problems import Problems
from framework.data.checks.shares import Shares, cut_share
from framework.data.datasets.coco import caption_records
from framework.data.folds import FoldCount, FoldNumber
from framework.data.formats.layout import Layout
from framework.data.formats.records import READ_ERRORS, read_records, reason_of
from framework.data.processors.image import ImageProcessor
from framework.data.remote import copies
from framework.errors import SettingError, abridge
from framework.run_folder.fingerprint import Listed
from framework.tasks.language.data import notes
from framework.tasks.language.data.builder import TokenBuilder
from framework.tasks.language.data.columns import ChatColumns, Named
from framework.tasks.language.data.prepared import LONG_PROMPT, NO_ANSWER, ChatCache
from framework.tasks.language.data.samples import Conversations, Prompts
from framework.tasks.language.processing.chat_template import TRANSCRIPT, USUAL_DATE, TemplateError, with_tags
from framework.tasks.language.processing.processor import ChatProcessor, Reasoning
from framework.tasks.language.processing.text_format import TextFormat, checkpoint_stops

_COCO_CAPTIONS = re.compile(r"captions_(\w+20\d\d)\.json(\.gz)?")


@dataclass(kw_only=True, eq=False)
class Chat(TokenBuilder, FromTables):
    """Reads conversations, instructions, or prompts with completions, with or without images.

    The model's chat template is applied, and the assistant's tokens are scored.

    Args:
        train: The file of the training split.
        val: The file of the validation split.
        test: The file of the test split.
        folds: The number of folds for cross-validation. The validation split is then one of them.
        fold: The fold that is the validation split, counted from 0.
        images: The folder from which the paths of images start. By default it is the file's own folder.
        columns: The column that plays each role, such as `{prompt: question}`. `null` ignores a role.
        quotes: Whether quotation marks enclose cells in a CSV file. Set it only if the file can be read both ways.
        template: A chat template in place of the model's: a `.jinja` file, its text, or `transcript`. An empty text
            turns it off.
        system: The system prompt of conversations that have none.
        prompt_prefix: Text that is put before each of the user's turns.
        prompt_suffix: Text that is put after each of the user's turns.
        date: The day that the chat template is told, so that the result does not depend on the clock.
        template_options: The chat template's own variables, such as `{reasoning_effort: low}`.
        reasoning: What happens to the reasoning of the last answer. `keep` scores it, `drop` leaves it out, and
            `template` lets the chat template decide.
        thinks: Whether prompts ask for reasoning. By default they do if at least half of the training rows have some.
        source_language: The tokenizer's code for the language of the prompts, for a translator between many languages.
        target_language: The tokenizer's code for the language of the answers.
        allow_unknown_tokens: Whether to accept a split in which many answers have characters that the tokenizer lacks.
        image_processor: Turns each image into a tensor, for a model that is joined to an image encoder.
        image_options: Changes to a pretrained model's own image processor, such as `{do_image_splitting: false}`.
        add_special_tokens: Whether a text for a vision-language model starts with the BOS token where its processor
            adds one.
    """

    train: str | None
    val: str | None = None
    test: str | None = None
    folds: FoldCount = None
    fold: FoldNumber = None
    images: str | None = None
    columns: Named = field(default_factory=dict)
    quotes: bool | None = None
    template: str | None = None
    system: str | None = None
    prompt_prefix: str = ""
    prompt_suffix: str = ""
    date: str = USUAL_DATE
    template_options: dict[str, Any] | None = None
    reasoning: Reasoning = "keep"
    thinks: bool | None = None
    source_language: str | None = None
    target_language: str | None = None
    allow_unknown_tokens: bool = False
    image_processor: ImageProcessor | dict[str, Any] | None = None
    image_options: dict[str, Any] | None = None
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            datetime.date.fromisoformat(self.date)
        except ValueError:
            raise ValueError(f"date should be a day such as {USUAL_DATE}, not {self.date!r:.40}.") from None
        if self.image_options and not self._needs.get("own_images"):
            raise ValueError("image_options is for a pretrained model's own processor. Use image_processor.")
        if self.image_processor and not self._needs.get("image_tokens"):
            raise ValueError("image_processor is for a model with an image_encoder. For others, use image_options.")
        self._images: ImageProcessor | None = None
        if self._needs.get("image_tokens"):
            self._images = _image_processor(self.image_processor or {})
            self._images.configure(self.model_needs.get("image", {}))

    def prepare_data(self) -> None:
        template = [self.template] if self._names_template_file else []
        names = [*(getattr(self, split) or self.train for split in self.needed_splits), *template]
        copies.fetch(self.data_dir, self.root, *map(str, filter(None, names)))
        try:
            if self._needs.get("own_images") and self._checker.encoder.source in (None, TRANSCRIPT):
                raise SettingError("dataset.template", "a vision-language model needs one that writes its image token.")
            self._checker.format.check_languages()
            self._check_template_options()
            self._checker.stop_ids  # noqa: B018
        except TemplateError as error:
            remedy = "Name a .jinja file that ends each answer with a special token, or 'transcript'."
            raise SettingError("dataset.template", f"{error}.\n{remedy}") from None
        except ValueError as error:
            raise SettingError("dataset", str(error)) from None
        problems = Problems("the conversations")
        self._tables = {name: self._cache.prepare(self._sources[name], problems) for name in self._source_splits}
        for name in () if self._reads_prompts_alone else self._tables:
            self._check_answers(name, problems)
        for rows in self._splits.values() if self._reads_prompts_alone else ():
            self._check_prompts(rows, problems)
        problems.raise_if_any(self._problems_file)
        self._check_splits()
        self.processor  # noqa: B018 - This finds the characters, for the other ranks.

    def load(self, split: str) -> Conversations | Prompts | None:
        if not (rows := self._split(split)):
            return None
        arguments = rows, self._sources[self._source_split(split)].images, self.processor
        if self.run_type == "predict" or rows.column("answer").null_count:
            return Prompts(*arguments)
        return Conversations(*arguments, self.augments(split))

    @cached_property
    def processor(self) -> ChatProcessor:
        processor = self._processor(TextFormat(self._characters)) if self._by_characters else copy.copy(self._checker)
        processor.thinks = self._thinks
        return processor

    def info(self) -> dict[str, Any]:
        return super().info() | {"thinks": self._thinks, "scored_marks": self._scored_marks()} | self._answer_room()

    def split_shares(self) -> Shares:
        shares = super().split_shares()
        for name, rows in self._splits.items():
            own = self._cut_share(name, rows)
            if not self._by_characters:
                own |= notes.unknown_share(name, rows, self.allow_unknown_tokens)
            shares[name] = shares.get(name, {}) | own
        return shares

    def _cut_share(self, name: str, rows: Split) -> dict[str, float]:
        share = len(notes.rows_with("is_cut", rows)) / len(rows)
        return cut_share(name, share, *self._limit)

    @property
    def _limit(self) -> tuple[int, str, bool]:
        """The length at which rows are cut, its key, and whether the config has set it."""
        return self._length, "dataset.max_length", self.max_length is not None

    def _answer_room(self) -> dict[str, int]:
        """Tokens for all but the longest answers, with a margin. An answer to images must fit beside its prompt."""
        longest = pc.quantile(next(iter(self._tables.values())).columns["answer_length"], 0.99)[0].as_py() or 0
        room = 64 * math.ceil(1.25 * longest / 64)
        if positions := self._needs.get("positions"):
            room = min(room, positions // 2 if self._checker.reads_images else positions - 1)
        return {"answer_room": room}

    @property
    def _splits(self) -> dict[str, Split]:
        return {name: rows for name in self.needed_splits if (rows := self._split(name))}

    @cached_property
    def _thinks(self) -> bool | None:
        """Say whether prompts ask for reasoning. None leaves it to the template."""
        if self.thinks is not None or self.reasoning == "template":
            return self.thinks
        if isinstance(chosen := (self.template_options or {}).get("enable_thinking"), bool):
            return chosen
        share = pc.mean(next(iter(self._tables.values())).columns["has_reasoning"].cast("int8")).as_py()
        return None if share is None else bool(share >= 0.5)

    def _scored_marks(self) -> dict[str, int]:
        """The added tokens that the model is taught to generate."""
        numbers = pc.list_flatten(next(iter(self._tables.values())).columns["marks"]).unique().to_pylist()
        tokenizer, marks = self.processor.format.tokenizer, self.processor.encoder.marks
        unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id}
        return {marks[number]: number for number in sorted(numbers) if number not in unknown}

    def _check_template_options(self) -> None:
        template = self._checker.encoder.template
        for name in self.template_options or ():
            try:
                if template is None:
                    raise TemplateError("the model has no chat template")
                template.check_option(name)
            except TemplateError as error:
                raise SettingError(f"dataset.template_options.{name}", f"{error}.") from None

    def data_files(self) -> list[Any]:
        files: list[Any] = [path for name in self._source_splits for path in self._sources[name].files]
        for name, table in self._tables.items():
            if len(images := pc.list_flatten(table.columns["images"])):
                paths = pc.struct_field(images, "path").unique().drop_null().to_pylist()
                files.append(Listed(self._sources[name].images, paths))
        return [*files, self._path(self.template or "")] if self._names_template_file else files

    def reading_notes(self) -> list[str]:
        columns = {column_note(table.layout, table.layout.columns) for table in self._tables.values()}
        notes = [f"Columns: {note}" for note in sorted(columns)]
        if not self.processor.encoder.template and not self.processor.encoder.seq2seq:
            notes.append("The model has no chat template, so each completion follows its prompt as it is.")
        return notes

    @cached_property
    def _checker(self) -> ChatProcessor:
        """A character is one token whether or not it is known, so rows can be measured before any is."""
        if self._by_characters:
            return self._processor(TextFormat([]))
        named = {"src_lang": self.source_language, "tgt_lang": self.target_language}
        languages = {name: code for name, code in named.items() if code}
        return self._processor(
            TextFormat(self._tokenizer_name, self._needs.get("own_images", False), self.image_options, languages)
        )

    def _processor(self, format: TextFormat) -> ChatProcessor:
        kinds = {name: self._needs[name] for name in ("seq2seq", "own_images", "image_tokens") if name in self._needs}
        texts = self._template, self.system, self.prompt_prefix, self.prompt_suffix
        return ChatProcessor(
            format,
            self._length,
            *texts,
            image_processor=self._images,
            date=self.date,
            template_options=self.template_options,
            reasoning=self.reasoning,
            checkpoint_stops=checkpoint_stops(self._needs["tokenizer"]) if self._needs.get("is_pretrained") else [],
            add_special_tokens=self.add_special_tokens and self._needs.get("own_images", False),
            cuts_prompts=self.max_length is not None,
            **kinds,
        )

    @property
    def _names_template_file(self) -> bool:
        return self.template not in (None, "", "transcript") and "{" not in str(self.template)

    @cached_property
    def _template(self) -> str | None:
        if not self._names_template_file:
            return TRANSCRIPT if self.template == "transcript" else self.template
        try:
            return self._path(str(self.template)).read_text(encoding="utf-8-sig")
        except READ_ERRORS as error:
            problem = f"{self.template}: {reason_of(error)}. Name a .jinja file, or 'transcript'."
            raise SettingError("dataset.template", problem) from None

    def _find_characters(self) -> list[str]:
        table = self._training_table("tokenizer")

        def find() -> list[str]:
            found = set("".join(filter(None, (self.system, self.prompt_prefix, self.prompt_suffix, self._template))))
            for row in range(len(table)):
                turns = [*json.loads(table.cell("messages", row)), json.loads(table.cell("answer", row) or "{}")]
                found.update(*(turn.get("content", "") for turn in turns))
                if self.reasoning == "keep":
                    found.update(*(with_tags(turn).get("content", "") for turn in turns))
            return sorted(found.union("SystemUserAssistantTool\n" if self._template else ""))

        return list(self._cache.remembered(table, "characters", find))

    def sources(self) -> dict[str, Source]:
        checked = self._checker.export_arguments() | {"image_processor": None, "predicts": self._reads_prompts_alone}
        options = {"chat": full_digest(checked), "columns": self.columns, "quotes": self.quotes}
        return {split: self._source(self._path(name), options) for split in SPLITS if (name := getattr(self, split))}

    def _source(self, path: Path, options: dict[str, Any]) -> Source:
        columns, coco = self._columns(), _COCO_CAPTIONS.fullmatch(path.name)

        def read(layout: Layout, problems: Problems) -> Iterator[Any]:
            if coco:
                return columns.conversations(caption_records(path, coco[1], layout, problems), layout, problems)
            return columns.conversations(
                read_records(path, columns.score, self.quotes, layout, problems), layout, problems
            )

        beside = path.parent.parent if coco and path.parent.name == "annotations" else path.parent
        images = self._path(self.images) if self.images else beside
        return Source(str(path), read, [path], images, images, options)

    @property
    def _reads_prompts_alone(self) -> bool:
        return self.run_type == "predict"

    def _columns(self) -> ChatColumns:
        return ChatColumns(self.columns, self._checker.reads_images)

    def _path(self, name: str) -> Path:
        return copies.local_path(self.data_dir, self.root, name)

    @cached_property
    def _cache(self) -> ChatCache:
        max_value = self._images and self._images.max_value
        return ChatCache(self.data_dir, self._checker, self._reads_prompts_alone, max_value or None)

    def _check_answers(self, source_split: str, problems: Problems) -> None:
        """A split other than train may have none at all."""
        table = self._tables[source_split]
        for name in (name for name in self.needed_splits if self._source_split(name) == source_split and len(table)):
            rows = self._split(name) or Split(table, np.zeros(len(table), bool))
            lacking = rows.rows[np.asarray(rows.column("answer").is_null(), bool)]
            is_held_out = source_split == "train" and not table.has("split")
            if len(lacking) == len(rows) and name != "train" and not is_held_out:
                continue
            if not table.layout.columns.keys() & {"messages", "completion"}:
                problems.add(
                    NO_ANSWER,
                    table.layout.origin.name,
                    f"no '{self.columns.get('completion') or 'completion'}', only {abridge(table.layout.unread)}",
                )
                return
            for row in lacking.tolist():
                problems.add(NO_ANSWER, table.place_of(row), "nothing in it would be scored")

    def _check_prompts(self, rows: Split, problems: Problems) -> None:
        if (positions := self._needs.get("positions")) and not self._needs.get("seq2seq"):
            for row in rows.rows[np.asarray(rows.column("length")) >= positions].tolist():
                problems.add(LONG_PROMPT, rows.table.place_of(row), f"it fills all {positions:,} positions")

    def _check_splits(self) -> None:
        for name, rows in self._splits.items():
            self._cut_share(name, rows)
            notes.tell_of_rows(name, rows, *self._limit[:2], self._by_characters)
        if self.run_type == "train" and "train" in self._splits:
            if self._checker.reads_images:
                notes.check_images_are_read(self._tables["train"], bool(self.columns.keys() & {"image", "images"}))
            notes.check_division(self._tables["train"], self._divided, self._shares)


def _image_processor(given: ImageProcessor | dict[str, Any]) -> ImageProcessor:
    """Most chat models have none, so the option `chat` names no `_target_` for it, as other datasets do."""
    if isinstance(given, ImageProcessor):
        return given
    spec = {"_target_": "framework.data.ImageProcessor", **given}
    built: ImageProcessor = Component("dataset.image_processor", spec, SettingError).build({})
    return built
