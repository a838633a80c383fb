"""Files of plain text, for a model that learns to go on with them."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.config.run_hash import full_digest
from framework.config.tree import as_list
from framework.data.builder import SPLITS, Fraction
from framework.data.chat.builder import TokenBuilder
from framework.data.checks.problems import Origin, Problems
from framework.data.processors.chat import ChatProcessor
from framework.data.processors.text_format import TextFormat
from framework.data.remote import copies
from framework.data.tables.cache import stamp
from framework.data.tables.cells import as_text, folded
from framework.data.tables.columns import BAD_CELL
from framework.data.tables.records import NOT_UTF8, READ_ERRORS, UNREADABLE, kind_of, open_text, read_records, reason_of
from framework.data.tables.rows import Layout
from framework.data.tables.splitting import fractions_for
from framework.errors import DataError, SettingError, abridge
from framework.utils.console import log
from framework.utils.files import read_json, replacing, visible_files, write_json

Files = str | list[str]

_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_BLOCK = 2**18  # Characters that are tokenized at once.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)  # No tokenizer joins what stands on the two sides of it.


@dataclass(kw_only=True, eq=False)
class Text(TokenBuilder):
    """Each file, or each row of a table, is a document. They are joined by end marks, and cut into windows."""

    train: Files
    val: Files | None = None
    test: Files | None = None
    column: str = "text"
    test_fraction: Fraction = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._needs.get("seq2seq"):
            raise ValueError("plain text is for a causal model. Give a seq2seq model pairs, with dataset=chat.")

    def prepare_data(self) -> None:
        for home in self._homes:
            for name in self._names(home):
                copies.fetch(self.data_dir, self.root, name)
            if not (path := self._tokens_file(home)).exists():
                log.info(f"Tokenizing {abridge(self._files(home), 3)}")
                self._tokenize(home, path)

    def load(self, split: str) -> "Windows | Openings | None":
        if not (path := self._tokens_file(home := self._home_of(split))).exists():
            raise DataError(f"{abridge(self._files(home), 3)} was not prepared, or has changed since. Start again.")
        total = path.stat().st_size // 4
        span = self._parts(total).get(split) if home == "train" else range(total)
        if span is None or len(span) < 2:
            return None
        windows = Windows(path, span, self._length, self.processor)
        return windows.prompts if self.run_type == "predict" else windows

    @cached_property
    def processor(self) -> ChatProcessor:
        source = self._characters if self._by_characters else self._tokenizer_name
        return ChatProcessor(TextFormat(source), self._length, continues=True)

    def data_files(self) -> list[Path]:
        return [path for home in self._homes for path in self._files(home)]

    def _how_files_were_read(self) -> list[str]:
        tokens = sum(self._tokens_file(home).stat().st_size // 4 for home in self._homes)
        kinds = f"{len(self._characters)} distinct characters" if self._by_characters else f"by {self._tokenizer_name}"
        return [f"Tokens: {tokens:,}, {kinds}, in windows of {self._length:,}."]

    def _names(self, split: str) -> list[str]:
        return as_list(getattr(self, split))

    def _home_of(self, split: str) -> str:
        return split if self._names(split) else "train"

    @property
    def _homes(self) -> list[str]:
        return list(dict.fromkeys(map(self._home_of, self.needed_splits)))

    def _files(self, split: str) -> list[Path]:
        files: list[Path] = []
        for name in self._names(split):
            path = copies.local_path(self.data_dir, self.root, name)
            matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
            found = [file for own in matches for file in (sorted(visible_files(own)) if own.is_dir() else [own])]
            if not found:
                raise SettingError(f"dataset.{split}", f"there is no file at {path}. Check it, and dataset.root.")
            files += found
        return list(dict.fromkeys(files))

    def _parts(self, total: int) -> dict[str, range]:
        """The end of the text is held out, since neighbouring windows have much in common."""
        named = [split for split in SPLITS if self._names(split)]
        parts, left = {}, 1.0
        for name, fraction in reversed(fractions_for(named, self.val_fraction, self.test_fraction).items()):
            parts[name] = range(int(total * (left - fraction)), int(total * left))
            left -= fraction
        return parts | {"train": range(int(total * left))}

    def _cached(self, split: str, about: Any, suffix: str) -> Path:
        name = full_digest([self.column, list(map(stamp, self._files(split))), about])[:24]
        return Path(self.data_dir) / "texts" / f"{name}{suffix}"

    def _tokens_file(self, split: str) -> Path:
        return self._cached(split, self._tokenizer_digest, ".int32")

    @cached_property
    def _tokenizer_digest(self) -> str:
        return full_digest(self.processor.format.files)

    def _find_characters(self) -> list[str]:
        if not (path := self._cached("train", "characters", ".json")).exists():
            found = {character for block in self._blocks("train") if block for character in set(block)}
            write_json(path, {"characters": sorted(found)})
        return list(read_json(path)["characters"])

    def _tokenize(self, split: str, path: Path) -> None:
        encoder, is_new, documents = self.processor.encoder, True, 0
        with replacing(path) as partial, partial.open("wb") as file:
            for block in self._blocks(split):
                if block is None:
                    is_new = True
                    continue
                ids = encoder.opening(block) if is_new else encoder.backend.encode(block, add_special_tokens=False).ids
                file.write(np.array(self.processor.stop_ids * (is_new and documents > 0) + ids, "<i4").tobytes())
                documents, is_new = documents + is_new, False
            if file.tell() < 8:
                raise DataError(f"dataset.{split}: {abridge(self._files(split), 3)} has no text to learn from.")

    def _blocks(self, split: str) -> Iterator[str | None]:
        """Pieces of text, with None after each document."""
        problems = Problems("the texts")
        for path in self._files(split):
            try:
                yield from self._rows(path, problems) if kind_of(path) in _TABLES else _pieces(path)
            except READ_ERRORS as error:
                problems.add(NOT_UTF8 if type(error) is UnicodeDecodeError else UNREADABLE, str(path), reason_of(error))
        problems.raise_if_any(None)

    def _rows(self, path: Path, problems: Problems) -> Iterator[str | None]:
        wanted, layout = folded(self.column), Layout(Origin(str(path)))
        for place, record in read_records(path, lambda names: wanted in map(folded, names), None, layout, problems):
            try:
                if not (cells := [cell for name, cell in record.items() if folded(name) == wanted]):
                    raise ValueError(f"it has no '{self.column}' (dataset.column), only {abridge(record)}")
                yield from (text, None) if (text := as_text(cells[0])) else ()
            except ValueError as error:
                problems.add(BAD_CELL, layout.origin.at(place), str(error))


def _pieces(path: Path) -> Iterator[str | None]:
    with open_text(path) as file:
        rest = ""
        while block := file.read(_BLOCK):
            if "\0" in block:
                raise OSError("it is no text in UTF-8")
            text = rest + block
            end = gap.end() if len(block) == _BLOCK and (gap := _LAST_GAP.match(text)) else len(text)
            yield text[:end]
            rest = text[end:]
    yield from [rest] * bool(rest)
    yield None


@dataclass
class Windows(Dataset[dict[str, Any]]):
    """Each token of the span but its first is scored once."""

    path: Path
    span: range
    length: int
    processor: ChatProcessor

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __len__(self) -> int:
        return -(-(len(self.span) - 1) // self.length)

    def __getitem__(self, index: int) -> dict[str, Any]:
        own = self.span[index * self.length : (index + 1) * self.length + 1]
        ids = torch.from_numpy(self._tokens[own.start : own.stop].astype(np.int64))
        return {"id": index, "input_ids": ids[:-1], "targets": ids[1:]}

    @property
    def prompts(self) -> "Openings":
        return Openings(self)

    @cached_property
    def _tokens(self) -> Any:
        return np.memmap(self.path, "<i4", "r")


@dataclass
class Openings(Dataset[dict[str, Any]]):
    """The first half of each window, with the second as its reference."""

    windows: Windows

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        ids, processor = self.windows[index]["input_ids"].tolist(), self.processor
        opening, rest = ids[: -(-len(ids) // 2)], ids[-(-len(ids) // 2) :]
        about = {"id": index, "prompt": processor.decode(opening), "references": [processor.decode(rest)]}
        return about | processor.continuation(opening)

    @property
    def processor(self) -> ChatProcessor:
        return self.windows.processor

    @property
    def prompts(self) -> "Openings":
        return self
