"""From a user's records to conversations: which column plays which role."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from framework.data.annotations.checks import DUPLICATE_ID
from framework.data.annotations.columns import BAD_CELL, FIRST_ROWS, candidate_names, match_columns
from framework.data.checks.problems import Kind, Problems
from framework.data.formats.cells import as_flag, as_id, as_split, as_text, folded
from framework.data.formats.layout import Layout, Records
from framework.errors import abridge
from framework.tasks.language.processing.chat_template import Message
from framework.tasks.language.processing.messages import (
    Images,
    UnknownRole,
    as_content,
    as_images,
    as_messages,
    as_options,
    turns_or_text,
)

Role = Literal[
    "id", "messages", "system", "history", "prompt", "input", "completion", "image", "images", "split",
    "reasoning", "tools", "template_options", "label",
]  # fmt: skip
Named = dict[Role, str | None]
Record = Mapping[str, Any]

_USUAL_NAMES: dict[str, tuple[str, ...]] = {
    "id": ("id", "question_id"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "query"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answers", "answer", "caption", "captions"),
    "image": ("images", "image", "img", "image_path", "file_name", "filename"),
    "split": ("split",),
    "tools": ("tools", "functions"),
    "template_options": ("chat_template_kwargs",),
}

MISSING_COLUMN = Kind(
    "Missing columns",
    "Name yours as in dataset.columns.messages=dialogue, or in dataset.columns.prompt and .completion.",
)
LABELLED = Kind(
    "Rows with the label false",
    "If that marks a bad answer, set dataset.columns.label=label to leave them out. If not, set it to null.",
)
UNKNOWN_ROLE = Kind("Unknown roles", "Write system, user, assistant or tool; or ShareGPT's human and gpt.")
UNREAD_IMAGES = Kind(
    "Images for a model that reads none", "Use model=image_to_text, or set dataset.columns.image=null."
)


class Conversation(NamedTuple):
    place: int
    id: str | int
    messages: list[Message]
    images: Images
    split: str | None
    row: str | None = None  # All of its columns as JSON, for a dataset that keeps them.


class ChatColumns:
    def __init__(self, named: Named, reads_images: bool) -> None:
        self._named = {"image" if role == "images" else str(role): name for role, name in named.items()}
        self._reads_images = reads_images
        names_a_turn = self._named.get("prompt") or self._named.get("completion")
        usual = {**_USUAL_NAMES, "messages": ()} if names_a_turn else _USUAL_NAMES
        self._candidates = candidate_names(usual, self._named)

    def score(self, header: list[str]) -> int:
        return len(self.find(header))

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Role -> column."""
        present, found = match_columns(self._candidates, names)
        if "messages" in found:
            ignored = {"history", "prompt", "input"} | ({"completion"} - self._named.keys())
            return {role: found[role] for role in found if role not in ignored}
        if folded(found.get("prompt", "")) == "instruction" and not {"prompt", "input"} & self._named.keys():
            question = next((present[name] for name in ("question", "query") if name in present), None)
            found = {"input": question} | found if question else found
        if "prompt" not in found and "input" in found:
            found["prompt"] = found.pop("input")
        return found

    def conversations(self, records: Records, layout: Layout, problems: Problems) -> Iterator[Conversation]:
        """A list of completions gives a conversation for each."""
        first = list(islice(records, FIRST_ROWS))
        if not first or not self._has_columns(
            list(dict.fromkeys(key for _, own in first for key in own)), layout, problems
        ):
            return
        places: dict[str | int, int] = {}
        is_parquet = ".parquet" in layout.origin.name.lower()
        for index, (place, record) in enumerate(chain(first, records)):
            cells = {role: record[name] for role, name in self.find(record).items() if record[name] is not None}
            if "label" not in self._named and _is_labelled_false(record):
                problems.add(LABELLED, layout.origin.at(place), "its answer would be learnt like any other")
                continue
            try:
                if "label" in layout.columns and not _is_good(cells.get("label")):
                    continue
                number = as_id(cells.get("id")) if "id" in layout.columns else index
                if places.setdefault(number, place) != place:
                    earlier = f"{layout.origin.unit} {places[number]}"
                    problems.add(DUPLICATE_ID, layout.origin.at(place), f"'{number}' is also the id of {earlier}")
                split = as_split(cells.get("split")) if "split" in layout.columns else None
                variants, images, parts = self._read(_without_nulls(cells) if is_parquet else cells)
            except ValueError as error:
                problems.add(
                    UNKNOWN_ROLE if type(error) is UnknownRole else BAD_CELL, layout.origin.at(place), str(error)
                )
                continue
            if (images or parts) and not self._reads_images:
                problems.add(UNREAD_IMAGES, layout.origin.at(place), "it has an image")
                continue
            yield from (Conversation(place, number, messages, images, split) for messages in variants)

    def _has_columns(self, names: list[str], layout: Layout, problems: Problems) -> bool:
        found, before = self.find(names), len(problems)
        layout.columns = {role: [name] for role, name in found.items()}
        layout.unread = [name for name in names if name not in found.values()]
        for role, name in self._named.items():
            if name and role not in (*found, "completion", "reasoning", "label", "split"):  # New prompts lack these.
                problems.add(MISSING_COLUMN, layout.origin.name, f"no '{name}' for the {role}, only {abridge(names)}")
        if len(problems) == before and not found.keys() & {"messages", "prompt", "image"}:
            problems.add(MISSING_COLUMN, layout.origin.name, f"no 'messages' or 'prompt', only {abridge(names)}")
        return len(problems) == before

    def _read(self, cells: Record) -> tuple[list[list[Message]], Images, int]:
        images, listed = as_images(cells.get("image")), cells.get("messages", turns_or_text(cells.get("prompt")))
        if "messages" in cells or isinstance(listed, list):
            messages, held, parts = as_messages(listed, self._reads_images)
            if held and images:
                raise ValueError("it has images both in its messages and in a column")
            if as_text(cells.get("input"), "input").strip():
                raise ValueError("its prompt is a list of turns, with no place for its input (dataset.columns.input)")
            if "completion" in cells:  # As in TRL, only that is scored.
                messages = [own | {"weight": 0} if own["role"] == "assistant" else own for own in messages]
        else:
            messages, held, parts = self._question(cells, bool(images)), [], 0
        if (system := as_text(cells.get("system"), "system prompt")).strip() and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        if options := as_options(cells.get("tools"), cells.get("template_options")):
            messages[0] = messages[0] | {"options": options}
        variants = [messages + answer for answer in self._answers(turns_or_text(cells.get("completion")))]
        if (reasoning := as_text(cells.get("reasoning"), "reasoning")).strip():
            variants = [[*own[:-1], own[-1] | {"reasoning_content": reasoning}] for own in variants]
        return variants, images or held, parts

    def _question(self, cells: Record, has_images: bool) -> list[Message]:
        """Alpaca's rows give an instruction and, below it, its input."""
        texts = [as_content(cells.get(role), role, self._reads_images) for role in ("prompt", "input")]
        if not (question := "\n\n".join(text for text in texts if text.strip())) and not has_images:
            raise ValueError("its prompt is empty")
        history = cells.get("history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise ValueError("its history is no list of [prompt, answer]; dataset.columns.history=null ignores that")
        turns = [turn for pair in history for turn in zip(("user", "assistant"), map(as_text, pair), strict=True)]
        return [{"role": role, "content": text} for role, text in (*turns, ("user", question))]

    def _answers(self, cell: Any) -> list[list[Message]]:
        if isinstance(cell, list) and cell and isinstance(cell[0], Mapping) and "answer" not in cell[0]:
            return [as_messages(cell, self._reads_images)[0]]
        if isinstance(cell, Mapping) and "answer_start" in cell:  # SQuAD's.
            cell = cell.get("text")
        given = (
            [one.get("answer") if isinstance(one, Mapping) else one for one in cell] if type(cell) is list else [cell]
        )
        texts = [text for one in given if (text := as_text(one, "completion")).strip()]
        return [[{"role": "assistant", "content": text}] for text in texts] or [[]]


def _is_labelled_false(record: Record) -> bool:
    """TRL's unpaired preferences mark a bad answer so. Numbers under that name are more often classes."""
    return any(folded(name) == "label" and str(value).strip().lower() == "false" for name, value in record.items())


def _is_good(label: Any) -> bool:
    if (flag := as_flag(label)) is None:
        raise ValueError(f"its label is {label!r:.20}, and not true or false")
    return flag


def _without_nulls(value: Any) -> Any:
    """Parquet gives each tool call the arguments of all others as well, as nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
