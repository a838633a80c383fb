"""Questions about passages, divided so that no article or passage is on both sides."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from framework.config.run_hash import full_digest
from framework.data.annotations.contents import FEWEST_GROUPS, least_of_equals
from framework.data.annotations.prepared import PreparedTable, Split, subject_ids
from framework.data.annotations.rows import AnnotatedRow
from framework.data.builder import SPLITS
from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.checks.repeats import distinct, hashed
from framework.data.checks.shares import Shares, cut_share
from framework.data.column_values import BAD_ROW
from framework.data.datasets.rows import RowSamples
from framework.data.datasets.windowed_rows import WindowedRows
from framework.data.formats.cells import as_flag, as_text, folded
from framework.data.formats.layout import Layout, Records
from framework.data.patterns import matching_files
from framework.errors import SettingError, abridge
from framework.tasks.question_answering.answers import TEXT_COLUMNS, given_answers, located
from framework.tasks.question_answering.files import DelimitedPassages, question_records

MISPLACED = Kind(
    "Answers that are not where their rows say",
    "An answer is a part of its context, and its offset counts characters from 0. Without an offset, it is searched.",
)
_MOST_EXTRA_TOKENS = 2  # An answer may have more tokens within its passage than alone.


@dataclass(kw_only=True, eq=False)
class Questions(WindowedRows):
    """Reads questions, their passages and their answers from SQuAD's JSON, or from rows in any format of `Rows`.

    A split's file may be a pattern that matches one file, such as `train-v*.json`. Where rows are held out, those with
    the same `title` or the same passage stay together, unless `split_by` is `id`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        for split in SPLITS:
            setattr(self, split, self._only_match(split))

    def records(self, path: Path, layout: Layout, problems: Problems) -> Records:
        answered, passages = self._answered_splits(path), None
        for place, cells in self._questions(path, layout, problems):
            about = f" (id {cells['id']!s:.40})" if "id" in cells else ""
            try:
                context = self._context_of(cells)
                given = self._given(cells) if self._split_of(cells) in answered else None
            except ValueError as error:
                problems.add(BAD_ROW, layout.origin.at(place), f"{error}{about}")
                continue
            if given and context and layout.separator:
                passages = passages or DelimitedPassages(path, layout.separator)
                cells[self._key("context")] = context = passages.as_counted(context, given)
            try:
                cells.pop(self._key("answers"), None)
                if given is not None:  # Without a context, the row is reported for that.
                    cells[self._key("answers")] = located(given, context) if context.strip() else []
                yield place, cells
            except ValueError as error:
                problems.add(MISPLACED, layout.origin.at(place), f"{error}{about}")

    def learn(self, rows: RowSamples) -> Mapping[str, Any]:
        """A baseline keeps the usual limit on an answer's length, since the model has not learnt from these rows."""
        texts, has_unanswerable = set[str](), False
        for row in rows.without_files():
            texts |= {own["text"] for own in row.get("answers", ())}
            has_unanswerable |= row.get("answers") == []
        task = self.task
        if task.max_answer_length is None and self.run_type == "train":
            longest = max((len(self.text_processor.tokens(text)) for text in texts), default=0)
            task.max_answer_length = max(task.most_answer_tokens, longest + _MOST_EXTRA_TOKENS)
        if task.allow_no_answer is None:
            task.allow_no_answer = has_unanswerable
        return {"max_answer_length": task.most_answer_tokens, "allow_no_answer": task.allow_no_answer}

    def split_shares(self) -> Shares:
        shares = super().split_shares()
        for name in shares:
            if rows := self._split(name):
                questions = (row["question"] for row in self._samples(self._source_split(name), rows).without_files())
                share = sum(self.task.shortened(own) != own.strip() for own in questions) / len(rows)
                key, is_chosen = "dataset.task.max_question_length", self.task.max_question_length is not None
                shares[name] |= cut_share(name, share, self.task.most_question_tokens, key, is_chosen)
        return shares

    def reading_notes(self) -> list[str]:
        none = "It may also give none." if self.task.allow_no_answer else "It always gives one."
        notes = [f"The model's answers have up to {self.task.most_answer_tokens} tokens. {none}"]
        trained = self._split("train") if "train" in self.needed_splits else None
        for name in self.needed_splits:
            if trained and name != "train" and (rows := self._split(name)):
                share = np.isin(_subjects(rows, 0), _subjects(trained, 0)).mean()
                if share:
                    notes.append(f"{share:.1%} of the {name} split's questions are about passages of the train split.")
        return [*super().reading_notes(), *notes]

    def _only_match(self, split: str) -> str | None:
        name: str | None = getattr(self, split)
        if not name or "*" not in name or "://" in f"{self.root}/{name}":
            return name
        root = Path(self.root).expanduser()
        found = [str(own if Path(name).is_absolute() else own.relative_to(root)) for own in matching_files(root / name)]
        if len(found) > 1:
            raise SettingError(f"dataset.{split}", f"{name} matches {abridge(found)}. Name one of them.")
        return found[0] if found else name

    def _questions(self, path: Path, layout: Layout, problems: Problems) -> Records:
        if "*" in path.name and not path.exists():
            raise SettingError("dataset.root", f"{path.parent} has no file named like {path.name}.")
        return question_records(path, [*self._names.values(), *TEXT_COLUMNS], layout, problems)

    def _answered_splits(self, path: Path) -> set[str]:
        """Where no question has an answer, the answers are hidden, as in a challenge's test file."""
        answered = set[str]()
        for _, cells in self._questions(path, Layout(Origin(str(path))), Problems()):
            try:
                is_answered = as_flag(cells.get("is_impossible")) or self._given(cells | {"is_impossible": None})
            except ValueError:
                is_answered = True
            if is_answered:
                answered.add(self._split_of(cells))
                if self._key("split") not in cells:
                    break
        return answered

    def _given(self, cells: Mapping[str, Any]) -> Any:
        names = [self._key("answers")] if "answers" in self.columns else TEXT_COLUMNS
        return given_answers(cells, next((own for own in names if own in cells), ""), self._context_of(cells))

    def _context_of(self, cells: Mapping[str, Any]) -> str:
        return as_text(cells.get(self._key("context")), "context")

    def _split_of(self, cells: Mapping[str, Any]) -> str:
        return str(cells.get(self._key("split"), "")).strip().lower()

    def _key(self, column: str) -> str:
        return folded(self._names.get(column, ""))

    def _rows(self, records: Records, source: str, layout: Layout, problems: Problems) -> Iterator[AnnotatedRow]:
        """Rows have no labels, so that column holds what keeps a row in its split: its passage and its article."""
        subjects: list[str] = []

        def noted() -> Records:
            for place, cells in records:
                passage = full_digest(" ".join(self._context_of(cells).casefold().split()))
                subjects[:] = passage, str(cells.get("title") or "").strip() or passage
                yield place, cells

        for row in super()._rows(noted(), source, layout, problems):
            yield row._replace(labels=list(subjects))

    def _groups_by_content(self, table: PreparedTable) -> Any:
        """Converters often give all passages one title, so too few articles are divided by passage."""
        passages, articles = (_subjects(Split(table), column) for column in (0, 1))
        needed = (self.folds or 1) + sum(map(bool, self._fractions.values()))
        by_passage = subject_ids(own.encode() for own in passages)
        by_article = least_of_equals(by_passage, hashed(own.encode() for own in articles))
        if len(distinct(by_article)) >= max(needed, FEWEST_GROUPS) or table.has("split"):
            return by_article
        if len(distinct(by_passage)) >= needed or not table.path.exists():  # Or its problems are yet to be reported.
            return by_passage
        raise SettingError(
            "dataset.split_by",
            f"{table.layout.origin.name} has too few passages to hold out whole ones: {len(distinct(by_passage))}.\n"
            "Name a file in dataset.val, or set dataset.split_by=id to hold out questions about the same passages.",
        )


def _subjects(rows: Split, column: int) -> list[str]:
    subjects: list[str] = pc.list_element(rows.column("labels"), column).to_pylist()
    return subjects
