"""Files of pairs, triplets or scored pairs of texts."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from framework.contracts import Batch
from framework.data.annotations.contents import connected, is_in_long_chain
from framework.data.annotations.prepared import PreparedTable, Split
from framework.data.annotations.rows import AnnotatedRow, Source
from framework.data.builder import Needs
from framework.data.checks.problems import Kind, Problems
from framework.data.checks.repeats import hashed, joined
from framework.data.checks.shares import Shares
from framework.data.column_values import BAD_ROW
from framework.data.datasets.rows import Rows, RowSamples
from framework.data.formats.cells import folded
from framework.data.formats.layout import Layout, Records
from framework.data.formats.records import read_records
from framework.data.processors.text import TextProcessor
from framework.data.processors.tokenizers import Pretrained
from framework.errors import SettingError, abridge, suggest
from framework.tasks.embedding.columns import ROLES, Roles, known_among, plain, roles_of
from framework.tasks.embedding.task import Embedding, comparable
from framework.utils.seeding import mix

UNCLEAR_COLUMNS = Kind("Columns whose meaning is unclear", "Rename them, or name them in dataset.columns.")
_MEASURED = 500  # The rows of a split from which the share of cut texts is estimated.


@dataclass(kw_only=True, eq=False)
class TextPairs(Rows):
    """Reads pairs of texts that belong together, with any number of hard negatives, or pairs with a score.

    Args:
        train: The training file. A column `split` may assign its rows to train, val and test.
        val: The validation file. Without one, about `val_fraction` of the training rows are held out.
        test: The test file. If `train` is the only file, about `test_fraction` of its rows are held out.
        root: The folder or URL from which these paths start.
        columns: For `text`, `text_pair`, `negatives`, `score`, `id` or `split`, its name in the files, where that is no
            usual one. `null` ignores a column.
        max_negatives: The most hard negatives that are taken from a row, from its first on. By default all are.
        max_length: The number of tokens at which a text is cut. By default it is the model's own limit.
        prompts: The texts that are put before a `query` and a `document`, in place of the model's own.
        buckets: The lengths to which a micro-batch is padded. `auto` suits the device, and `null` pads to the longest
            text.
        quotes: Whether quotation marks enclose cells in CSV and TSV. By default the file shows it.
        val_fraction: The share of rows that is held out for validation.
        test_fraction: The share of rows that is held out for the test.
        folds: The number of folds, for cross-validation.
        fold: The fold that validates, from 0.
        split_by: With `content`, rows that share a text stay in one split. With `id`, only copies of a pair do.
        check_overlap: Whether to refuse a held-out file of whose pairs many are also in the training file.
        model_needs: How the model reads its texts, which Lockstep fills in.
        data_dir: The folder for prepared data, which Lockstep fills in.
    """

    task: Any = field(init=False)
    files: None = field(init=False, default=None)
    max_negatives: NonNegativeInt | None = None
    max_length: Annotated[int, Field(ge=3)] | None = None
    prompts: dict[str, str] | None = None
    buckets: Sequence[PositiveInt] | Literal["auto"] | None = "auto"
    quotes: bool | None = None
    model_needs: Needs = field(default_factory=dict)

    def __post_init__(self) -> None:
        if unknown := sorted(self.columns.keys() - {*ROLES, "id", "split"}):
            raise ValueError(f"columns has no role '{unknown[0]}'. {suggest(unknown[0], [*ROLES, 'id', 'split'])}")
        wanted = self.model_needs.get("text", {})
        tokenizer = _lowercasing(wanted["tokenizer"]) if wanted.get("lowercase") else None
        self._processor = TextProcessor(tokenizer, self.max_length or wanted.get("usual_length"), self.buckets)
        self._processor.configure(wanted)
        prompts = wanted.get("prompts", {}) | (self.prompts or {})
        self.task = Embedding(prompts, wanted.get("default_prompt"))
        self.task.processor = self._processor
        # `records` yields each role under its own name.
        self._given = self.columns
        self.columns = {role: name for role, name in self._given.items() if role not in ROLES}
        super().__post_init__()

    def prepare_data(self) -> None:
        if self._processor.lacks_words:
            raise SettingError("model.name", "must name a model that has a tokenizer, from which the texts are read.")
        self._processor.fetch()
        super().prepare_data()

    def processors(self) -> dict[str, Any]:
        return {"text": self._processor}

    def sources(self) -> dict[str, Source]:
        read_with = {"given": self._given, "max_negatives": self.max_negatives, "quotes": self.quotes}
        return {name: replace(own, options=own.options | read_with) for name, own in super().sources().items()}

    def records(self, path: Path, layout: Layout, problems: Problems) -> Records:
        found: dict[tuple[str, ...], Roles] = {}  # The rows of JSON may differ in their names.
        scores, widest, first = set[float](), 0, None
        is_trained_on = "train" in self._sources and path in self._sources["train"].files
        for place, record in read_records(path, partial(known_among, given=self._given), self.quotes, layout, problems):
            if all(cell in (None, "") for cell in record.values()):
                continue
            try:
                if tuple(record) not in found:
                    found[tuple(record)] = roles_of(record, self._given, is_trained_on)
                roles = found[tuple(record)]
                if roles.score and record[roles.score] in (None, "") and not is_trained_on:
                    roles = roles._replace(score=None)
                first = first or roles
                if first.score and not roles.score:
                    raise ValueError(f"it has no '{first.score}', and the first row has one")
                if roles.score and not first.score:
                    raise ValueError(f"it has a '{roles.score}', and the first row has none")
                samples = list(roles.samples(record, layout.separator))
            except ValueError as error:
                problems.add(BAD_ROW if found else UNCLEAR_COLUMNS, layout.origin.at(place), str(error))
                if not found:
                    return
                continue
            for number, sample in enumerate(samples):
                if "negatives" in sample:
                    sample["negatives"] = sample["negatives"][: self.max_negatives]
                    widest = max(widest, len(sample["negatives"]))
                if sample.get("score") is not None and len(scores) < 5:
                    scores.add(sample["score"])
                yield place, self._with_id_and_split(sample, record, number)
        if found:
            roles = next(iter(found.values()))
            layout.columns = {role: [name] for role, name in roles._asdict().items() if isinstance(name, str)}
            layout.columns["negatives"] = [str(number) for number in range(widest)]
            if roles.score and scores <= {-1} and not is_trained_on:
                layout.columns["score"] = []  # A test file withholds them with empty cells, or as GLUE does with -1.
            if plain(roles.score) == "label" and "score" not in self._given and scores - {-1} == {0, 1, 2}:
                problems.add(
                    UNCLEAR_COLUMNS,
                    str(path),
                    f"'{roles.score}' is 0, 1 or 2, which may be classes, as in NLI. If a higher one means more alike, "
                    f"set dataset.columns.score={roles.score}",
                )

    def learn(self, rows: RowSamples) -> dict[str, Any]:
        if not rows.split.table.layout.columns.get("score"):
            return {}
        scores = {sample["score"] for sample in rows.without_files()}
        if self.run_type == "train" and len(scores) == 1:
            problem = f"every training pair has the score {min(scores):g}, so their order teaches nothing."
            remedy = "If the texts of every row belong together, set dataset.columns.score=null."
            raise SettingError("dataset.train", f"{problem} {remedy}")
        self.task.score_range = [min(scores), max(scores)]
        return {"score_range": self.task.score_range}

    def make_task(self, info: dict[str, Any]) -> Embedding:
        task: Embedding = self.task
        task.score_range = info.get("score_range")
        return task

    def split_shares(self) -> Shares:
        shares = super().split_shares()
        for name, own in shares.items():
            if rows := self._split(name):
                samples = self._samples(self._source_split(name), rows)
                chosen = range(0, len(samples), -(-len(samples) // _MEASURED))
                if share := np.mean([self.task.cuts(samples.read(index)) for index in chosen]):
                    own["cut_share"] = float(share)
        return shares

    def reading_notes(self) -> list[str]:
        readings = {_reading(self._samples(name, Split(own))): name for name, own in reversed(self._tables.items())}
        notes = [f"The rows of {name} are {reading}." for reading, name in reversed(readings.items())]
        if prompts := [f"{name} {text!r}" for name, text in self.task.prompts.items() if text]:
            notes.append(f"The prompts are {abridge(prompts)} (dataset.prompts).")
        return notes

    def sample_as_text(self, batch: Batch) -> list[tuple[str, str]]:
        texts = batch["texts"][0]
        tokens = [count for key in ("text_mask", "pair_mask") if key in batch for count in batch[key].sum(1).tolist()]
        names = ["text", "text_pair", *(f"negative {number}" for number in range(1, len(texts) - 1))]
        shown = [
            (name, f"{text!r:.300} ({count} tokens)") for name, text, count in zip(names, texts, tokens, strict=False)
        ]
        return shown + [("score", f"{float(score):g}") for score in batch.get("targets", {}).get("scores", ())]

    def _with_id_and_split(self, sample: dict[str, Any], record: Mapping[str, Any], number: int) -> dict[str, Any]:
        """A row's further positives get ids such as `7/2`."""
        cells = {folded(str(name)): cell for name, cell in record.items()}
        for role in self._names.keys() & {"id", "split"}:
            if (name := folded(self._names[role])) in cells:
                sample[name] = f"{cells[name]}/{number + 1}" if number and role == "id" else cells[name]
        return sample

    def _row(self, place: int, identity: str | int, cells: dict[str, Any], split: str | None) -> AnnotatedRow:
        """A copy is a row with the same two texts. One text in several pairs is usual."""
        row = super()._row(place, identity, cells, split)
        return row._replace(text=cells["text"], text_pair=cells.get("text_pair"))

    def _groups_by_content(self, table: PreparedTable) -> Any:
        """Rows that share a text stay together. Where that would chain too many, those stay with their first text."""
        if not table.has("text_pair"):
            return super()._groups_by_content(table)
        first, second = (hashed(_folded_texts(table, name)) for name in ("text", "text_pair"))
        columns = table.layout.columns
        are_alike = "score" in columns and not Roles(columns["text"][0], columns["text_pair"][0], [], None).has_queries
        is_mirrored = np.isin(joined([second, first]), joined([first, second]))
        alone = np.where(is_mirrored | are_alike, np.minimum(first, second), first)
        groups = connected(first, second)
        groups = np.where(is_in_long_chain(groups), alone, groups)
        # A large group's least hash is low, and would never be held out unless it were mixed again.
        return (mix(groups) >> np.uint64(1)).astype(np.int64)

    def _samples(self, source: str, rows: Split, augments: bool = False) -> RowSamples:
        return _PairSamples(rows, self._task, self._sources[source].images, self._media, augments)


