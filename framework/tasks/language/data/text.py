"""Files of plain text, for a model that learns to go on with them."""

import os
import re
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.config.run_hash import full_digest
from framework.config.tree import as_list
from framework.data.annotations.cache import stamp
from framework.data.annotations.columns import BAD_CELL
from framework.data.annotations.splitting import fractions_for
from framework.data.builder import SPLITS, Fraction
from framework.data.checks.passages import PASSAGE, Overlap, repeated_passages
from framework.data.checks.problems import Origin, Problems
from framework.data.checks.shares import Shares, overlap_share
from framework.data.folds import SplitBy
from framework.data.formats.cells import as_text, folded
from framework.data.formats.layout import Layout
from framework.data.formats.records import (
    NOT_UTF8,
    READ_ERRORS,
    UNREADABLE,
    kind_of,
    open_text,
    read_records,
    reason_of,
)
from framework.data.patterns import matching_files, taken_in
from framework.data.remote import copies
from framework.errors import DataError, SettingError, abridge
from framework.tasks.language.data.builder import TokenBuilder
from framework.tasks.language.data.text_layout import spans_of, write_by_content
from framework.tasks.language.processing.processor import ChatProcessor
from framework.tasks.language.processing.text_format import TextFormat
from framework.utils.console import log
from framework.utils.files import read_json, replacing, write_json

Files = str | list[str]

_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_BLOCK = 2**18  # Characters that are tokenized at once.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)  # No tokenizer joins what stands on the two sides of it.


