"""Texts without labels, cut into pieces that fit a model, in which each reading hides other tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import Field
from torch.utils.data import Dataset

from framework.config.run_hash import full_digest
from framework.contracts import Sample
from framework.data.annotations.prepared import PreparedTable, Split, in_chunks, write_batches
from framework.data.annotations.rows import Source
from framework.data.checks.problems import PLACES_A_PART, Origin, Problems
from framework.data.datasets.rows import RowSamples
from framework.data.datasets.windowed_rows import WindowedRows
from framework.data.formats.layout import Layout, Records
from framework.data.formats.parquet import parts_of
from framework.data.loading.lengths import Lengths
from framework.data.patterns import matching_files
from framework.tasks.masked_language.plain_text import text_records
from framework.tasks.masked_language.task import MaskFilling
from framework.utils.files import replacing

_ROWS_TRIED = 100
_FILLED = 0.9  # A piece aims at this share of a window, which leaves room to cut between two words.
# A piece that is not its whole row has its own text, or each one would have to read a whole book.
_PIECES = pa.schema({"row": pa.int64(), "start": pa.int64(), "length": pa.int64(), "text": pa.large_string()})


@dataclass(kw_only=True, eq=False)
class MaskedTexts(WindowedRows):
    """Reads plain text or a table's column `text`, for a masked language model. No text is cut off.

    Args:
        task: The task, which hides tokens and reads the model's guesses.
        train: The training texts: a file, a folder or a pattern.
        mask_probability: The share of a text's tokens that is hidden. At least one always is.
    """

    task: Any = field(default_factory=MaskFilling)
    mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        self._names["text"] = "text"  # `records` has found the column already.

    def records(self, path: Path, layout: Layout, problems: Problems) -> Records:
        if (files := _files_at(path)) == [path]:
            yield from text_records(path, self.columns.get("text"), layout, problems)
            return
        layout.origin = Origin(str(path), parts=(origins := list[list[str]]()))
        for number, file in enumerate(files):
            own = Layout(Origin(str(file)))
            origins.append([str(file), "line"])
            for place, record in text_records(file, self.columns.get("text"), own, problems):
                origins[-1][1] = own.origin.unit
                yield number * PLACES_A_PART + place, {name: cell for name, cell in record.items() if name != "id"}

    def prepare_data(self) -> None:
        self.task.check_tokenizer()
        super().prepare_data()
        for table in self._tables.values():
            if not (path := self._pieces_file(table)).exists():
                chunks = in_chunks(self._pieces_of(table), lambda piece: piece["length"])
                batches = (pa.RecordBatch.from_pylist(chunk, _PIECES) for chunk in chunks)
                with replacing(path) as partial:
                    write_batches(partial, batches, table.layout, _PIECES)

    def load(self, split: str) -> "RowSamples | Pieces | None":  # type: ignore[override]
        if not (texts := super().load(split)):
            return None
        tried = range(min(len(texts), _ROWS_TRIED)) if self.run_type == "predict" else ()
        if 2 * sum(self.task.has_masks(texts.read(row)["text"]) for row in tried) > len(tried):
            texts.has_targets = False  # The user has put masks into them, to have those filled.
            return texts
        return Pieces(texts, PreparedTable(self._pieces_file(texts.split.table)), self.mask_probability)

    def reading_notes(self) -> list[str]:
        texts = sum(map(len, self._tables.values()))
        pieces = sum(len(PreparedTable(self._pieces_file(table))) for table in self._tables.values())
        return [f"Texts: {texts:,}, in {pieces:,} samples of up to {self.text_processor.max_length:,} tokens."]

    def sample_as_text(self, batch: Mapping[Any, Any]) -> list[tuple[str, str]]:
        shown: list[tuple[str, str]] = self.task.as_text(batch)
        return shown

    def _source(self, split: str) -> Source:
        source = super()._source(split)
        options = source.options | {"column": self.columns.get("text")}
        return replace(source, files=_files_at(source.files[0]), options=options)

    def _pieces_file(self, table: PreparedTable) -> Path:
        return table.path.with_suffix(f".{self._tokenizer_digest}.pieces")

    @cached_property
    def _tokenizer_digest(self) -> str:
        return full_digest([self.text_processor.export_arguments()["tokenizer"], self._room])[:12]

    @cached_property
    def _room(self) -> int:
        """The number of a text's own tokens that a window holds."""
        (window,) = self.text_processor.cut(tokens := self.text_processor.tokens("a"))
        return self.text_processor.max_length - len(window["input_ids"]) + len(tokens)

    def _pieces_of(self, table: PreparedTable) -> Iterator[dict[str, Any]]:
        for row, sample in enumerate(RowSamples(Split(table), self._task, Path(), {}, False).without_files()):
            for start, end in self._pieces(text := sample["text"]):
                own = text[start:end] if end - start < len(text) else None
                yield {"row": row, "start": start, "length": end - start, "text": own}

    def _pieces(self, text: str, start: int = 0) -> Iterator[tuple[int, int]]:
        """Yield the characters of each piece. They are about equally long, and each fits when it is tokenized alone."""
        tokens = self.text_processor.tokens(text) if len(text.encode()) >= self._room else []
        count, cuts = -(-len(tokens) // int(_FILLED * self._room)), {0, len(text)}
        for number in range(1, count if len(tokens) > self._room else 1):
            aim = number * len(tokens) // count
            near = range(aim, max(0, aim - int((1 - _FILLED) * self._room) - 1), -1)
            cuts.add(tokens[next((own for own in near if tokens[own - 1].end < tokens[own].start), aim) - 1].end)
        for first, last in pairwise(sorted(cuts)):
            yield from self._pieces(text[first:last], start + first) if len(cuts) > 2 else [(start, start + last)]


def _files_at(path: Path) -> list[Path]:
    """A folder of Parquet files is one table, and a path that names nothing is left for its reader to report."""
    return [path] if path.is_dir() and parts_of(path) else matching_files(path, sorted) or [path]


@dataclass
class Pieces(Dataset[dict[str, Any]]):
    """The pieces of one text lie in one split. The reader seeds each sample, and so decides which tokens it hides."""

    texts: RowSamples
    table: PreparedTable  # It has the pieces of all splits.
    mask_probability: float

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> dict[str, Any]:
        identity, start = self.texts.split.table.id_of(self._cell("row", index)), self._cell("start", index)
        item = self.texts.task.own.hide(self.sample(index)["text"], self.mask_probability)
        return {**item, "id": f"{identity}:{start}" if start else identity}

    def sample(self, index: int) -> Sample:
        if (text := self._cell("text", index)) is not None:
            return {"text": text}
        return self.texts.read(int(np.searchsorted(self.texts.split.rows, self._cell("row", index))))

    @property
    def lengths(self) -> Lengths:
        return Lengths(lambda index: self._cell("length", index))

    def _cell(self, column: str, index: int) -> Any:
        return self.table.cell(column, int(self._chosen[index]))

    @cached_property
    def _chosen(self) -> Any:
        return np.flatnonzero(np.isin(self.table.columns["row"].to_numpy(), self.texts.split.rows))