class _PairSamples(RowSamples):
    @cached_property
    def has_targets(self) -> bool:
        """If a model learns from scores, two texts of one kind that come without a score are not known to match."""
        columns = self.split.table.layout.columns
        if not len(self) or "text_pair" not in columns:
            return False
        if "score" in columns:
            return bool(columns["score"])
        return bool(not self.task.own.score_range or columns["negatives"] or self.read(0)["prompt_name"])

    def sample(self, index: int) -> dict[str, Any]:
        """Ranks exchange rows of one width, so each sample has as many places for negatives as any of its file."""
        sample = super().sample(index)
        if "negatives" in sample:
            sample["score"] = sample["score"] if self.has_targets else math.nan
            sample["negatives"] += [None] * (
                len(self.split.table.layout.columns["negatives"]) - len(sample["negatives"])
            )
        return sample

    def cells_to_show(self, index: int) -> dict[str, Any]:
        return {name: cell for name, cell in self.read(index).items() if cell and name not in ("prompt_name", "score")}


def _lowercasing(name: str) -> dict[str, Any]:
    """Return the tokenizer as sentence-transformers changes it for a model with `do_lower_case`."""
    saved = Pretrained(name).saved
    definition = json.loads(saved["definition"])
    steps = [{"type": "Lowercase"}, *filter(None, [definition["normalizer"]])]
    return saved | {"definition": json.dumps(definition | {"normalizer": {"type": "Sequence", "normalizers": steps}})}


def _folded_texts(table: PreparedTable, name: str) -> Iterator[bytes]:
    for chunk in table.columns[name].chunks:
        yield from (comparable((text or "").casefold()) for text in chunk.to_pylist())


def _reading(samples: RowSamples) -> str:
    columns = samples.split.table.layout.columns
    if "text_pair" not in columns:
        return "single texts"
    pair = f"'{columns['text'][0]}' and '{columns['text_pair'][0]}'"
    if not samples.has_targets:
        return f"pairs of {pair}, with no scores"
    if "score" in columns:
        return f"pairs of {pair}, ordered by '{columns['score'][0]}'"
    count = len(columns["negatives"])
    negatives = {0: "", 1: ", with a hard negative"}.get(count, f", with up to {count} hard negatives")
    return f"matching pairs of {pair}{negatives}"
