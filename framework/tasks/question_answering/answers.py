"""A row's true answers, from the shapes in which files hold them to their places in the passage."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from framework.data.formats.cells import NO_VALUE, as_flag, as_list, as_text, folded
from framework.data.processors.tokenizers import split_words

Given = tuple[str, int | None]  # An answer's text, and its offset if the file has one.

TEXT_COLUMNS = ("answers", "answer", "answer_text", "answers.text", "answers_text")
_START_COLUMNS = ("answer_start", "answers.answer_start", "answers_start", "answer_starts", "start")


def given_answers(cells: Mapping[str, Any], column: str, context: str) -> list[Given]:
    """`cells` go by their folded names. Raise ValueError for a cell that holds no answers."""
    starts = next((cells[name] for name in _START_COLUMNS if name in cells), None)
    found = [(text, _offset(start)) for text, start in _pairs(_parsed(cells.get(column), context), starts)]
    given = [(text, start) for text, start in found if text.strip()]
    if (is_impossible := as_flag(cells.get("is_impossible"))) is not None and is_impossible == bool(given):
        said = f"true, and it has the answer {given[0][0]!r:.60}" if given else "false, and it has no answer"
        raise ValueError(f"its is_impossible is {said}")
    return given


def located(given: list[Given], context: str) -> list[dict[str, Any]]:
    """Return each distinct answer's `text`, `start` and `end`. One without an offset stands wherever its text does."""
    spans = [span for text, start in given for span in _spans(text, start, context)]
    return [{"text": context[start:end], "start": start, "end": end} for start, end in dict.fromkeys(spans)]


def _parsed(cell: Any, context: str) -> Any:
    """CSV holds a list or an object as JSON, or as Python prints it. An answer such as [1] is a part of its passage."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if not text.startswith(("[", "{")) or (text in context and text != "[]"):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=str)
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError, IndexError):
        if "{" in text:
            return ast.literal_eval(_WithoutArrays().visit(ast.parse(text, mode="eval")))
        return as_list(text)
    return cell


class _WithoutArrays(ast.NodeTransformer):
    """pandas and datasets write Hugging Face's answers as `{'text': array(['Paris'], dtype=object), ...}`."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        return node.args[0]


def _pairs(value: Any, starts: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        named = {folded(str(name)): own for name, own in value.items()}
        if "text" not in named:
            raise ValueError(f"its answer {value!r:.80} has no 'text'")
        return _pairs(named["text"], named.get("answer_start", named.get("start")))
    texts = value if isinstance(value, list) else [value]
    if any(isinstance(own, dict) for own in texts):
        return [pair for own in texts for pair in _pairs(own, None)]
    if isinstance(starts, str) and (listed := as_list(starts)) is not None:
        starts = listed
    if not isinstance(starts, list):
        starts = [None] * len(texts) if _offset(starts) is None else [starts]
    if texts and starts and len(starts) != len(texts):
        raise ValueError(f"its answers and their offsets differ in number: {len(texts)} and {len(starts)}")
    return [(as_text(text, "answer"), starts[number] if starts else None) for number, text in enumerate(texts)]


def _offset(cell: Any) -> int | None:
    """A table with empty cells has 12.0 for 12, and some have -1 for none."""
    text = as_text(cell, "offset").strip()
    if text in NO_VALUE or re.fullmatch(r"(-1([.,]0*)?)?", text):
        return None
    if not (found := re.fullmatch(r"(\d{1,12})(?:[.,]0{0,2})?", text)):
        raise ValueError(f"its offset is {text!r:.40}, and must be a number of characters, from 0")
    return int(found[1])


def _spans(text: str, start: int | None, context: str) -> list[tuple[int, int]]:
    bare = text.strip()
    if start is None:
        if not (spans := _occurrences(bare, context)):
            raise ValueError(f"its answer {bare!r:.60} is not in its context")
        return spans
    # A tool may have selected a space with the answer, and then have stripped it from the text or kept it.
    first = start + len(selected := context[start : start + len(text)]) - len(selected.lstrip())
    if context[first : first + len(bare)].lower().split() == bare.lower().split():
        return [(first, first + len(bare))]
    there = f"has {context[start : start + len(bare)]!r:.60}" if start < len(context) else "has ended"
    raise ValueError(
        f"its answer {bare!r:.60} is not at {start}, where the context {there}; {_hint(bare, start, context)}"
    )


def _occurrences(text: str, context: str) -> list[tuple[int, int]]:
    """Prefer whole words, so that `art` is not found in `party`, and then the same letter case and white space."""
    loose = re.compile(r"\s+".join(map(re.escape, text.split())), re.IGNORECASE)
    spans = [found.span() for found in loose.finditer(context)]
    spans = [span for span in spans if not any(_is_within_word(context, edge) for edge in span)] or spans
    return [(start, end) for start, end in spans if context[start:end] == text] or spans


def _is_within_word(context: str, place: int) -> bool:
    seam = context[max(place - 1, 0) : place + 1]
    return 0 < place < len(context) and seam == "".join(seam.split()) and len(split_words(seam)) == 1


def _hint(text: str, start: int, context: str) -> str:
    places = [found.start() for found in re.finditer(re.escape(text), context)]
    if not places:
        return "it is nowhere in the context"
    for unit, encoding, size in (("UTF-16 units, as JavaScript does", "utf-16-le", 2), ("bytes", "utf-8", 1)):
        if place := next((own for own in places if len(context[:own].encode(encoding)) == start * size), None):
            return f"it is at character {place}, and the offset seems to count {unit}"
    return f"it is at {min(places, key=lambda own: abs(own - start))}"