@dataclass(kw_only=True, eq=False)
class Text(TokenBuilder):
    """Reads plain text. Each file, or each row of a table, is a document.

    The documents are joined by end marks, and cut into windows of `max_length` tokens.

    Args:
        train: The training text: a file, a folder, a pattern, or a list of those.
        val: The validation text.
        test: The test text.
        column: The column that holds the text, in a table.
        test_fraction: The share of the training samples that is held out for testing, if no other split is given.
        split_by: With `content`, documents are ordered by their hashes before the end is held out. With `id`, they keep
            the order of their files.
        check_overlap: Whether to refuse a held-out split of which over half is also in the training split.
    """

    train: Files | None
    val: Files | None = None
    test: Files | None = None
    column: str = "text"
    test_fraction: Fraction = 0.0
    split_by: SplitBy = "content"
    check_overlap: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._needs.get("seq2seq"):
            raise ValueError("plain text is for a causal model. Give a seq2seq model pairs, with dataset=chat.")

    def prepare_data(self) -> None:
        # Which files are trained on depends on those that the other splits name.
        splits = SPLITS if "train" in self._source_splits else self._source_splits
        copies.fetch(self.data_dir, self.root, *(name for split in splits for name in self._names(split)))
        for source_split in self._source_splits:
            if not (self._tokens_file(source_split).exists() and self._spans_file(source_split).exists()):
                log.info(f"Tokenizing {abridge(self._files(source_split), 3)}")
                self._tokenize(source_split)

    def load(self, split: str) -> "Windows | Openings | None":
        if (windows := self._windows(split)) is None:
            return None
        return windows.prompts if self.run_type == "predict" else windows

    def split_shares(self) -> Shares:
        if "train" not in self._source_splits or not (train := self._windows("train")):
            return {}
        shares = {}
        for split in (split for split in self.needed_splits if split != "train"):
            is_train = self._source_split(split) != "train" and set(self._files(split)) == set(self._files("train"))
            if (own := self._windows(split)) and not is_train:
                share, start = self._overlap(own, train)
                example = f"the passage {self.processor.decode(own.tokens[start : start + PASSAGE].tolist())!r:.80}"
                shares[split] = overlap_share(
                    split, share, example, f"dataset.{self._source_split(split)}", self.check_overlap
                )
        return shares

    @cached_property
    def processor(self) -> ChatProcessor:
        source = self._characters if self._by_characters else self._tokenizer_name
        return ChatProcessor(TextFormat(source), self._length, continues=True)

    def data_files(self) -> list[Path]:
        return [path for source_split in self._source_splits for path in self._files(source_split)]

    def reading_notes(self) -> list[str]:
        tokens = sum(self._tokens_file(source_split).stat().st_size // 4 for source_split in self._source_splits)
        kinds = f"{len(self._characters)} distinct characters" if self._by_characters else f"by {self._tokenizer_name}"
        return [f"Tokens: {tokens:,}, {kinds}, in windows of {self._length:,}."]

    def _names(self, split: str) -> list[str]:
        return as_list(getattr(self, split))

    def _source_split(self, split: str) -> str:
        return split if self._names(split) else "train"

    @property
    def _source_splits(self) -> list[str]:
        return list(filter(self._names, dict.fromkeys(map(self._source_split, self.needed_splits))))

    def _files(self, split: str) -> list[Path]:
        files: list[Path] = []
        for name in self._names(split):
            path = copies.local_path(self.data_dir, self.root, name)
            if not (found := matching_files(path, sorted)):
                raise SettingError(f"dataset.{split}", f"there is no file at {path}. Check it, and dataset.root.")
            files += found
        if split == "train":
            named = {name: list(map(os.path.realpath, self._files(name))) for name in SPLITS[1:] if self._names(name)}
            taken = taken_in(list(map(os.path.realpath, files)), named)
            files = [file for file in files if os.path.realpath(file) not in taken]
        return list(dict.fromkeys(files))

    def _fractions(self, source_split: str) -> dict[str, float]:
        """What is held out of the files of `source_split`."""
        named = [split for split in SPLITS if self._names(split)]
        return fractions_for(named, self.val_fraction, self.test_fraction) if source_split == "train" else {}

    def _windows(self, split: str) -> "Windows | None":
        if not self._names(source_split := self._source_split(split)):
            return None
        if not (spans := read_json(self._spans_file(source_split))):
            raise DataError(
                f"{abridge(self._files(source_split), 3)} was not prepared, or has changed since. Start again."
            )
        span = range(*spans.get(split if source_split == "train" else "train", (0, 0)))
        return Windows(self._tokens_file(source_split), span, self._length, self.processor) if len(span) > 1 else None

    def _overlap(self, held_out: "Windows", train: "Windows") -> Overlap:
        name = full_digest([[own.path.name, own.span.start, own.span.stop] for own in (held_out, train)])[:24]
        if not (path := train.path.with_name(f"{name}.overlap.json")).exists():
            write_json(path, repeated_passages(held_out.tokens, train.tokens)._asdict())
        return Overlap(**read_json(path))

    def _cached(self, split: str, about: Any, suffix: str) -> Path:
        name = full_digest([self.column, list(map(stamp, self._files(split))), about])[:24]
        return Path(self.data_dir) / "texts" / f"{name}{suffix}"

    def _tokens_file(self, source_split: str) -> Path:
        layout = self._fractions(source_split) if self._is_rearranged(source_split) else None
        return self._cached(source_split, [self._tokenizer_digest, layout], ".int32")

    def _spans_file(self, source_split: str) -> Path:
        return self._tokens_file(source_split).with_suffix(f".{full_digest(self._fractions(source_split))[:12]}.json")

    def _is_rearranged(self, source_split: str) -> bool:
        return self.split_by == "content" and any(self._fractions(source_split).values())

    @cached_property
    def _tokenizer_digest(self) -> str:
        return full_digest(self.processor.format.files)

    def _find_characters(self) -> list[str]:
        if not (path := self._cached("train", "characters", ".json")).exists():
            found = {character for block in self._blocks("train") if block for character in set(block)}
            write_json(path, {"characters": sorted(found)})
        return list(read_json(path)["characters"])

    def _tokenize(self, source_split: str) -> None:
        path, stop_ids, fractions = (
            self._tokens_file(source_split),
            self.processor.stop_ids,
            self._fractions(source_split),
        )
        with replacing(path) as partial, partial.open("wb") as file:
            if self._is_rearranged(source_split):
                with tempfile.TemporaryFile(dir=path.parent) as unordered:
                    ends = self._write_documents(source_split, unordered, [])
                    spans = write_by_content(file, np.memmap(unordered, "<i4", "r"), ends, stop_ids, fractions)
            else:
                spans = spans_of(self._write_documents(source_split, file, stop_ids)[-1], fractions)
        write_json(self._spans_file(source_split), spans)

    def _write_documents(self, source_split: str, file: IO[bytes], between: list[int]) -> Sequence[int]:
        """Return where each one ends."""
        encoder, is_new, ends = self.processor.encoder, True, array("q")
        for block in self._blocks(source_split):
            if block is None:
                if not is_new:
                    ends.append(file.tell() // 4)
                is_new = True
                continue
            ids = encoder.opening(block) if is_new else encoder.backend.encode(block, add_special_tokens=False).ids
            file.write(np.array(between + ids if is_new and ends else ids, "<i4").tobytes())
            is_new = False
        if file.tell() < 8:
            raise DataError(
                f"dataset.{source_split}: {abridge(self._files(source_split), 3)} has no text to learn from."
            )
        file.flush()
        return ends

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
    if rest:
        yield rest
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

    @property
    def tokens(self) -> Any:
        return self._tokens[self.span.start : self.span.stop]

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
