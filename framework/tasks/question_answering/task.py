"""The task of question answering: a passage's windows, their targets, and what a prediction is."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from framework.contracts import Batch, Column, Columns, MarkedText, Output, Review, Sample
from framework.data.checks.problems import Origin, Problems
from framework.data.column_values import BAD_ROW, read_value
from framework.data.formats.layout import Layout
from framework.data.processors.windows import Token, WindowProcessor
from framework.inference.model import TrainedModel
from framework.tasks.common.windows import limit_tokens, run_windows
from framework.tasks.question_answering.export import export_reader
from framework.tasks.question_answering.files import question_records
from framework.tasks.question_answering.metric import is_unspaced, scores_of
from framework.tasks.question_answering.spans import Window, best_answer

_USUAL_ANSWER_LENGTH = 15  # That of the pipeline of transformers 4.
_INPUTS = ("question", "context")
_NONE = "(no answer)"


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


class QuestionAnswering:
    """Finds the `answer` to a `question` in its `context`, with its `start` and `end` in characters, and a `score`.

    Args:
        max_answer_length: The most tokens in an answer. By default it is enough for every training answer, and at least
            15.
        allow_no_answer: Whether the answer may be empty. By default it may if a training question has no answer.
        max_question_length: The number of tokens after which a question is cut. It is at most half a window, which is
            the default.
        processors: The processor that cuts a passage into windows, under `text`. The dataset fills it in.
    """

    columns: ClassVar[Mapping[str, Column]] = {
        "question": Column("text", check=_filled),
        "context": Column("text", check=_filled),
        "answers": Column("json", target=True),
    }
    result_files: ClassVar[Mapping[str, str]] = {"squad_results": ".squad.json"}

    def __init__(
        self,
        max_answer_length: PositiveInt | None = None,
        allow_no_answer: bool | None = None,
        max_question_length: PositiveInt | None = None,
        processors: dict[str, Any] | None = None,
    ) -> None:
        self.max_answer_length, self.max_question_length = max_answer_length, max_question_length
        self.allow_no_answer, self.processors = allow_no_answer, processors or {}

    @property
    def most_answer_tokens(self) -> int:
        return self.max_answer_length or _USUAL_ANSWER_LENGTH

    @property
    def most_question_tokens(self) -> int:
        half = self._processor.max_length // 2
        return min(self.max_question_length or half, half)

    def shortened(self, question: str) -> str:
        """Return as much of the question as each window begins with."""
        question, most = question.strip(), self.most_question_tokens
        while len(tokens := self._processor.tokens(question)) > most:
            question = question[: min(tokens[most].start, len(question) - 1)].rstrip()
        return question

    def encode(self, sample: Sample) -> dict[str, Any]:
        tokens = self._processor.tokens(sample["context"])
        windows = self._processor.cut(tokens, self.shortened(sample["question"]))
        words = torch.tensor([*(token.word for token in tokens), -1])
        for window in windows:
            window["words"] = words[window["token_numbers"].clamp(min=-1)]
            window["is_choice"] = window["token_numbers"] >= 0
            window["is_choice"][0] = True  # It stands for no answer.
        if "answers" in sample:
            _add_targets(windows, [span for own in sample["answers"] if (span := _tokens_of(own, tokens))])
        return {"windows": windows, "row": sample}

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Batch:
        return {**self._processor.collate(items), "row": [item["row"] for item in items]}

    def predict(self, model: TrainedModel, samples: Sequence[Mapping[str, Any]]) -> Columns:
        batch = model.batch(samples)
        return self._answers(run_windows(model, batch), batch)

    def decode(self, output: Output, batch: Batch) -> Columns:
        found = self._answers(output, batch)
        return found | {"squad_results": [dict([own]) for own in zip(batch["id"], found["answer"], strict=True)]}

    def truth(self, batch: Batch) -> Columns:
        return {"true_answers": [list(dict.fromkeys(own["text"] for own in row["answers"])) for row in batch["row"]]}

    def review(self, row: Mapping[str, Any]) -> Review:
        """Among answers with one F1, the error is highest where the model is surest."""
        true = row["true_answers"]
        scores = scores_of(row["answer"], true, any(map(is_unspaced, true)))
        shown = {"true": "\n".join(true) or _NONE, "predicted": row["answer"] or _NONE}
        shown |= {"f1": scores["f1"], "score": row["score"]}
        return Review((1 - scores["f1"]) * (1 + row["score"] / 100), shown, is_wrong=not scores["exact_match"])

    def mark(self, sample: Sample, prediction: Mapping[str, Any] | None) -> dict[str, MarkedText]:
        spans = [(own["start"], own["end"], "true") for own in sample.get("answers", ())]
        spans += [(prediction["start"], prediction["end"], "predicted")] if prediction else []
        return {"question": MarkedText(sample["question"]), "context": MarkedText(sample["context"], spans)}

    def read_file(self, path: Path) -> Iterator[tuple[Any, Sample]]:
        problems, layout, rows = Problems("the rows"), Layout(Origin(str(path))), []
        for index, (place, cells) in enumerate(question_records(path, ("id", *_INPUTS), layout, problems)):
            try:
                if missing := [name for name in _INPUTS if name not in cells]:
                    raise ValueError(f"it has no '{missing[0]}'")
                sample = {name: read_value(name, self.columns[name], cells[name]) for name in _INPUTS}
                rows.append((cells.get("id", index), sample))
            except ValueError as error:
                problems.add(BAD_ROW, layout.origin.at(place), str(error))
        problems.raise_if_any(None)
        return iter(rows)

    def limit_requests(self, model: TrainedModel, max_tokens: int | None) -> Callable[[Mapping[str, Any]], None]:
        return limit_tokens(self._processor, max_tokens, lambda sample: map(str, sample.values()))

    def export(self, model: TrainedModel, format: str, folder: Path) -> str:
        settings = {"max_length": self._processor.max_length, "overlap": self._processor.overlap}
        settings |= {"max_question_length": self.most_question_tokens, "max_answer_length": self.most_answer_tokens}
        return export_reader(model, settings | {"allow_no_answer": bool(self.allow_no_answer)}, format, folder)

    def _answers(self, output: Output, batch: Batch) -> dict[str, list[Any]]:
        windows: list[list[Window]] = [[] for _ in batch["row"]]
        for number, owner in enumerate(batch["window_sample"].tolist()):
            # Padding stays out of the softmax, or a score would depend on the other samples of its batch.
            logits = (output[name][number, batch["is_choice"][number]] for name in ("start_logits", "end_logits"))
            offsets, words = (batch[name][number, batch["is_choice"][number]][1:] for name in ("offsets", "words"))
            windows[owner].append(Window(next(logits), next(logits), offsets.tolist(), words.tolist()))
        found = [
            best_answer(row["context"], own, self.most_answer_tokens, bool(self.allow_no_answer))
            for row, own in zip(batch["row"], windows, strict=True)
        ]
        return {name: [own[name] for own in found] for name in found[0]}

    @property
    def _processor(self) -> WindowProcessor:
        processor: WindowProcessor = self.processors["text"]
        return processor


def _tokens_of(answer: Mapping[str, Any], tokens: Sequence[Token]) -> tuple[int, int] | None:
    """Return the numbers of an answer's first and last token, unless the tokenizer has dropped its characters."""
    start, end = answer["start"], answer["end"]
    first, stop = bisect_right(tokens, start, key=attrgetter("end")), bisect_left(tokens, end, key=attrgetter("start"))
    inside = [number for number in range(first, stop) if tokens[number].start < tokens[number].end]
    return (inside[0], inside[-1]) if inside else None


def _add_targets(windows: Sequence[dict[str, Tensor]], spans: Sequence[tuple[int, int]]) -> None:
    """A window that holds no whole answer learns to give none. Of an answer that fits no window, the most is learnt."""
    for window in windows:
        window |= {name: torch.zeros_like(window["is_choice"]) for name in ("answer_starts", "answer_ends")}
    reached = [int(window["token_numbers"].max()) for window in windows]
    for first, last in spans:
        near = windows[bisect_left(reached, first) : bisect_left(reached, last) + 2]  # A token is in two at most.
        held = [((own["token_numbers"] >= first) & (own["token_numbers"] <= last)).nonzero() for own in near]
        most = max(map(len, held))
        for window, places in zip(near, held, strict=True):
            if len(places) == most:
                window["answer_starts"][places[0]] = window["answer_ends"][places[-1]] = True
    for window in windows:
        window["answer_starts"][0] = window["answer_ends"][0] = not window["answer_starts"].any()
